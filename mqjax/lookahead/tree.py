"""The one tree builder. Trees grow side by side, a level at a time, with the roots last.

`Forest.expand` grows full trees without looking at q, and `Paths.backup` values them,
differentiably. `Forest.targets` does both, in bounded memory, and prunes if it is asked to.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt32

from mqjax._xla.arrays import (
    best_rows,
    largest,
    max_over_rows,
    merge_axes,
    pick,
    repeat,
    sum_over_rows,
    take,
    where,
)
from mqjax._xla.backend import separately
from mqjax._xla.draws import Stream
from mqjax.envs.base import State, simulate
from mqjax.envs.experience import Experience
from mqjax.lookahead.shape import Shape

ActionValues = Callable[[State, tuple[int, ...]], Float[Array, "A nodes roots"]]
"""q for a batch of states, given the shape of that batch."""


class Outcome(NamedTuple):
    """A step from each of a level's nodes by each of its children: [children, parents, roots]."""

    states: State
    reward: Array
    terminated: Array  # a flag, or a learned model's probability
    known: Bool[Array, "..."] | None = None  # false where a learned model has never seen the pair


Simulator = Callable[[Any, State, Int[Array, "children #parents roots"]], Outcome]


def stepping(env: Any) -> Simulator:
    def step(streams: Stream | None, states: State, actions: Array) -> Outcome:
        shared = actions.shape[1] == 1
        for_parents = jax.vmap(jax.vmap(partial(simulate, env)), (0, 0, None if shared else 0))
        # Children share their parent's state, so what no action changes is computed once.
        for_children = jax.vmap(for_parents, (0, None, 0))
        return Outcome(*for_children(streams, states, actions[:, 0] if shared else actions))

    return step


class Targets(NamedTuple):
    values: Float[Array, "*roots"]
    gain: Float[Array, "*roots"]  # see `Paths.largest_gain`


class Paths(NamedTuple):
    """The ways from the roots to the nodes of one level, reduced to what a target needs.

    Rewards on the way down pass through every max and mean unchanged, so a node is worth
    `gain + scale * value`. Termination sets `scale` to 0 for the whole subtree.
    """

    gain: Float[Array, "nodes *roots"]
    scale: Float[Array, "nodes *roots"]
    # The action at which a path met a pair that the model has never seen, or -1. It stays in that
    # state from there on, and is worth that action's q.
    stuck: Int[Array, "nodes *roots"] | None = None

    @property
    def goes_on(self) -> Bool[Array, "nodes *roots"]:
        return (self.scale > 0) if self.stuck is None else (self.scale > 0) & (self.stuck < 0)

    @property
    def largest_gain(self) -> Float[Array, "*roots"]:
        """In size. It tells a q that is large for its rewards from one that diverges."""
        gains = lax.stop_gradient(self.gain)
        return max_over_rows(jnp.where(gains > -jnp.inf, abs(gains), 0))  # not a beam's spare slots

    def backup(self, q: Float[Array, "A nodes *roots"], shape: Shape, levels: int) -> Array:
        """The values of the nodes' ancestors, `levels` up, given q at the nodes."""
        best = largest(q)
        if self.stuck is not None:
            best = jnp.where(self.stuck < 0, best, pick(q, self.stuck))
        # A select, not a product: q may be NaN past the end of an episode.
        values = self.gain + jnp.where(self.scale > 0, self.scale * best, 0)
        for _ in range(levels):
            values = _parents(values, shape)
        return values


class Level(NamedTuple):
    states: State
    paths: Paths
    # Child c of node k is node k · fan + c + 1, and draws from that fork of its root's stream.
    numbers: UInt32[Array, "nodes 1"]


class Forest(NamedTuple):
    """One tree for each root pair, yet to be grown."""

    shape: Shape
    simulator: Simulator
    streams: Stream | None  # None if the simulator draws nothing
    states: State | Experience  # in the second case, the root's step has been taken
    actions: Int[Array, " roots"]
    discount: Float[Array, " #roots"]
    # A state past the end of an episode may be NaN, which would reach a gradient through the
    # mask. A tidy forest puts the last live state there instead.
    tidy: bool = False
    has_gaps: bool = False  # whether the simulator may say that it does not know
    looped: bool = False  # see `layout.grows_in_a_loop`

    def root(self) -> Level:
        gain = jnp.zeros((1, len(self.actions)), self.discount.dtype)
        states, numbers = jax.tree.map(lambda x: x[None], self.states), jnp.zeros((1, 1, 1), "u4")
        forest, paths = self, Paths(gain, gain + 1)
        if isinstance(states, Experience):
            taken, known = jax.tree.map(lambda x: x[None], states), None
            if self.has_gaps:
                paths = paths._replace(stuck=jnp.full(gain.shape, -1, jnp.int32))
                known = jnp.ones_like(taken.terminated)
            outcome = Outcome(taken.after, taken.reward, taken.terminated, known)
            forest, states = self._replace(simulator=lambda *_: outcome), states.observation
        return forest._step(states, paths, numbers, self.actions[None, None])

    def expand(self) -> Level:
        """The leaves of every tree, all at once."""
        return self._grow(self.root(), self.shape.depth - 1)

    def targets(self, q: ActionValues, most_leaves: int) -> Targets:
        """τ_n, going depth-first as far as it takes to hold at most `most_leaves` per tree."""
        shape = self.shape
        if shape.beam is not None:
            return self._beam_search(q, shape.beam)
        grow = partial(self._grow, ranking=q if shape.prunes else None)

        def value(level: Level, levels: int) -> Targets:
            """Of each of the level's nodes."""
            nodes, fitting = len(level.numbers), most_leaves // shape.fan**levels
            if nodes <= fitting:
                states, paths, _ = grow(level, levels)
                values = paths.backup(q(states, paths.gain.shape), shape, levels)
                return Targets(values, paths.largest_gain)
            if nodes == 1:
                values, gain = value(grow(level, 1), levels - 1)
                return Targets(_parents(values, shape), gain)
            size = max(n for n in range(1, max(fitting, 1) + 1) if nodes % n == 0)
            groups = jax.tree.map(lambda x: x.reshape(nodes // size, size, *x.shape[1:]), level)
            # A gradient regrows each group, so that it too needs no room for the whole tree.
            subtrees: Any = partial(value, levels=levels)
            subtrees = jax.checkpoint(subtrees) if self.tidy else subtrees
            values, gains = lax.map(subtrees, groups)
            return Targets(values.reshape(nodes, -1), max_over_rows(gains))

        values, gain = value(self.root(), shape.depth - 1)
        return Targets(values[0], gain)

    def _beam_search(self, q: ActionValues, width: int) -> Targets:
        """A path that has ended gives up its slot, and the best of them waits for the final max."""
        full, roots = self.shape.full_levels, jnp.arange(len(self.actions))
        states, paths, numbers = self._grow(self.root(), full - 1)
        # Spare slots hold paths that have ended, and are worth nothing.
        slots, filled = jnp.arange(width), len(numbers)
        states, (gain, scale, stuck) = jax.tree.map(lambda x: x[slots % filled], (states, paths))
        spare = slots[:, None] >= filled
        paths = Paths(jnp.where(spare, -jnp.inf, gain), jnp.where(spare, 0, scale), stuck)
        numbers = jnp.zeros((width, 1), "u4")  # no step of this tree draws anything

        def deepen(carry: tuple[Any, ...], _: Any) -> tuple[tuple[Any, ...], None]:
            states, paths, ended, _, largest_gain = carry
            states, paths, _ = self._grow(Level(states, paths, numbers), 1)
            worth = separately(paths.backup, q(states, paths.gain.shape), self.shape, 0)
            ended = jnp.maximum(ended, max_over_rows(jnp.where(paths.goes_on, -jnp.inf, worth)))
            best = best_rows(jnp.where(paths.goes_on, worth, -jnp.inf), width)
            kept = separately(jax.tree.map, lambda x: x[best, roots], (states, paths))
            largest_gain = jnp.maximum(largest_gain, paths.largest_gain)
            return (*kept, ended, max_over_rows(worth), largest_gain), None

        nothing = jnp.full_like(gain[0], -jnp.inf)
        start = states, paths, nothing, nothing, paths.largest_gain
        (*_, ended, best, largest_gain), _ = lax.scan(deepen, start, length=self.shape.depth - full)
        return Targets(jnp.maximum(ended, best), largest_gain)

    def _grow(self, level: Level, levels: int, ranking: ActionValues | None = None) -> Level:
        if self.looped and ranking is None and levels > 1:
            return self._grow_in_a_loop(level, levels)
        fan, tried = self.shape.fan, self.shape.actions
        for _ in range(levels):
            states, paths, parents = level
            child = lax.broadcasted_iota(jnp.int32, (fan, 1, len(self.actions)), 0)
            numbers = parents * fan + jnp.arange(1, fan + 1, dtype=jnp.uint32)[:, None, None]
            if ranking is None:
                actions = lax.rem(child, jnp.int32(tried))
            else:
                best = best_rows(ranking(states, paths.gain.shape), tried)
                actions = separately(jnp.tile, best, (fan // tried, 1, 1))
            level = self._step(states, paths, numbers, actions)
        return level

    def _grow_in_a_loop(self, level: Level, levels: int) -> Level:
        """Breadth-first, one parent per turn, so that the simulator is compiled only once."""
        fan, first = self.shape.fan, len(level.numbers)
        parents = first * sum(fan**depth for depth in range(levels))

        def grow_one(index: Array, queue: Level) -> Level:
            parent = jax.tree.map(lambda x: x[None], take(queue, index))
            place: Any = {"start_index": first + index * fan, "allow_negative_indices": False}
            append = partial(lax.dynamic_update_slice_in_dim, axis=0, **place)
            return jax.tree.map(append, queue, self._grow(parent, 1))

        def with_room(x: Array) -> Array:
            return jnp.concatenate([x, jnp.zeros_like(x, shape=(parents * fan, *x.shape[1:]))])

        queue = repeat(parents, grow_one, jax.tree.map(with_room, level))
        leaves = np.arange(first)
        for _ in range(levels):  # the queue keeps siblings together; a level has the children first
            leaves = (first + leaves * fan + np.arange(fan)[:, None]).ravel()
        return separately(jax.tree.map, lambda x: x[leaves], queue)

    def _step(
        self,
        states: State,
        paths: Paths,
        numbers: UInt32[Array, "children parents 1"],
        actions: Int[Array, "children #parents roots"],
    ) -> Level:
        def step() -> tuple[State, Paths]:
            streams, (gain, scale, stuck) = self.streams and self.streams.fork(numbers), paths
            after, reward, terminated, known = self.simulator(streams, states, actions)
            before = jax.tree.map(lambda x: x[None], states)
            gained = gain + jnp.where(scale > 0, scale * reward.astype(gain.dtype), 0)
            onward = scale * self.discount
            scaled = jnp.where(terminated, 0, onward)
            if terminated.dtype != bool:
                scaled = jnp.where(scale > 0, onward * (1 - terminated), 0)
            if known is not None and stuck is not None:
                stuck = jnp.where((stuck < 0) & ~known, actions, stuck)
                after, gained, scaled = where(
                    stuck < 0, (after, gained, scaled), (before, gain[None], scale[None])
                )
            if self.tidy:
                after = where(scaled > 0, after, before)
            return after, Paths(gained, scaled, stuck)

        return merge_axes(Level(*separately(step), numbers), 2)


def _parents(values: Float[Array, "nodes *roots"], shape: Shape) -> Array:
    """From children to their parents: the mean over draws, then the best of the actions."""
    halves = values.reshape(1 + shape.double, shape.draws, shape.actions, -1, *values.shape[1:])
    means = [sum_over_rows(draws) / shape.draws for draws in halves]
    if not shape.double:
        return separately(largest, means[0])
    return separately(lambda: pick(means[1], means[0].argmax(0)))
