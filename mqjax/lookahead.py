"""The lookahead tree of multi Q-learning (Carvalho, Santos and Melo, arXiv:2309.16819).

    τ_n(s, a) = r                                                 if the step terminates
              = r + γ max_a' q(s', a')                            if n = 1
              = r + γ max_a' mean of m draws of τ_{n-1}(s', a')   otherwise

`Forest.expand` grows trees without looking at q, and `Paths.backup` values them, differentiably.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, UInt32

from mqjax import checks
from mqjax.arrays import largest, merge_axes, sum_over_rows, where
from mqjax.backend import separately
from mqjax.draws import Stream
from mqjax.envs.base import Environment, State, simulate

MAX_CALLS = 2**32 - 1  # a node's number is a uint32
MAX_DEPTH, MAX_FAN = 128, 2**22

ActionValues = Callable[[State, tuple[int, ...]], Float[Array, "A nodes roots"]]
"""q for a batch of states, given the shape of that batch."""


@jax.tree_util.register_static
@dataclass(frozen=True)
class Lookahead:
    """A full tree: `depth` steps from root to leaf, `breadth` draws of every action below it."""

    depth: int = 1
    breadth: int = 1

    def __post_init__(self) -> None:
        fix = "Use depth=1 for ordinary Q-learning, or 2 or more to look ahead."
        depth = checks.count("depth", self.depth, fix, most=MAX_DEPTH)
        fix = "Use breadth=1 for one draw of each action, or more to reduce the bias."
        breadth = checks.count("breadth", self.breadth, fix)
        vars(self).update(depth=depth, breadth=breadth)  # NumPy's integers would overflow

    def effective_breadth(self, env: Environment) -> int:
        """Breadth, or 1 where further draws would repeat the first."""
        return 1 if self.depth == 1 or getattr(env, "deterministic", False) else self.breadth

    def fan(self, env: Environment) -> int:
        """Children per node."""
        return env.num_actions * self.effective_breadth(env)

    def leaves(self, env: Environment) -> int:
        return self.fan(env) ** (self.depth - 1)

    def simulator_calls(self, env: Environment) -> int:
        """Nodes in one tree, dead or alive."""
        fan = self.fan(env)
        return sum(fan**level for level in range(self.depth))

    def check_size(self, env: Environment) -> None:
        calls, fan = self.simulator_calls(env), self.fan(env)
        if calls > MAX_CALLS or fan > MAX_FAN:
            raise ValueError(
                f"depth={self.depth} and breadth={self.breadth} with {env.num_actions} actions "
                f"make a tree of about 10^{math.log10(calls):.1f} simulator calls. The limits are "
                f"{MAX_CALLS:,} calls, and {MAX_FAN:,} children of one node. "
                "Lower the depth or the breadth."
            )


class Paths(NamedTuple):
    """The ways from the roots to the nodes of one level, reduced to what a target needs.

    Rewards on the way down pass through every max and mean unchanged, so a node is worth
    `gain + scale * value`. Termination sets `scale` to 0 for the whole subtree.
    """

    gain: Float[Array, "nodes *roots"]
    scale: Float[Array, "nodes *roots"]

    def backup(self, q: Float[Array, "A nodes *roots"], fan: int, levels: int) -> Array:
        """The values of the nodes' ancestors, `levels` up, given q at the nodes."""
        # A select, not a product: q may be NaN past the end of an episode.
        values = self.gain + jnp.where(self.scale > 0, self.scale * largest(q), 0)
        for _ in range(levels):
            values = _best_mean(values, len(q), fan)
        return values


class Level(NamedTuple):
    states: State
    paths: Paths
    # Child c of node k is node k · fan + c + 1, and draws from that fork of its root's stream.
    numbers: UInt32[Array, "nodes 1"]


class Forest(NamedTuple):
    """One tree for each root pair, yet to be grown."""

    lookahead: Lookahead
    env: Environment
    streams: Stream
    states: State
    actions: Int[Array, " roots"]
    discount: Float[Array, " #roots"]
    # A state past the end of an episode may be NaN, which would reach a gradient through the
    # mask. A tidy forest puts the last live state there instead.
    tidy: bool = False

    def root(self) -> Level:
        gain = jnp.zeros((1, len(self.actions)), self.discount.dtype)
        states, numbers = jax.tree.map(lambda x: x[None], self.states), jnp.zeros((1, 1, 1), "u4")
        return self._step(states, Paths(gain, gain + 1), numbers, self.actions[None])

    def expand(self) -> Level:
        """The leaves of every tree, all at once."""
        return self._grow(self.root(), self.lookahead.depth - 1)

    def targets(self, q: ActionValues, most_leaves: int) -> Float[Array, " roots"]:
        """τ_n, going depth-first as far as it takes to hold at most `most_leaves` per tree."""
        fan = self.lookahead.fan(self.env)

        def value(level: Level, levels: int) -> Float[Array, "nodes roots"]:
            nodes, fitting = len(level.numbers), most_leaves // fan**levels
            if nodes <= fitting:
                states, paths, _ = self._grow(level, levels)
                return paths.backup(q(states, paths.gain.shape), fan, levels)
            if nodes == 1:
                children = value(self._grow(level, 1), levels - 1)
                return _best_mean(children, self.env.num_actions, fan)
            size = max(n for n in range(1, max(fitting, 1) + 1) if nodes % n == 0)
            groups = jax.tree.map(lambda x: x.reshape(nodes // size, size, *x.shape[1:]), level)
            # A gradient regrows each group, so that it too needs no room for the whole tree.
            subtrees = partial(value, levels=levels)
            return lax.map(jax.checkpoint(subtrees) if self.tidy else subtrees, groups).reshape(
                nodes, -1
            )

        return value(self.root(), self.lookahead.depth - 1)[0]

    def _grow(self, level: Level, levels: int) -> Level:
        fan = self.lookahead.fan(self.env)
        for _ in range(levels):
            child = lax.broadcasted_iota(jnp.int32, (fan, len(self.actions)), 0)
            numbers = level.numbers * fan + jnp.arange(1, fan + 1, dtype=jnp.uint32)[:, None, None]
            actions = lax.rem(child, jnp.int32(self.env.num_actions))
            level = self._step(level.states, level.paths, numbers, actions)
        return level

    def _step(
        self,
        states: State,
        paths: Paths,
        numbers: UInt32[Array, "children parents 1"],
        actions: Int[Array, "children roots"],
    ) -> Level:
        for_parents = jax.vmap(jax.vmap(partial(simulate, self.env)), (0, 0, None))
        # Children share their parent's state, so what no action changes is computed once.
        for_children = jax.vmap(for_parents, (0, None, 0))

        def step() -> tuple[State, Paths]:
            after, reward, terminated = for_children(self.streams.fork(numbers), states, actions)
            gain, scale = paths
            gain += jnp.where(scale > 0, scale * reward.astype(gain.dtype), 0)
            scale = jnp.where(terminated, 0, scale * self.discount)
            if self.tidy:
                after = where(scale > 0, after, jax.tree.map(lambda x: x[None], states))
            return after, Paths(gain, scale)

        return merge_axes(Level(*separately(step), numbers), 2)


def _best_mean(values: Float[Array, "nodes *roots"], num_actions: int, fan: int) -> Array:
    """From children to their parents: the mean over draws, then the max over actions."""
    draws = values.reshape(fan // num_actions, num_actions, -1, *values.shape[1:])
    return separately(largest, sum_over_rows(draws) / len(draws))
