"""The interface between the training loop and a source of pairs."""

import abc
from typing import Any

import equinox as eqx
from jaxtyping import Array, Int, UInt32

from mqjax.envs.base import Environment, State

Bits = UInt32[Array, "steps batch lanes"]
Pairs = tuple[State, Int[Array, "*batch"]]


class Source(eqx.Module):
    def check_fits(self, env: Environment) -> None:
        """Refuse an environment whose pairs these cannot be."""

    @abc.abstractmethod
    def sample(self, player: Any, bits: Bits, step: Int[Array, ""]) -> Pairs:
        """The pairs of the block that begins at `step`, one for each word of `bits`."""
