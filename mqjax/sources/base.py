"""The interface between the training loop and a source of pairs.

The loop works a block of steps at a time. It asks for the block's `pairs` before any of its
updates, and lets the source `play` after each. Arrays have one lane for each run, on the last of
their batch axes.
"""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree, UInt32

from mqjax._xla.arrays import merge_axes
from mqjax._xla.draws import Stream, below
from mqjax.envs.base import Environment, State

Bits = UInt32[Array, "*batch lanes"]
Pairs = tuple[State, Int[Array, "*batch"]]
Pool = Callable[[Bits], Pairs]
"""A uniform draw from some pairs, for each word of random bits."""

SourceState: TypeAlias = PyTree
Policy = Callable[[State, Bool[Array, " lanes"]], Float[Array, "A lanes"]]
"""The present action values in each lane's state. Those of lanes that explore are not read."""

BLOCK = 32


class Context(NamedTuple):
    """What a source needs to know of the rest of the experiment."""

    env: Environment
    block: int
    batch_size: int
    dtype: str
    time_limit: int | None
    has_model: bool  # which learns from steps as they were seen, and grows the trees


class Episodes(NamedTuple):
    """Of one step of play."""

    ended: Bool[Array, " lanes"]
    returns: Float[Array, " lanes"]  # so far


class Source(eqx.Module):
    plays: ClassVar[bool] = False

    @property
    def logs(self) -> Any:
        """Its `Logged` transitions, if it has those and not states that a simulator can step."""
        return None

    @property
    def default_block(self) -> int:
        return BLOCK

    @property
    def exploration(self) -> PyTree:
        """The part of it in which runs that share a compilation may differ."""
        return None

    def with_exploration(self, exploration: PyTree) -> Self:
        return self

    def check_fits(self, env: Environment) -> None:
        """Refuse an environment whose pairs these cannot be."""

    def pairs_kept(self, context: Context) -> int:
        """By each run."""
        return 0

    def simulator_calls(self, context: Context, steps: Any, tree: int) -> Any:
        """In a run's first `steps` steps, if a `tree` has so many nodes."""
        return steps * context.batch_size * (1 if context.has_model else tree)

    def start(self, context: Context, streams: Stream) -> SourceState:
        return None

    @abc.abstractmethod
    def pairs(self, state: SourceState, bits: Bits, step: Int[Array, ""]) -> Pairs:
        """Those of the block that begins at `step`, one for each word of `bits`."""

    def prepare(self, context: Context, streams: Stream, steps: Int[Array, " block"]) -> PyTree:
        """The part of a block's play that needs no weights."""
        return None

    def play(
        self, context: Context, state: SourceState, prepared: PyTree, step: Array, policy: Policy
    ) -> tuple[SourceState, Episodes | None]:
        return state, None

    def lessons(self, state: SourceState, roots: Pairs, steps: Array) -> tuple[Pairs, Pool]:
        """For a model: the real steps that are new in a block, and those to train on."""
        fresh = merge_axes(roots, 2)
        return fresh, among(fresh)


class Fixed(Source):
    """A source whose pairs do not depend on the learner."""

    @abc.abstractmethod
    def sample(self, bits: Bits) -> Pairs:
        """One pair for each word."""

    def pairs(self, state: None, bits: Bits, step: Int[Array, ""]) -> Pairs:
        return self.sample(bits)


def among(pairs: Pairs) -> Pool:
    count, lanes = pairs[1].shape
    return lambda bits: jax.tree.map(lambda x: x[below(bits, count), jnp.arange(lanes)], pairs)
