"""Tile coding (Sutton and Barto, 2018, section 9.5.4)."""

import math
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax import lax

from mqjax import checks
from mqjax.backend import separately
from mqjax.envs.base import Observation
from mqjax.features.box import Coordinates, OverBox, checked_bins, checked_box
from mqjax.features.sparse import Active, Sparse


class Tile(OverBox, Sparse):
    """One active tile in each of several grids, scaled so that |φ| = 1. Nothing is hashed.

    Grid t is shifted by (2d + 1) t / tilings of a tile along dimension d, modulo one tile, so it
    has bins + 1 tiles that way. φ lists grid after grid, each in row-major order.
    """

    bins: tuple[int, ...] = eqx.field(static=True)
    tilings: int = eqx.field(static=True)

    def __init__(
        self, low: Any, high: Any, bins: int | Sequence[int] = 8, tilings: int = 8
    ) -> None:
        self.low, self.high = checked_box(low, high)
        self.bins = checked_bins(bins, len(self.low))
        self.tilings = checks.count("tilings", tilings, "Use 8, say.", most=1024)
        self._check_size("bins", bins)

    @property
    def size(self) -> int:
        return self.tilings * math.prod(count + 1 for count in self.bins)

    def active(self, observation: Observation) -> Active:
        return self.encode(self._coordinates(observation))

    def encode(self, unpacked: Coordinates) -> Active:
        return separately(self._tiles, self._fractions(unpacked))

    def _tiles(self, fractions: Coordinates) -> Active:
        index = tiling = lax.broadcasted_iota(jnp.int32, (self.tilings, *fractions[0].shape), 0)
        for dimension, (x, bins) in enumerate(zip(fractions, self.bins, strict=True)):
            shift = lax.rem((2 * dimension + 1) * tiling, jnp.int32(self.tilings))
            position = x * bins + shift.astype(x.dtype) * (1 / self.tilings)
            index = index * (bins + 1) + position.astype(jnp.int32)
        return index, jnp.full(index.shape, self.tilings**-0.5, fractions[0].dtype)
