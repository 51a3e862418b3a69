"""A block's training pairs and their trees, prepared before the weights are known."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from mqjax import layout
from mqjax.arrays import cast, merge_axes, over, take
from mqjax.backend import separately
from mqjax.draws import Stream
from mqjax.envs.base import State, widened
from mqjax.experience import Experience, try_out
from mqjax.features.base import Code, Features, PerPair, Weights
from mqjax.forest import Forest, Paths, stepping
from mqjax.models.base import Knowledge
from mqjax.sources.base import Pairs
from mqjax.training.experiment import Experiment


class Trees(NamedTuple):
    """One step's pairs, and what can be known of their targets without weights."""

    root: Code
    action: Int[Array, "batch lanes"]
    target: Callable[..., PerPair]
    gains: Float[Array, "paths batch lanes"]  # discounted rewards on some paths from the roots


class Batch:
    """What a rule sees of one step, at that step's weights; see `rules.base.Batch`."""

    def __init__(self, features: Features, trees: Trees, weights: Weights) -> None:
        self._features, self._trees, self._weights = features, trees, weights
        self.target, self.gains = trees.target, trees.gains
        self._value, self._add = features.taken(weights, trees.root, trees.action)

    def value(self, weights: Weights) -> PerPair:
        if weights is self._weights:
            return self._value
        return self._features.taken(weights, self._trees.root, self._trees.action)[0]

    def add(self, weights: Weights, amounts: PerPair) -> Weights:
        return self._add(weights, amounts / len(amounts))


def encode(
    experiment: Experiment, states: State, batch: tuple[int, ...], observed: bool = False
) -> Code:
    """Of the simulator's states, or if they are `observed` already, of observations."""

    def unpack(state: State) -> Any:
        observation = state if observed else experiment.env.observe(state)
        return experiment.q.features.unpack(cast(observation, experiment.dtype))

    return experiment.q.features.encode(over(batch, unpack, states))


def action_values(
    experiment: Experiment, weights: Weights, states: State, batch: tuple[int, ...]
) -> Float[Array, "A *batch"]:
    return separately(experiment.q.features.values, weights, encode(experiment, states, batch))


def draw(experiment: Experiment, player: Any, streams: Stream, steps: Array) -> Pairs:
    """A block's root pairs, as [block, batch, lanes]."""
    env, dtype = experiment.env, experiment.dtype
    bits = _addressed(experiment, streams, 0, steps[:, None, None]).first
    states, actions = separately(experiment.source.sample, player, bits, steps[0])
    actions = actions.astype(jnp.int32)
    if isinstance(states, Experience):
        return states, actions
    states = cast(widened(env, states), dtype)
    if experiment.model is None:
        return states, actions
    noise = _addressed(experiment, streams, 1, steps[:, None, None]).fork(0)
    return try_out(env, noise, states, actions, dtype), actions


def prepare(
    experiment: Experiment,
    pairs: Pairs,
    knowledge: Knowledge,
    streams: Stream,
    steps: Int[Array, " block"],
    room: int,
) -> Callable[[Int[Array, ""]], Trees]:
    """Return a function from a position in the block to its trees.

    Full trees do not depend on the weights, so small ones all grow at once, outside the
    sequential updates. Others grow when their turn comes, and depth-first if they have more
    leaves than there is `room` for. The draws are the same each way.
    """
    features, shape, model = experiment.q.features, experiment.shape, experiment.model
    observed, roots = isinstance(pairs[0], Experience), (*pairs, steps[:, None, None])
    simulator = stepping(experiment.env) if model is None else partial(model.step, knowledge)
    tidy, has_gaps = experiment.rule.differentiates_target, model is not None and model.has_gaps

    def plant(states: State, actions: Array, steps: Array) -> tuple[Code, Forest]:
        discount = jnp.broadcast_to(experiment.discount, actions.shape)
        parts = _addressed(experiment, streams, 1, steps), states, actions, discount
        forest = Forest(shape, simulator, *merge_axes(parts, actions.ndim))
        forest = forest._replace(tidy=tidy, has_gaps=has_gaps)
        here = states.observation if observed else states
        return encode(experiment, here, actions.shape, observed), forest

    def leaf_values(weights: Weights, clip: Array | None, leaves: Code) -> Array:
        q = (_linear_values if tidy else _linear_values.fun)(features, weights, leaves)
        return q if clip is None else jnp.clip(q, -clip, clip)

    def grow(states: State, actions: Array, steps: Array) -> tuple[Code, Array, Code, Paths]:
        root, forest = plant(states, actions, steps)
        leaves, paths = _unflatten(forest.expand()[:2], actions.shape)
        if actions.ndim > 2:  # a block: its steps go first, so that each one's leaves lie together
            leaves, paths = separately(jax.tree.map, lambda x: x.swapaxes(0, 1), (leaves, paths))
        return root, actions, encode(experiment, leaves, paths.gain.shape, observed), paths

    def grown(root: Code, actions: Array, leaves: Code, paths: Paths) -> Trees:
        def target(weights: Weights, clip: Array | None = None) -> PerPair:
            return paths.backup(leaf_values(weights, clip, leaves), shape, shape.depth - 1)[0]

        return Trees(root, actions, target, paths.gain)

    def on_demand(states: State, actions: Array, steps: Array) -> Trees:
        (root, forest), pairs = plant(states, actions, steps), actions.shape

        def q(weights: Weights, clip: Array | None, leaves: State, batch: tuple[int, ...]) -> Array:
            code = encode(experiment, _unflatten(leaves, pairs), (batch[0], *pairs), observed)
            return leaf_values(weights, clip, code).reshape(-1, *batch)

        def target(weights: Weights, clip: Array | None = None) -> PerPair:
            most_leaves = max(room // actions.size, 1)
            return forest.targets(partial(q, weights, clip), most_leaves).reshape(pairs)

        return Trees(root, actions, target, _unflatten(forest.root().paths.gain, pairs))

    lanes = pairs[1].shape[-1]
    leaves = lanes * experiment.leaves_per_step
    if leaves > room or shape.prunes:
        return lambda position: on_demand(*take(roots, position))
    if leaves * len(steps) > room or not layout.grows_ahead(lanes):
        return lambda position: grown(*grow(*take(roots, position)))
    block, step_axes = grow(*roots), (features.batch_axis, 0) * 2
    return lambda position: grown(
        *(take(part, position, axis) for part, axis in zip(block, step_axes, strict=True))
    )


def _addressed(experiment: Experiment, streams: Stream, purpose: int, steps: Array) -> Stream:
    """A stream for each step and place in the batch: to draw the pair (0), or its tree (1)."""
    return streams.fork(purpose).fork(jnp.arange(experiment.batch_size)[:, None]).fork(steps)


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
