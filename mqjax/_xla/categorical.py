"""Draws from tables of probabilities, in time logarithmic in a row's support."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, UInt32

from mqjax._util import checks
from mqjax._xla.arrays import lookup
from mqjax._xla.hints import separately


class Categorical(eqx.Module):
    """One distribution per row, each kept as the cumulative weights of its support."""

    thresholds: UInt32[Array, "rows width"]
    outcomes: Int[Array, "rows width"]

    def __init__(self, probabilities: Float[Array, "rows outcomes"]) -> None:
        traced = checks.is_traced(probabilities)
        xp: Any = jnp if traced else np
        width = probabilities.shape[1] if traced else (probabilities > 0).sum(1).max()
        outcomes = xp.argsort(probabilities == 0, axis=1, stable=True)[:, :width]
        cumulative = xp.take_along_axis(probabilities, outcomes, 1).cumsum(1)
        # Integers make the draws the same in float32 and float64, and resolve 1 in 2³¹.
        self.thresholds = xp.round(cumulative / cumulative[:, -1:] * 2.0**31).astype(np.uint32)
        self.outcomes = outcomes.astype(np.int32)

    @property
    def is_certain(self) -> bool:
        return self.outcomes.shape[1] == 1

    def draw(self, bits: UInt32[Array, "*batch"], row: ArrayLike = 0) -> Int[Array, "*batch"]:
        return separately(self._search, bits, row)

    def _search(self, bits: UInt32[Array, "*batch"], row: ArrayLike) -> Int[Array, "*batch"]:
        remaining = self.outcomes.shape[1]
        slot = jnp.broadcast_to(row * remaining, bits.shape).astype(jnp.int32)
        while remaining > 1:  # a binary search without branches
            half = remaining // 2
            beyond = bits >> 1 >= lookup(self.thresholds.ravel(), slot + (half - 1))
            slot = jnp.where(beyond, slot + half, slot)
            remaining -= half
        return lookup(self.outcomes.ravel(), slot)
