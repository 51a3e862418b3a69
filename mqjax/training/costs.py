"""What an experiment costs in memory and time, worked out from its shapes."""

from typing import NamedTuple

import equinox as eqx
import jax
import numpy as np

from mqjax._xla import layout
from mqjax.envs.base import first_state, step_size
from mqjax.envs.experience import Unsimulated
from mqjax.training.experiment import Experiment

_LOG_COLUMNS = 6

# Fitted on one 3 GHz AVX-512 core, in float32. They give the time within a factor of about 3.
_NS_PER_STEP = 300  # shared by all lanes
_NS_PER_NODE, _NS_PER_NUMBER = 8, 1  # of its state
_NS_PER_PRODUCT = 0.045
# To compile: any loop, a network, a large one, and each operation of each copy of the step.
_LOOP_SECONDS, _NETWORK_SECONDS, _LARGE_NETWORK_SECONDS, _OPERATION_SECONDS = 1.5, 2, 9, 0.0025
# And on an H100, which is worth so many of those cores.
_DEVICE_NS_PER_STEP, _DEVICE_CORES = 25_000, 150


class Costs(NamedTuple):
    shared_bytes: int  # the tables of the problem, and a fixed buffer
    run_bytes: int
    leaf_bytes: int
    update_ns: float

    @property
    def least_bytes(self) -> int:
        return self.shared_bytes + self.run_bytes

    def seconds(self, lanes: int, steps: int, on_cpu: bool) -> float:
        """On one CPU core, or one accelerator."""
        fixed, cores = (_NS_PER_STEP, 1) if on_cpu else (_DEVICE_NS_PER_STEP, _DEVICE_CORES)
        return 1e-9 * steps * (fixed + lanes * self.update_ns / cores)


def compile_seconds(experiment: Experiment) -> float:
    """Of the training loop, if no cache holds it."""
    evaluating = 1 + experiment.eval_depth if experiment.eval_episodes else 0
    levels = experiment.lookahead.depth - experiment.source.gives_targets + experiment.learns_all
    copies = min(1 + levels, 3) + evaluating  # deeper trees share one, in a loop
    operations = 0 if isinstance(experiment.env, Unsimulated) else step_size(experiment.env)[0]
    seconds = _LOOP_SECONDS + _OPERATION_SECONDS * copies * operations
    if experiment.q.is_linear and experiment.model is None:
        return seconds
    is_large = experiment.q.batched.products(experiment.env.num_actions) >= layout.LARGE_NETWORK
    return seconds + (_LARGE_NETWORK_SECONDS if is_large else _NETWORK_SECONDS)


def estimate(experiment: Experiment) -> Costs:
    env, source, model, batch = (
        experiment.env,
        experiment.source,
        experiment.model,
        experiment.batch_size,
    )
    number = np.dtype(experiment.dtype).itemsize
    state, seen = (sum(x.size for x in jax.tree.leaves(part)) for part in first_state(env))
    # With the action, and whatever the dtypes, a pair is at most this large.
    keeps_states = model is None and source.has_states and not source.gives_targets
    pair = number * (1 + (state if keeps_states else max(state, 2 * seen + 2)))
    known, model_products = (0, 0) if model is None else model.numbers(env)
    ring = source.pairs_kept(experiment.context)
    learned = 4 * sum(x.size for x in jax.tree.leaves(experiment.q.parameters)) + known
    kept = number * (learned + _LOG_COLUMNS * experiment.log_points) + pair * ring
    block = 4 * pair * experiment.block * (1 + batch)

    products, target = experiment.q.batched.products(env.num_actions), experiment.target_work
    nodes, evaluations = batch * target.nodes + 2.0, batch * (target.evaluations + 3.0)
    clock = experiment.clock
    evaluated = experiment.eval_episodes * (experiment.time_limit or 0) * experiment.log_points
    searches = [
        (experiment.eval_depth, evaluated / clock.steps),
        *source.searches(experiment.context),
    ]
    for depth, visits in searches:  # all of these are per update
        work, per_update = experiment.search_work(depth), visits * clock.steps / clock.updates
        nodes += per_update * (1 + work.nodes)
        evaluations += per_update * work.evaluations
    multiplied = products * evaluations + model_products * (nodes + 24)
    node_ns = _NS_PER_NODE + _NS_PER_NUMBER * state
    leaf_bytes = 3 * pair + number * (32 + 2 * seen + (products + model_products) // 8)
    return Costs(
        shared_bytes=sum(x.nbytes for x in jax.tree.leaves(experiment) if eqx.is_array(x)),
        # A checkpoint holds a second copy while it is written.
        run_bytes=2 * kept + block + leaf_bytes * experiment.eval_episodes,
        leaf_bytes=leaf_bytes,
        update_ns=number / 4 * (node_ns * nodes + _NS_PER_PRODUCT * multiplied),
    )
