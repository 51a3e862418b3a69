"""The levels of many trees, and the step from one level to the next."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, UInt32

from mqjax._xla.arrays import merge_axes
from mqjax._xla.draws import Stream
from mqjax._xla.hints import separately
from mqjax.envs.base import State
from mqjax.envs.experience import Experience
from mqjax.lookahead.paths import Paths
from mqjax.lookahead.shape import Shape
from mqjax.lookahead.simulators import Actions, Outcome, Simulator

ActionValues = Callable[[State, tuple[int, ...]], Float[Array, "A nodes roots"]]
"""q for a batch of states, given the shape of that batch."""


class Level(NamedTuple):
    """The nodes at one depth. All first children come first, then all second ones, and so on."""

    states: State
    paths: Paths
    # Child c of node k has the number k · fan + c + 1, and draws from that fork of its tree's
    # stream. So the order in which nodes are visited changes no draw.
    numbers: UInt32[Array, "nodes 1"]

    @property
    def size(self) -> int:
        return len(self.numbers)


class Trees(NamedTuple):
    """How to grow one tree for each of a vector of root pairs."""

    shape: Shape
    simulator: Simulator
    streams: Stream | None  # one for each tree; None if the simulator draws nothing
    discount: Float[Array, " #roots"]

    def first_level(self, roots: State | Experience, actions: Int[Array, " roots"]) -> Level:
        """Where the root pairs lead: in the simulator, or as they were seen to."""
        paths = Paths.empty(len(actions), self.discount.dtype, self.simulator.has_gaps)
        numbers, actions = jnp.zeros((1, 1, 1), jnp.uint32), actions[None, None]
        if not isinstance(roots, Experience):
            return self._step(_with_axis(roots), paths, numbers, actions)
        _, reward, after, ended = _with_axis(_with_axis(roots))
        seen = Outcome(after, reward, ended, jnp.ones_like(ended))
        return merge_axes(Level(after, paths.extended(actions, seen, self.discount), numbers), 2)

    def children(self, level: Level, actions: Actions | None = None) -> Level:
        """By default, child c of a node takes action c modulo the number of actions."""
        fan, roots = self.shape.fan, level.paths.shape[-1]
        if actions is None:
            child = lax.broadcasted_iota(jnp.int32, (fan, 1, roots), 0)
            actions = lax.rem(child, jnp.int32(self.shape.actions))
        numbers = level.numbers * fan + jnp.arange(1, fan + 1, dtype=jnp.uint32)[:, None, None]
        return self._step(level.states, level.paths, numbers, actions)

    def _step(self, states: State, paths: Paths, numbers: Array, actions: Actions) -> Level:
        def step() -> tuple[State, Paths]:
            streams = self.streams and self.streams.fork(numbers)
            outcome = self.simulator.step(streams, states, actions)
            return outcome.states, paths.extended(actions, outcome, self.discount)

        return merge_axes(Level(*separately(step), numbers), 2)


def _with_axis(tree: Any) -> Any:
    return jax.tree.map(lambda x: x[None], tree)
