"""Outer products on an accelerator, where a matrix product beats sums that are written out."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from mqjax._xla.hints import with_last_axis_outermost
from mqjax.features.batched.base import Actions, Code, PerPair, Weights
from mqjax.features.batched.factored import Factor, Narrow, Wide, outer

_ONE_THREAD = 64  # shared features up to which one of an accelerator's threads sums them
_IN_BOUNDS: Any = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


class NarrowOnGpu(Narrow):
    def values(self, weights: Weights, code: Code) -> Float[Array, "A *batch"]:
        is_shared = weights.shape[-1] == 1
        if is_shared and self.features.size > _ONE_THREAD:
            return _by_matrix_product(self._shaped(weights), _halves(code))
        return super().values(weights, code)


class WideOnGpu(Wide):
    """Unlike a CPU, it has many lanes of wide weights. One pair in each touches only one row."""

    def values(self, weights: Weights, code: Code) -> Float[Array, "A *batch"]:
        return _by_matrix_product(self._shaped(weights), code)

    def value_taken(self, weights: Weights, code: Code, action: Actions) -> PerPair:
        if len(action) > 1 or action.size == 1:
            return super().value_taken(weights, code, action)
        rows = with_last_axis_outermost(weights).at[_rows(action)].get(**_IN_BOUNDS)
        return (rows * _phi(code)).reshape(1, action.size, -1).sum(-1)

    def add_taken(self, weights: Weights, code: Code, action: Actions, amounts: PerPair) -> Weights:
        if len(action) > 1 or action.size == 1:
            return super().add_taken(weights, code, action, amounts)
        changes = amounts.reshape(action.size, *[1] * len(code)) * _phi(code)
        return weights.at[_rows(action)].add(changes, unique_indices=True, **_IN_BOUNDS)


def _rows(action: Actions) -> tuple[Any, ...]:
    return action[0], ..., jnp.arange(action.size)


def _phi(code: Code) -> Float[Array, "lanes *weights"]:
    return jnp.moveaxis(_outer_of_last([x[0] for x in code]), -1, 0)


def _by_matrix_product(weights: Weights, vectors: list[Array]) -> Float[Array, "A *batch"]:
    """The precision is spelled out, since a GPU would round the operands to 10 bits."""
    *leading, last = (x.reshape(-1, weights.shape[-1], x.shape[-1]) for x in vectors)
    weights = weights.reshape(len(weights), -1, last.shape[-1], weights.shape[-1])
    if weights.shape[-1] == 1:
        terms = jnp.einsum("ajkl,nlk->ajnl", weights, last, precision="highest")
    else:  # the same, with the operands in the order that is faster for many lanes
        terms = lax.dot_general(weights, last, (([2], [2]), ([3], [1])), precision="highest")
        terms = jnp.moveaxis(terms, 0, -1)
    if leading:
        terms *= _outer_of_last(leading).reshape(-1, *last.shape[:2])
    return terms.sum(1).reshape(-1, *vectors[0].shape[:-1])


def _halves(factors: list[Factor]) -> list[Array]:
    """Two vectors, with the batch first, that have the same outer product."""
    halves = filter(None, (factors[: len(factors) // 2], factors[len(factors) // 2 :]))
    return [jnp.moveaxis(outer(half).reshape(-1, *half[0].shape[1:]), 0, -1) for half in halves]


def _outer_of_last(vectors: list[Array]) -> Array:
    return outer([jnp.moveaxis(vector, -1, 0) for vector in vectors])
