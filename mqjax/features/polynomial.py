"""The polynomial basis (Sutton and Barto, 2018, section 9.5.1)."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax import lax

from mqjax._util import checks
from mqjax.features.batched.factored import Coordinates, Factor
from mqjax.features.box import checked_box
from mqjax.features.factored import Factored


class Polynomial(Factored):
    """Every product of powers 0 … `order` of the coordinates, in row-major order.

    Coordinates are mapped to [-1, 1] and held there, and φ is divided by √K, so that |φ| ≤ 1.
    """

    order: int = eqx.field(static=True)

    def __init__(self, low: Any, high: Any, order: int = 3) -> None:
        self.low, self.high = checked_box(low, high)
        self.order = checks.count("order", order, "Use 3, say.", most=32)
        self._check_size("order", order)

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.order + 1,) * len(self.low)

    def factors(self, coordinates: Coordinates) -> list[Factor]:
        return [self._powers(2 * fraction - 1) for fraction in self._fractions(coordinates)]

    def _powers(self, x: Factor) -> Factor:
        exponent = lax.broadcasted_iota(jnp.int32, (self.order + 1, *x.shape), 0)
        power = jnp.full(exponent.shape, (self.order + 1) ** -0.5, x.dtype)
        for bit in range(self.order.bit_length()):  # by squaring, since `pow` is a scalar call
            power, x = jnp.where(exponent >> bit & 1, power * x, power), x * x
        return power
