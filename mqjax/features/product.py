"""Features that are an outer product of one short vector per dimension.

q contracts the weights with one factor at a time, so a leaf of the tree never forms φ. Narrow
maps vectorise over the batch and wide ones over the weights. Both use plain multiplications,
which fuse with their neighbours and which no GPU rounds to TF32.
"""

import abc
import math
from functools import reduce

import jax.numpy as jnp
from jaxtyping import Array, Float

from mqjax.arrays import total
from mqjax.backend import separately
from mqjax.envs.base import Observation
from mqjax.features.base import Amounts, Code, Weights, spread
from mqjax.features.box import Coordinates, OverBox

Factor = Float[Array, "entries *batch"]

_NARROW = 256  # features up to which many lanes of weights fit a core's cache
_UNROLLED = 16  # terms that one loop can sum from registers
_VECTOR = 32  # a wide map's last factor is at least this long, to fill the vector unit


class ProductFeatures(OverBox):
    """φ[i, j, …] = factors[0][i] · factors[1][j] · …, flattened in row-major order."""

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, ...]:
        """The length of each factor."""

    @abc.abstractmethod
    def factors(self, coordinates: Coordinates) -> list[Factor]: ...

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_wide(self) -> bool:
        return self.size > _NARROW

    @property
    def batch_axis(self) -> int:
        return 0 if self.is_wide else 1

    @property
    def working_shape(self) -> tuple[int, ...]:
        if not self.is_wide:
            return self.shape
        return tuple(math.prod(self.shape[group]) for group in _groups(self.shape))

    def __call__(self, observation: Observation) -> Float[Array, " K"]:
        return _outer(self.factors(self._coordinates(observation))).ravel()

    def encode(self, unpacked: Coordinates) -> Code:
        factors = separately(self.factors, unpacked)
        if not self.is_wide:
            return factors
        merged = separately(lambda: [_outer(factors[group]) for group in _groups(self.shape)])
        batch = factors[0].shape[1:]
        return [separately(jnp.moveaxis, factor.reshape(-1, *batch), 0, -1) for factor in merged]

    def values(self, weights: Weights, code: Code) -> Float[Array, "A *batch"]:
        shaped = weights.reshape(len(weights), *self.working_shape, -1)
        if not self.is_wide:
            terms = spread(shaped, code[0].ndim - 1)
            for factor in code:
                terms = total(terms[:, i] * entry for i, entry in enumerate(factor))
            return terms
        *leading, last = code
        terms = jnp.moveaxis(
            spread(weights.reshape(len(weights), self.size, -1), last.ndim - 1), 1, -1
        )
        for vector in leading:
            rows = terms.reshape(*terms.shape[:-1], vector.shape[-1], -1)
            terms = total(rows[..., i, :] * vector[..., i, None] for i in range(vector.shape[-1]))
        return (terms * last).sum(-1)

    def add(self, weights: Weights, code: Code, amounts: Amounts) -> Weights:
        factors = [jnp.moveaxis(vector, -1, 0) for vector in code] if self.is_wide else code
        return weights + _outer([amounts, *factors]).sum(-2).reshape(weights.shape)


def _outer(factors: list[Factor]) -> Float[Array, "..."]:
    batch_axes = factors[0].ndim - 1
    return reduce(lambda left, right: jnp.expand_dims(left, -1 - batch_axes) * right, factors)


def _groups(shape: tuple[int, ...]) -> list[slice]:
    """Runs of neighbouring factors that a wide map multiplies out in advance."""
    split = max(axis for axis in range(len(shape)) if math.prod(shape[axis:]) >= _VECTOR)
    starts = [0]
    for axis in range(1, split + 1):
        if axis == split or math.prod(shape[starts[-1] : axis + 1]) > _UNROLLED:
            starts.append(axis)
    return [slice(*ends) for ends in zip(starts, [*starts[1:], len(shape)], strict=True)]
