"""Tile coding (Sutton and Barto, 2018, section 9.5.4)."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax import lax

from mqjax._util import checks
from mqjax._util.overrides import outranks
from mqjax.envs.base import Observation
from mqjax.features.batched.base import Batched
from mqjax.features.batched.factored import Coordinates
from mqjax.features.batched.sparse import Active, Tiles
from mqjax.features.box import OverBox, checked_bins, checked_box
from mqjax.features.sparse import Sparse


class Tile(OverBox, Sparse):
    """One active tile in each of several grids, scaled so that |φ| = 1. Nothing is hashed.

    Grid t is shifted by displacement[d] · t / tilings of a tile along dimension d, modulo one
    tile, so it has bins + 1 tiles that way. φ lists grid after grid, each in row-major order.

    By default, `displacement` is the first odd numbers that are coprime with `tilings`. One that
    shares a factor with it makes grids coincide along its dimension, which is then coarser.
    """

    bins: tuple[int, ...] = eqx.field(static=True)
    tilings: int = eqx.field(static=True)
    displacement: tuple[int, ...] = eqx.field(static=True)

    def __init__(
        self,
        low: Any,
        high: Any,
        bins: int | Sequence[int] = 8,
        tilings: int = 8,
        displacement: Sequence[int] | None = None,
    ) -> None:
        self.low, self.high = checked_box(low, high)
        self.bins = checked_bins(bins, len(self.low))
        self.tilings = checks.count("tilings", tilings, "Use 8, say.", most=1024)
        self._check_size("bins", bins)
        if displacement is None:
            displacement = coprime_displacement(len(self.low), self.tilings)
        checks.shape("displacement", displacement, D=(len(self.low),))
        fix = "Use numbers that are coprime with tilings, or leave it out."
        self.displacement = tuple(checks.count("displacement", step, fix) for step in displacement)

    @property
    def size(self) -> int:
        return self.tilings * math.prod(count + 1 for count in self.bins)

    def active(self, observation: Observation) -> Active:
        return self.tiles(self._coordinates(observation))

    def batched(self) -> Batched:
        return super().batched() if outranks(self, "active", "tiles") else Tiles(self)

    def tiles(self, coordinates: Coordinates) -> Active:
        """Elementwise in the coordinates, which may be numbers or arrays of one shape."""
        fractions = self._fractions(coordinates)
        index = tiling = lax.broadcasted_iota(jnp.int32, (self.tilings, *fractions[0].shape), 0)
        for x, bins, step in zip(fractions, self.bins, self.displacement, strict=True):
            shift = lax.rem(step % self.tilings * tiling, jnp.int32(self.tilings))
            position = x * bins + shift.astype(x.dtype) * (1 / self.tilings)
            index = index * (bins + 1) + position.astype(jnp.int32)
        return index, jnp.full(index.shape, self.tilings**-0.5, fractions[0].dtype)


def coprime_displacement(dimensions: int, tilings: int) -> tuple[int, ...]:
    coprime = (odd for odd in itertools.count(1, 2) if math.gcd(odd, tilings) == 1)
    return tuple(itertools.islice(coprime, dimensions))


def odd_displacement(dimensions: int) -> tuple[int, ...]:
    """1, 3, 5, …: that of every tile coding in a file of format 1."""
    return tuple(range(1, 2 * dimensions, 2))
