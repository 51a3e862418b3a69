"""What an experiment costs in memory and time, worked out from its shapes."""

from typing import NamedTuple

import equinox as eqx
import jax
import numpy as np

from mqjax.envs.base import first_state
from mqjax.sources import Replay
from mqjax.training.experiment import Experiment

_LOG_COLUMNS = 6

# Fitted on one 3 GHz AVX-512 core, in float32. They give the time within a factor of about 3.
_NS_PER_STEP = 300  # shared by all lanes
_NS_PER_NODE = 12
_NS_PER_PRODUCT = 0.045
COMPILE_SECONDS = 3


class Costs(NamedTuple):
    shared_bytes: int  # the tables of the problem, and a fixed buffer
    run_bytes: int
    leaf_bytes: int
    update_ns: float

    def seconds(self, lanes: int, steps: int) -> float:
        """On one CPU core."""
        return 1e-9 * steps * (_NS_PER_STEP + lanes * self.update_ns)


def estimate(experiment: Experiment) -> Costs:
    env, source, weights = experiment.env, experiment.source, experiment.q.weights.size
    number = np.dtype(experiment.dtype).itemsize
    # With the action, and whatever the dtypes, a pair is at most this large.
    pair = number * (1 + sum(leaf.size for leaf in jax.tree.leaves(first_state(env)[0])))
    ring = source.capacity + experiment.block if isinstance(source, Replay) else 0
    kept = number * (4 * weights + _LOG_COLUMNS * experiment.log_points) + pair * ring
    block = 4 * pair * experiment.block * (1 + experiment.batch_size)
    products = experiment.q.features.products(env.num_actions)
    evaluations = experiment.leaves_per_step + 3 * experiment.batch_size + experiment.plays
    return Costs(
        shared_bytes=sum(x.nbytes for x in jax.tree.leaves(experiment) if eqx.is_array(x)),
        # A checkpoint holds a second copy while it is written.
        run_bytes=2 * kept + block,
        leaf_bytes=3 * pair + number * (32 + products // 8),
        update_ns=number
        / 4
        * (
            _NS_PER_NODE * (experiment.calls_per_step + 2)
            + _NS_PER_PRODUCT * products * evaluations
        ),
    )
