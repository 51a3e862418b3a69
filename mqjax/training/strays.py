"""Watching for numbered observations outside their range, which compiled code cannot refuse."""

import jax.numpy as jnp
from jaxtyping import Array, Int

from mqjax._util.refusal import Refusal
from mqjax._util.state_numbers import out_of_range, state_number
from mqjax._xla.arrays import over
from mqjax.envs.base import count_observations
from mqjax.envs.reading import read
from mqjax.training.experiment import Experiment
from mqjax.training.roots import Roots

Range = Int[Array, "2"]  # the lowest and the highest observation so far


def start(experiment: Experiment) -> Range | None:
    """None unless observations are numbered, and come from the user's code."""
    may_stray = count_observations(experiment.env) and read(experiment.env)
    return jnp.zeros(2, jnp.int32) if may_stray else None


def widened(seen: Range | None, experiment: Experiment, roots: Roots) -> Range | None:
    if seen is None:
        return None
    if roots.observed:
        numbers = jnp.stack(
            [roots.states.observation, getattr(roots.states, "after", roots.states.observation)]
        )
    else:
        numbers = over(roots.actions.shape, experiment.env.observe, roots.states)
    numbers = jnp.append(state_number(numbers), seen)
    return jnp.stack([numbers.min(), numbers.max()])


def refuse(seen: Range | None, experiment: Experiment) -> None:
    if seen is None:
        return
    lowest, highest = seen.tolist()
    if fault := out_of_range(lowest, highest, count_observations(experiment.env) or 0):
        raise Refusal(fault)
