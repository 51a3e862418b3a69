"""A block's training pairs, drawn before the weights are known."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int

from mqjax._xla.arrays import cast
from mqjax._xla.draws import Stream
from mqjax._xla.hints import separately
from mqjax.envs.base import State, if_random, widened
from mqjax.envs.experience import Experience, Labelled, try_out
from mqjax.training.experiment import Experiment


class Roots(NamedTuple):
    """Pairs as [batch, lanes], or a block's as [block, batch, lanes], and their trees' streams."""

    # Or a step as it was seen, below which only a model can grow a tree; or a finished target.
    states: State | Experience | Labelled
    actions: Int[Array, "*block batch lanes"]
    streams: Stream | None

    @property
    def observed(self) -> bool:
        return isinstance(self.states, Experience | Labelled)


def draw(experiment: Experiment, source_state: Any, streams: Stream, steps: Array) -> Roots:
    """Each step and place in the batch has a stream to draw its pair, and one for its tree."""
    env, dtype, places = experiment.env, experiment.dtype, jnp.arange(experiment.batch_size)
    for_pairs, for_trees = (
        streams.fork(part).fork(places[:, None]).fork(steps[:, None, None]) for part in range(2)
    )
    states, actions = separately(experiment.source.pairs, source_state, for_pairs.first, steps[0])
    roots = Roots(states, actions.astype(jnp.int32), for_trees)
    if roots.observed:
        return roots
    states = cast(widened(env, states), dtype)
    if experiment.model is None:
        return Roots(states, roots.actions, if_random(env, for_trees))
    return roots._replace(states=try_out(env, for_trees.fork(0), states, roots.actions, dtype))
