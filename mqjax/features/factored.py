"""Features that are an outer product of one short vector per dimension.

q contracts the weights with one factor at a time, so a leaf of the tree never forms φ. Narrow
maps vectorise over the batch, and wide ones over the weights.
"""

import abc
import math
from collections.abc import Callable
from functools import reduce
from operator import mul
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from mqjax._xla.arrays import pick, take, total
from mqjax._xla.backend import on_cpu, separately, with_last_axis_outermost
from mqjax.envs.base import Observation
from mqjax.features.base import Actions, Adder, Amounts, Code, PerPair, Weights, spread
from mqjax.features.box import Coordinates, OverBox

Factor = Float[Array, "entries *batch"]

_NARROW = 256  # features up to which many lanes of weights fit a core's cache
_ONE_THREAD = 64  # shared features up to which one of an accelerator's threads sums them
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
        return outer(self.factors(self._coordinates(observation))).ravel()

    def encode(self, unpacked: Coordinates) -> Code:
        return self._coded(self.factors, unpacked)

    def _coded(self, factors_of: Callable[..., list[Factor]], unpacked: Coordinates) -> Code:
        if not self.is_wide:
            return separately(factors_of, unpacked)
        # On one flat batch, since no axis of a single run's batch need fill whole vectors.
        factors = separately(factors_of, tuple(x.ravel() for x in unpacked))
        merged = (separately(_merged, factors[group]) for group in _groups(self.shape))
        return [vector.reshape(*unpacked[0].shape, -1) for vector in merged]

    def values(self, weights: Weights, code: Code) -> Float[Array, "A *batch"]:
        shaped = weights.reshape(len(weights), *self.working_shape, -1)
        is_shared = shaped.shape[-1] == 1
        if not on_cpu() and (self.is_wide or (is_shared and self.size > _ONE_THREAD)):
            return _by_matrix_product(shaped, code if self.is_wide else _halves(code))
        if not self.is_wide:
            terms = spread(shaped, code[0].ndim - 1)
            for factor in code:
                terms = total(terms[:, i] * entry for i, entry in enumerate(factor))
            return terms
        *leading, last = code
        axes = range(1, len(code) + 1)
        terms = jnp.moveaxis(spread(shaped, last.ndim - 1), axes, range(-len(code), 0))
        for left, vector in zip(range(len(leading), 0, -1), leading, strict=True):
            entries = jnp.expand_dims(vector, range(-left, 0))
            pairs = zip(*(jnp.unstack(x, axis=-1 - left) for x in (terms, entries)), strict=True)
            terms = total(row * entry for row, entry in pairs)
        return (terms * last).sum(-1)

    def add(self, weights: Weights, code: Code, amounts: Amounts) -> Weights:
        factors = [jnp.moveaxis(vector, -1, 0) for vector in code] if self.is_wide else code
        return weights + outer([amounts, *factors]).sum(-2).reshape(weights.shape)

    def taken(self, weights: Weights, code: Code, action: Actions) -> tuple[PerPair, Adder]:
        if not self.is_wide or len(action) > 1:
            return super().taken(weights, code, action)
        if action.size > 1:
            return _taken_in_lanes(weights, code, action)
        # One pair needs only its own action's weights.
        place: Any = {"start_index": action[0, 0], "axis": 0, "allow_negative_indices": False}

        def add(base: Weights, amounts: PerPair) -> Weights:
            changed = self.add(
                lax.dynamic_slice_in_dim(base, slice_size=1, **place), code, amounts[None]
            )
            return lax.dynamic_update_slice_in_dim(base, changed, **place)

        row = take(weights.reshape(len(weights), -1), action[0, 0])
        return separately(lambda: self.values(row[None], code))[0], add


def _by_matrix_product(weights: Weights, vectors: list[Array]) -> Float[Array, "A *batch"]:
    """For accelerators. The precision is spelled out, since a GPU would round to 10 bits."""
    *leading, last = (x.reshape(-1, weights.shape[-1], x.shape[-1]) for x in vectors)
    weights = weights.reshape(len(weights), -1, last.shape[-1], weights.shape[-1])
    if weights.shape[-1] == 1:
        terms = jnp.einsum("ajkl,nlk->ajnl", weights, last, precision="highest")
    else:  # the same, with the operands in the order that was faster for many lanes
        terms = lax.dot_general(weights, last, (([2], [2]), ([3], [1])), precision="highest")
        terms = jnp.moveaxis(terms, 0, -1)
    if leading:
        terms *= _outer_of_last(leading).reshape(-1, *last.shape[:2])
    return terms.sum(1).reshape(-1, *vectors[0].shape[:-1])


def _halves(factors: list[Factor]) -> list[Array]:
    """Two vectors, with the batch first, that have the same outer product."""
    halves = filter(None, (factors[: len(factors) // 2], factors[len(factors) // 2 :]))
    return [jnp.moveaxis(outer(half).reshape(-1, *half[0].shape[1:]), 0, -1) for half in halves]


def _taken_in_lanes(weights: Weights, code: Code, action: Actions) -> tuple[PerPair, Adder]:
    """One pair in each of many lanes of wide weights, as only accelerators have them."""
    rows, lanes = (action[0], ..., jnp.arange(action.size)), action.size
    phi = jnp.moveaxis(_outer_of_last([x[0] for x in code]), -1, 0)
    hints: Any = {"mode": "promise_in_bounds", "wrap_negative_indices": False}

    def add(base: Weights, amounts: PerPair) -> Weights:
        changes = amounts.reshape(lanes, *[1] * len(code)) * phi
        return base.at[rows].add(changes, unique_indices=True, **hints)

    products = with_last_axis_outermost(weights).at[rows].get(**hints) * phi
    return products.reshape(1, lanes, -1).sum(-1), add


def _outer_of_last(vectors: list[Array]) -> Array:
    return outer([jnp.moveaxis(vector, -1, 0) for vector in vectors])


def _merged(factors: list[Factor]) -> Float[Array, "*batch entries"]:
    """The outer product with the batch first. Selects vectorise that way, and a transpose won't."""
    if len(factors) == 1:
        return jnp.moveaxis(factors[0], 0, -1)
    digits = np.indices([len(factor) for factor in factors]).reshape(len(factors), -1)
    return reduce(mul, map(pick, (factor[..., None] for factor in factors), digits))


def outer(factors: list[Factor]) -> Float[Array, "..."]:
    batch_axes = factors[0].ndim - 1
    return reduce(lambda left, right: jnp.expand_dims(left, -1 - batch_axes) * right, factors)


def _groups(shape: tuple[int, ...]) -> list[slice]:
    """Runs of neighbouring factors that a wide map multiplies out in advance."""
    split = max(axis for axis in range(len(shape)) if math.prod(shape[axis:]) >= _VECTOR)
    if shape[-1] >= _UNROLLED:  # long enough alone, and too long to merge by selects
        split = len(shape) - 1
    starts = [0]
    for axis in range(1, split + 1):
        if axis == split or math.prod(shape[starts[-1] : axis + 1]) > _UNROLLED:
            starts.append(axis)
    return [slice(*ends) for ends in zip(starts, [*starts[1:], len(shape)], strict=True)]
