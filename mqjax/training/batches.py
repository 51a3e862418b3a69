"""A block's training pairs and their trees, prepared before the weights are known."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from mqjax import layout
from mqjax.arrays import cast, merge_axes, over, pick, take
from mqjax.backend import separately
from mqjax.draws import Stream
from mqjax.envs.base import State, widened
from mqjax.features.base import Code, Features, Weights
from mqjax.lookahead import Forest, Paths
from mqjax.rules.base import PerPair
from mqjax.training.experiment import Experiment


class Batch(NamedTuple):
    """What a rule sees of one step; see `rules.base.Batch`."""

    experiment: Experiment
    root: Code
    action: Int[Array, "batch lanes"]
    target: Callable[..., PerPair]
    gains: Float[Array, "paths batch lanes"]  # discounted rewards on some paths from the roots

    def value(self, weights: Weights) -> PerPair:
        features = self.experiment.q.features
        return separately(lambda: pick(features.values(weights, self.root), self.action))

    def add(self, weights: Weights, amounts: PerPair) -> Weights:
        taken = jnp.arange(self.experiment.env.num_actions)[:, None, None] == self.action
        per_action = separately(lambda: jnp.where(taken, amounts / len(amounts), 0))
        return self.experiment.q.features.add(weights, self.root, per_action)


def encode(experiment: Experiment, states: State, batch: tuple[int, ...]) -> Code:
    def unpack(state: State) -> Any:
        return experiment.q.features.unpack(cast(experiment.env.observe(state), experiment.dtype))

    return experiment.q.features.encode(over(batch, unpack, states))


def prepare(
    experiment: Experiment, player: Any, streams: Stream, steps: Int[Array, " block"], room: int
) -> Callable[[Int[Array, ""]], Batch]:
    """Draw a block's pairs; return a function from a position in the block to its batch.

    Trees do not depend on the weights, so small ones all grow at once, outside the sequential
    updates. Others grow when their turn comes, and depth-first if they have more leaves than
    there is `room` for. The draws are the same each way.
    """
    features, lookahead, env = experiment.q.features, experiment.lookahead, experiment.env
    slots = jnp.arange(experiment.batch_size)[:, None]
    pair_streams, tree_streams = (streams.fork(purpose).fork(slots) for purpose in range(2))
    bits = pair_streams.fork(steps[:, None, None]).first
    states, actions = separately(experiment.source.sample, player, bits, steps[0])
    roots = (
        cast(widened(env, states), experiment.dtype),
        actions.astype(jnp.int32),
        steps[:, None, None],
    )

    def plant(states: State, actions: Array, steps: Array) -> Forest:
        discount = jnp.broadcast_to(experiment.discount, actions.shape)
        parts = tree_streams.fork(steps), states, actions, discount
        flat = merge_axes(parts, actions.ndim)
        return Forest(lookahead, env, *flat)._replace(tidy=experiment.rule.differentiates_target)

    def leaf_values(weights: Weights, clip: Array | None, leaves: Code) -> Array:
        values = _linear_values if experiment.rule.differentiates_target else _linear_values.fun
        q = values(features, weights, leaves)
        return q if clip is None else jnp.clip(q, -clip, clip)

    def grow(states: State, actions: Array, steps: Array) -> tuple[Code, Array, Code, Paths]:
        leaves, paths = _unflatten(plant(states, actions, steps).expand()[:2], actions.shape)
        root = encode(experiment, states, actions.shape)
        return root, actions, encode(experiment, leaves, paths.gain.shape), paths

    def grown(root: Code, actions: Array, leaves: Code, paths: Paths) -> Batch:
        def target(weights: Weights, clip: Array | None = None) -> PerPair:
            q = leaf_values(weights, clip, leaves)
            return paths.backup(q, lookahead.fan(env), lookahead.depth - 1)[0]

        return Batch(experiment, root, actions, target, paths.gain)

    def depth_first(states: State, actions: Array, steps: Array) -> Batch:
        forest, pairs = plant(states, actions, steps), actions.shape

        def q(weights: Weights, clip: Array | None, leaves: State, batch: tuple[int, ...]) -> Array:
            code = encode(experiment, _unflatten(leaves, pairs), (batch[0], *pairs))
            return leaf_values(weights, clip, code).reshape(-1, *batch)

        def target(weights: Weights, clip: Array | None = None) -> PerPair:
            most_leaves = max(room // actions.size, 1)
            return forest.targets(partial(q, weights, clip), most_leaves).reshape(pairs)

        gains = _unflatten(forest.root().paths.gain, pairs)
        return Batch(experiment, encode(experiment, states, pairs), actions, target, gains)

    lanes = actions.shape[-1]
    leaves = lanes * experiment.leaves_per_step
    if leaves > room:
        return lambda position: depth_first(*take(roots, position))
    if leaves * len(steps) > room or not layout.grows_ahead(lanes):
        return lambda position: grown(*grow(*take(roots, position)))
    block, step_axes = grow(*roots), (features.batch_axis, 0, features.batch_axis + 1, 1)
    return lambda position: grown(
        *(take(part, position, axis) for part, axis in zip(block, step_axes, strict=True))
    )


@jax.custom_vjp
def _linear_values(features: Features, weights: Weights, leaves: Code) -> Array:
    """q is linear in the weights, so its gradient is `add`, which is far faster than autodiff."""
    return separately(features.values, weights, leaves)


def _gradient(inputs: tuple[Features, Weights, Code], amounts: Array) -> tuple[Any, ...]:
    features, weights, leaves = inputs

    def as_batch(x: Array, axis: int = features.batch_axis) -> Array:
        return x.reshape(*x.shape[:axis], -1, *x.shape[axis + 2 :])

    code = jax.tree.map(as_batch, leaves)
    return None, features.add(jnp.zeros_like(weights), code, as_batch(amounts, 1)), None


_linear_values.defvjp(lambda *inputs: (_linear_values.fun(*inputs), inputs), _gradient)


def _unflatten(nodes: Any, roots: tuple[int, ...]) -> Any:
    return jax.tree.map(lambda x: x.reshape(len(x), *roots, *x.shape[2:]), nodes)
