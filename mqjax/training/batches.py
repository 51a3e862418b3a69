"""A block's training pairs and their trees, prepared before the weights are known."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from mqjax._xla import layout
from mqjax._xla.arrays import Slices, cast, merge_axes, over, pick
from mqjax._xla.backend import separately, trace_state
from mqjax._xla.draws import Stream
from mqjax.envs.base import State, if_random, step_size, widened
from mqjax.envs.experience import Experience, try_out
from mqjax.features.base import Code, Features, PerPair, Weights
from mqjax.lookahead.tree import Forest, Paths, Targets, stepping
from mqjax.models.base import Knowledge
from mqjax.q.base import within
from mqjax.training.experiment import Experiment


class Trees(NamedTuple):
    """One step's pairs, and what can be known of their targets without weights."""

    root: Code
    action: Int[Array, "batch lanes"]
    targets: Callable[..., Targets]


class Batch:
    """What a rule sees of one step, at that step's weights; see `rules.base.Batch`.

    A pair whose action the q-function masks as illegal teaches nothing, and is left out.
    """

    def __init__(self, experiment: Experiment, trees: Trees, weights: Weights) -> None:
        self._experiment, self._trees, self._weights = experiment, trees, weights
        features = experiment.q.features
        self._value, self._add = features.taken(weights, trees.root, trees.action)
        masked = features.masked(weights, trees.root, self._value)
        self._masked = None if masked is None else pick(masked, trees.action)
        self._trace = trace_state()
        self._gain: PerPair | None = None

    def value(self, weights: Weights) -> PerPair:
        experiment, (root, action, _) = self._experiment, self._trees
        if weights is self._weights:
            return self._unmasked(self._value)
        if experiment.rule.differentiates_target:
            return self._unmasked(pick(_values(experiment.q.features, weights, root), action))
        return self._unmasked(experiment.q.features.taken(weights, root, action)[0])

    def target(self, weights: Weights, clip: Array | None = None) -> PerPair:
        values, gain = self._trees.targets(weights, clip)
        if trace_state() == self._trace:  # nothing may leave a rule's own `vjp` or `cond`
            self._gain = gain
        return values

    def add(self, weights: Weights, amounts: PerPair) -> Weights:
        return self._add(weights, self._unmasked(amounts) / len(amounts))

    def gain(self) -> PerPair:
        """See `Paths.largest_gain`. Ask after the rule's turn, to reuse the trees that it grew."""
        return self._trees.targets(self._weights).gain if self._gain is None else self._gain

    def _unmasked(self, values: PerPair) -> PerPair:
        return values if self._masked is None else jnp.where(self._masked, 0, values)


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
    values = separately(experiment.q.features.values, weights, encode(experiment, states, batch))
    return within(values, experiment.rule.bound)


class Roots(NamedTuple):
    """Pairs as [batch, lanes], or a block's as [block, batch, lanes], and their trees' draws."""

    states: State | Experience
    actions: Int[Array, "*block batch lanes"]
    streams: Stream | None

    @property
    def observed(self) -> bool:
        return isinstance(self.states, Experience)


class Grown(NamedTuple):
    root: Code
    leaves: Code
    paths: Paths


Ahead = Slices | tuple[Slices, Slices]  # a block's roots, or its grown trees


def draw(experiment: Experiment, player: Any, streams: Stream, steps: Array) -> Roots:
    """Each step and place in the batch has a stream to draw its pair, and one for its tree."""
    env, dtype, places = experiment.env, experiment.dtype, jnp.arange(experiment.batch_size)
    for_pairs, for_trees = (
        streams.fork(part).fork(places[:, None]).fork(steps[:, None, None]) for part in range(2)
    )
    states, actions = separately(experiment.source.sample, player, for_pairs.first, steps[0])
    actions = actions.astype(jnp.int32)
    if isinstance(states, Experience):
        return Roots(states, actions, for_trees)
    states = cast(widened(env, states), dtype)
    if experiment.model is None:
        return Roots(states, actions, if_random(env, for_trees))
    return Roots(try_out(env, for_trees.fork(0), states, actions, dtype), actions, for_trees)


class Grower(NamedTuple):
    """Decides when a block's trees grow. The draws are the same each way.

    Full trees do not depend on the weights, so small ones all grow at once, outside the
    sequential updates. Others grow when their turn comes, and depth-first if they have more
    leaves than there is `room` for.
    """

    experiment: Experiment
    knowledge: Knowledge
    room: int

    def ahead(self, block: Roots) -> Ahead:
        if not (self._fits(block) and layout.grows_ahead(block.actions.shape[-1])):
            return Slices(block)
        root, leaves, paths = self._grow(block)
        return Slices((root, leaves), self._features.batch_axis), Slices((block.actions, paths))

    def trees(self, ahead: Ahead, position: Int[Array, ""]) -> Trees:
        """Of one step of the block."""
        if not isinstance(ahead, Slices):
            (root, leaves), (actions, paths) = (part[position] for part in ahead)
            return self._valued(Grown(root, leaves, paths), actions)
        roots = ahead[position]
        if self._fits(roots):
            return self._valued(self._grow(roots), roots.actions)
        return self._on_demand(roots)

    @property
    def _features(self) -> Features:
        return self.experiment.q.features

    def _fits(self, roots: Roots) -> bool:
        shape = self.experiment.shape
        return not shape.prunes and roots.actions.size * shape.leaves <= self.room

    def _plant(self, roots: Roots) -> tuple[Code, Forest]:
        experiment, env, model = self.experiment, self.experiment.env, self.experiment.model
        batch, discount = roots.actions.shape, experiment.discount
        flat = merge_axes((*roots, jnp.broadcast_to(discount, batch)), len(batch))
        states, actions, streams, discount = flat
        may_loop = model is None and experiment.shape.depth > 2  # else skip tracing the step
        forest = Forest(
            experiment.shape,
            stepping(env) if model is None else partial(model.step, self.knowledge),
            streams,
            states,
            actions,
            discount,
            tidy=experiment.rule.differentiates_target,
            has_gaps=model is not None and model.has_gaps,
            looped=may_loop and layout.grows_in_a_loop(actions.size, *step_size(env)),
        )
        here = roots.states.observation if roots.observed else roots.states
        return encode(experiment, here, batch, roots.observed), forest

    def _grow(self, roots: Roots) -> Grown:
        root, forest = self._plant(roots)
        leaves, paths = _unflatten(forest.expand()[:2], roots.actions.shape)
        if roots.actions.ndim > 2:  # a block's steps go first, so each one's leaves lie together
            leaves, paths = separately(jax.tree.map, lambda x: x.swapaxes(0, 1), (leaves, paths))
        return Grown(root, encode(self.experiment, leaves, paths.gain.shape, roots.observed), paths)

    def _valued(self, grown: Grown, actions: Array) -> Trees:
        (root, leaves, paths), shape = grown, self.experiment.shape

        def targets(weights: Weights, clip: Array | None = None) -> Targets:
            values = paths.backup(self._q(weights, clip, leaves), shape, shape.depth - 1)
            return Targets(values[0], paths.largest_gain)

        return Trees(root, actions, targets)

    def _on_demand(self, roots: Roots) -> Trees:
        (root, forest), pairs = self._plant(roots), roots.actions.shape

        def q(weights: Weights, clip: Array | None, leaves: State, batch: tuple[int, ...]) -> Array:
            leaves = _unflatten(leaves, pairs)
            code = encode(self.experiment, leaves, (batch[0], *pairs), roots.observed)
            return self._q(weights, clip, code).reshape(-1, *batch)

        def targets(weights: Weights, clip: Array | None = None) -> Targets:
            most_leaves = max(self.room // roots.actions.size, 1)
            found = forest.targets(partial(q, weights, clip), most_leaves)
            return jax.tree.map(lambda x: x.reshape(pairs), found)

        return Trees(root, roots.actions, targets)

    def _q(self, weights: Weights, clip: Array | None, leaves: Code) -> Array:
        values = _values if self.experiment.rule.differentiates_target else _values.fun
        return within(values(self._features, weights, leaves), clip)


@jax.custom_vjp
def _values(features: Features, weights: Weights, code: Code) -> Array:
    """q, with the feature map's own gradient, which is far faster than autodiff."""
    return separately(features.values, weights, code)


def _gradient(inputs: tuple[Features, Weights, Code], amounts: Array) -> tuple[Any, ...]:
    features, weights, code = inputs
    merged = amounts.ndim - 2  # the axes between the actions and the lanes

    def as_batch(x: Array, axis: int = features.batch_axis) -> Array:
        return x.reshape(*x.shape[:axis], -1, *x.shape[axis + merged :])

    return (
        None,
        features.gradient(weights, jax.tree.map(as_batch, code), as_batch(amounts, 1)),
        None,
    )


_values.defvjp(lambda *inputs: (_values.fun(*inputs), inputs), _gradient)


def _unflatten(nodes: Any, roots: tuple[int, ...]) -> Any:
    return jax.tree.map(lambda x: x.reshape(len(x), *roots, *x.shape[2:]), nodes)
