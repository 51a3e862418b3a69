"""The Fourier basis (Konidaris, Osentoski and Thomas, 2011)."""

from functools import reduce
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from mqjax import checks
from mqjax.arrays import merge_axes
from mqjax.backend import separately
from mqjax.envs.base import Observation
from mqjax.envs.trigonometry import sincos
from mqjax.features.box import Coordinates, OverBox, checked_box
from mqjax.features.dense import Dense

Waves = tuple[Float[Array, "waves *batch"], Float[Array, "waves *batch"]]  # sines and cosines


class Fourier(OverBox, Dense):
    """cos(π c · x) for every c in {0 … order}^D, in row-major order.

    x is mapped to [0, 1] and held there, and φ is divided by √K, so that |φ| ≤ 1.
    """

    order: int = eqx.field(static=True)

    def __init__(self, low: Any, high: Any, order: int = 3) -> None:
        self.low, self.high = checked_box(low, high)
        self.order = checks.count("order", order, "Use 3, say.")
        self._check_size("order", order)

    @property
    def size(self) -> int:
        return (self.order + 1) ** len(self.low)

    def __call__(self, observation: Observation) -> Float[Array, " K"]:
        return self.encode(self._coordinates(observation))[0]

    def encode(self, unpacked: Coordinates) -> Array:
        """By the sum of angles, which needs D (order + 1) cosines and not K of them."""
        *rest, last = separately(lambda: list(map(self._waves, self._fractions(unpacked))))
        cosines = reduce(lambda right, left: _sums(left, right), rest[::-1], last)[1]
        return separately(jnp.moveaxis, self.size**-0.5 * cosines[None], 1, self._axis)

    def _waves(self, x: Float[Array, "*batch"]) -> Waves:
        return sincos(np.pi * x * lax.broadcasted_iota(x.dtype, (self.order + 1, *x.shape), 0))


def _sums(left: Waves, right: Waves) -> Waves:
    (sin1, cos1), (sin2, cos2) = (x[:, None] for x in left), right
    return merge_axes(separately(lambda: (sin1 * cos2 + cos1 * sin2, cos1 * cos2 - sin1 * sin2)), 2)
