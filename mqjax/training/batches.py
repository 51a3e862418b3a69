"""A block's training pairs and their trees, prepared before the weights are known."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from mqjax import layout
from mqjax.arrays import cast, over, pick, take
from mqjax.backend import separately
from mqjax.draws import Stream
from mqjax.envs.base import State
from mqjax.features.base import Code, Features, Weights
from mqjax.lookahead import Tree
from mqjax.rules import PerPair
from mqjax.training.experiment import Experiment


class Batch(eqx.Module):
    """What a rule sees of one step; see `rules.Batch`."""

    features: Features
    root: Code
    action: Int[Array, "batch lanes"]
    leaves: Code
    tree: Tree

    def value(self, weights: Weights) -> PerPair:
        return separately(lambda: pick(self.features.values(weights, self.root), self.action))

    def target(self, weights: Weights) -> PerPair:
        return self.tree.backup(separately(self.features.values, weights, self.leaves))

    def add(self, weights: Weights, amounts: PerPair) -> Weights:
        taken = jnp.arange(self.tree.num_actions)[:, None, None] == self.action
        amounts = separately(lambda: jnp.where(taken, amounts / len(amounts), 0))
        return self.features.add(weights, self.root, amounts)


def encode(experiment: Experiment, batch: tuple[int, ...], states: State) -> Code:
    def unpack(state: State) -> Any:
        return experiment.q.features.unpack(cast(experiment.env.observe(state), experiment.dtype))

    return experiment.q.features.encode(over(batch, unpack, states))


def prepare(
    experiment: Experiment, player: Any, streams: Stream, steps: Int[Array, " block"]
) -> Callable[[Int[Array, ""]], Batch]:
    """Draw a block's pairs; return a function from a position in the block to its batch.

    Trees do not depend on the weights, so small ones all grow at once, outside the sequential
    updates. Large ones grow when their turn comes, which bounds memory. The draws are the same.
    """
    features = experiment.q.features
    slots = jnp.arange(experiment.batch_size)[:, None]
    pair_streams, tree_streams = (streams.fork(purpose).fork(slots) for purpose in range(2))
    bits = pair_streams.fork(steps[:, None, None]).first
    states, actions = separately(experiment.source.sample, player, bits, steps[0])
    roots = cast(states, experiment.dtype), actions.astype(jnp.int32), steps[:, None, None]

    def grow(states: State, actions: Array, steps: Array) -> Batch:
        shape = actions.shape
        streams, flat_states, flat_actions, discount = jax.tree.map(
            lambda x: x.reshape(-1, *x.shape[len(shape) :]),
            (
                tree_streams.fork(steps),
                states,
                actions,
                jnp.broadcast_to(experiment.discount, shape),
            ),
        )
        leaves, tree = jax.tree.map(
            lambda x: x.reshape(-1, *shape, *x.shape[2:]),
            experiment.lookahead.expand(
                streams, experiment.env, flat_states, flat_actions, discount
            ),
        )
        codes = encode(experiment, shape, states), encode(experiment, tree.gain.shape, leaves)
        return Batch(features, codes[0], actions, codes[1], tree)

    if not layout.grows_ahead(actions.shape[-1], experiment.leaves_per_step, len(steps)):
        return lambda position: grow(*take(roots, position))
    block = grow(*roots)
    return lambda position: Batch(
        features,
        take(block.root, position, features.batch_axis),
        take(block.action, position),
        take(block.leaves, position, features.batch_axis + 1),
        take(block.tree, position, 1),
    )
