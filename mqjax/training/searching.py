"""The values of every action in a batch of states, by q alone or by trees."""

import jax.numpy as jnp

from mqjax._xla.arrays import cast, over
from mqjax._xla.draws import Stream
from mqjax.envs.base import State
from mqjax.envs.episodes import legal_over, without_illegal
from mqjax.lookahead.paths import Targets
from mqjax.q.base import LaneWeights
from mqjax.training.growing import Grower
from mqjax.training.values import Valuer, action_values


def appraise(
    grower: Grower, weights: LaneWeights, states: State, streams: Stream, depth: int
) -> Targets:
    """As `mq.action_values` gives them, with the actions first. `streams` has the batch's shape."""
    experiment, batch = grower.experiment, streams.first.shape
    env, legal = experiment.env, legal_over(experiment.env, states, batch)
    if depth == 0:
        values = action_values(experiment, weights, states, batch)
        return Targets(without_illegal(values, legal), jnp.zeros(batch, values.dtype))
    if experiment.model is not None:  # which steps observations
        states = cast(over(batch, env.observe, states), experiment.dtype)
    trees = grower.for_every_action(states, streams, batch, depth)
    values, largest_return = trees.targets(Valuer.of(experiment), weights, experiment.rule.bound)
    return Targets(without_illegal(values, legal), largest_return)
