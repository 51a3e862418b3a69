"""Gaussian bumps on a regular grid."""

import math
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mqjax import checks
from mqjax.arrays import total
from mqjax.backend import separately
from mqjax.features.product import Factor, ProductFeatures

MAX_FEATURES = 2**24


class Gaussian(ProductFeatures):
    """One bump at the middle of each cell, in row-major order, scaled so that |φ| = 1.

    Args:
        low, high: [D], the range that the grid covers. Observations may leave it.
        bins: cells per dimension, one number or one for each.
        width: a bump's standard deviation, in cells; min(1, bins / 4) by default.
    """

    low: tuple[float, ...] = eqx.field(static=True)
    high: tuple[float, ...] = eqx.field(static=True)
    bins: tuple[int, ...] = eqx.field(static=True)
    width: Float[Array, ""]

    def __init__(
        self, low: Any, high: Any, bins: int | Sequence[int] = 4, width: Any = None
    ) -> None:
        low = np.atleast_1d(checks.finite_array("low", low))
        high = np.atleast_1d(checks.finite_array("high", high))
        checks.shape("low", low, D=(low.size,))
        checks.shape("high", high, D=low.shape)
        if not ((low < high) & (high - low < 1e30)).all():
            raise ValueError(
                f"low={low.tolist()} and high={high.tolist()} are not ranges that a grid can "
                "cover. Give each dimension a low below its high, near the values that occur."
            )
        self.low, self.high = tuple(low.tolist()), tuple(high.tolist())

        counts: Any = bins if np.ndim(bins) else [bins] * low.size
        checks.shape("bins", counts, D=low.shape)
        self.bins = tuple(checks.count("bins", n, "Use 2 to 6 cells or so.") for n in counts)
        if self.size > MAX_FEATURES:
            raise ValueError(
                f"bins={bins} makes {self.size:,} features in {low.size} dimensions, past the "
                f"limit of {MAX_FEATURES:,}. Use fewer bins."
            )
        width = default_width(min(self.bins)) if width is None else width
        self.width = checks.scalar("width", width, "(0, inf)", "Use a width in cells, such as 1.")

    @property
    def shape(self) -> tuple[int, ...]:
        return self.bins

    def check_fits(self, observation: Any, num_states: int | None) -> None:
        given = jnp.shape(observation)
        if given != (len(self.bins),):
            raise ValueError(
                f"the observation has shape {list(given)}, but the grid has {len(self.bins)} "
                "dimensions. Observe a vector, and give low and high one entry per element."
            )

    def factors(self, coordinates: tuple[Float[Array, "*batch"], ...]) -> list[Factor]:
        ranges = zip(coordinates, self.low, self.high, self.bins, strict=True)
        first, *rest = separately(lambda: [self._bumps(*dimension) for dimension in ranges])
        squares = (total(bump**2 for bump in factor) for factor in (first, *rest))
        return [first * separately(lambda: jax.lax.rsqrt(math.prod(squares))), *rest]

    def _bumps(self, x: Float[Array, "*batch"], low: float, high: float, bins: int) -> Factor:
        """Each is relative to the nearest one, so that far from the grid φ is not 0/0."""
        position = (x - low) * (bins / (high - low)) - 0.5
        nearest = jnp.clip(jnp.round(position), 0, bins - 1)
        cell = jax.lax.broadcasted_iota(position.dtype, (bins, *x.shape), 0)
        if bins == 2:  # the nearest bump is 1, so one exponential will do
            other = jnp.exp(abs(2 * position - 1) * (-0.5 / self.width**2))
            return jnp.where(cell == nearest, 1, other)
        return jnp.exp((cell - nearest) * (2 * position - nearest - cell) * (0.5 / self.width**2))


def default_width(bins: int) -> float:
    return min(1.0, bins / 4)
