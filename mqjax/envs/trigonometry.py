"""Sine and cosine as polynomials. XLA's own are scalar library calls on CPU, ten times slower."""

import math
from functools import cache, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

# π in three parts, the first two short enough that multiples of them are exact in float32.
_PI_PARTS = (3.140625, 9.67502593994140625e-4, 1.509957990978376e-7)


@cache
def _coefficients() -> tuple[list[float], ...]:
    """Near-best fits to sin(r)/r and cos(r) in powers of r², for |r| ≤ π/2; highest first."""
    domain = [0, (math.pi / 2) ** 2]
    fits = (
        np.polynomial.Chebyshev.interpolate(lambda s: np.sinc(np.sqrt(s) / np.pi), 4, domain),
        np.polynomial.Chebyshev.interpolate(lambda s: np.cos(np.sqrt(s)), 5, domain),
    )
    return tuple(fit.convert(kind=np.polynomial.Polynomial).coef[::-1].tolist() for fit in fits)


def _horner(coefficients: list[Any], x: Array) -> Array:
    return reduce(lambda value, coefficient: value * x + coefficient, coefficients)


@jax.jit
def sincos(angle: Float[Array, ""]) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """Within 3e-7 of the true values for |angle| < 10⁴; in float64, XLA's own."""
    if angle.dtype != jnp.float32:
        return jnp.sin(angle), jnp.cos(angle)
    turns = jnp.round(angle * (1 / math.pi))
    rest = reduce(lambda x, part: x - turns * part, _PI_PARTS, angle)
    sign = 1 - 2 * (turns - 2 * jnp.floor(0.5 * turns))
    sine, cosine = (_horner(fit, rest * rest) for fit in _coefficients())
    # XLA copies cheap expressions into everything that uses them, but computes a quotient once.
    return rest * sine / sign, cosine / sign
