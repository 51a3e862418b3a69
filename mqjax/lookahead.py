"""The lookahead tree of multi Q-learning (Carvalho, Santos and Melo, arXiv:2309.16819).

    τ_n(s, a) = r                                           if the step terminates
              = r + γ max_a' q(s', a')                      if n = 1
              = r + γ max_a' mean of m draws of τ_{n-1}(s', a')   otherwise

`expand` grows trees without looking at q, and `Tree.backup` values them, differentiably.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from mqjax import checks
from mqjax.arrays import largest, sum_over_rows
from mqjax.backend import separately
from mqjax.draws import Stream
from mqjax.envs.base import Environment, State, simulate

MAX_DEPTH, MAX_NODES = 128, 2**23


class Tree(eqx.Module):
    """A batch of trees, reduced to what their targets need: the path to each leaf.

    Rewards on the way down pass through every max and mean unchanged, so a leaf is worth
    `gain + scale * max q`. Termination sets `scale` to 0 for the whole subtree.
    """

    gain: Float[Array, "leaves *roots"]
    scale: Float[Array, "leaves *roots"]
    num_actions: int = eqx.field(static=True)
    breadth: int = eqx.field(static=True)
    depth: int = eqx.field(static=True)

    def backup(self, leaf_q: Float[Array, "A leaves *roots"]) -> Float[Array, "*roots"]:
        # A select, not a product: q may be NaN past the end of an episode.
        values = self.gain + jnp.where(self.scale > 0, self.scale * largest(leaf_q), 0)
        for _ in range(self.depth - 1):
            draws = values.reshape(self.breadth, self.num_actions, -1, *values.shape[1:])
            values = separately(largest, sum_over_rows(draws) / self.breadth)
        return values[0]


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

    def leaves(self, env: Environment) -> int:
        return (env.num_actions * self.effective_breadth(env)) ** (self.depth - 1)

    def simulator_calls(self, env: Environment) -> int:
        """Nodes in one tree, dead or alive."""
        fan = env.num_actions * self.effective_breadth(env)
        return sum(fan**level for level in range(self.depth))

    def check_size(self, env: Environment) -> None:
        calls = self.simulator_calls(env)
        if calls > MAX_NODES:
            raise ValueError(
                f"depth={self.depth} and breadth={self.breadth} with {env.num_actions} actions "
                f"make a tree of about 10^{math.log10(calls):.1f} simulator calls, past the limit "
                f"of {MAX_NODES:,}. Lower the depth or the breadth."
            )

    def expand(
        self,
        streams: Stream,
        env: Environment,
        states: State,
        actions: Int[Array, " roots"],
        discount: Float[Array, " #roots"],
    ) -> tuple[State, Tree]:
        """Grow a tree from each root pair; return the leaves' states, [leaves, roots], and trees.

        Nodes are numbered level by level, and each draws from its own fork of its root's stream.
        """
        breadth = self.effective_breadth(env)
        step = jax.vmap(jax.vmap(partial(simulate, env)), (0, 0, None))
        # Children share their parent's state, so what no action changes is computed once.
        step_children = jax.vmap(step, (0, None, 0))

        def grow(states: State, gain: Array, scale: Array, numbered: int) -> tuple[Any, ...]:
            fan, parents = env.num_actions * breadth if numbered else 1, len(gain)
            child = lax.broadcasted_iota(jnp.int32, (fan, len(actions)), 0)
            numbers = numbered + child[:, None] * parents + jnp.arange(parents)[:, None]
            choices = lax.rem(child, jnp.int32(env.num_actions)) if numbered else actions[None]
            states, reward, terminated = step_children(streams.fork(numbers), states, choices)
            gain = gain + jnp.where(scale > 0, scale * reward.astype(gain.dtype), 0)
            return states, gain, jnp.where(terminated, 0, scale * discount)

        gain = jnp.zeros((1, len(actions)), discount.dtype)
        states, scale, numbered = jax.tree.map(lambda x: x[None], states), jnp.ones_like(gain), 0
        for _ in range(self.depth):
            level = separately(grow, states, gain, scale, numbered)
            states, gain, scale = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), level)
            numbered += len(gain)
        return states, Tree(gain, scale, env.num_actions, breadth, self.depth)
