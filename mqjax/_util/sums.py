"""Sums that keep what rounding drops (Kahan, 1965).

In float32, a term below 2⁻²⁴ of the total is lost whole, and one near that is bent the same way
each time. Carrying the lost part into the next term makes the error independent of their number.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float


class Sum(NamedTuple):
    total: Float[Array, "..."]
    lost: Float[Array, "..."]

    @classmethod
    def starting_at(cls, total: Float[Array, "..."]) -> "Sum":
        return cls(total, jnp.zeros_like(total))

    def plus(self, term: Float[Array, "..."]) -> "Sum":
        term = term + self.lost
        total = self.total + term
        return Sum(total, jnp.where(jnp.isfinite(total), term - (total - self.total), 0))
