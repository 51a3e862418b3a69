"""Small array tools, each in the form that XLA vectorises."""

import math
from collections.abc import Callable, Iterable
from functools import partial, reduce
from operator import add
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Int, PyTree

from mqjax.backend import separately

# Up to here, one select per row beats a gather, which CPUs do an element at a time.
FEW_ROWS = 16


def total(terms: Iterable[Array]) -> Array:
    """Sum separate arrays, which fuses into one loop where `jnp.sum` would not."""
    return reduce(add, terms)


def largest(rows: Iterable[Array]) -> Array:
    """The elementwise maximum. Unlike a reduction on CPU, it never drops a NaN."""
    return reduce(jnp.maximum, rows)


def max_over_rows(array: Array) -> Array:
    """`array.max(0)`, as a window, which XLA vectorises."""
    return _over_rows(array, -jnp.inf, lax.max)


def sum_over_rows(array: Array) -> Array:
    """`array.sum(0)`, as a window."""
    return _over_rows(array, 0.0, lax.add)


def _over_rows(array: Array, initial: float, operation: Callable[..., Array]) -> Array:
    if len(array) == 1:
        return array[0]
    window = (len(array),) + (1,) * (array.ndim - 1)
    return lax.reduce_window(array, initial, operation, window, window, "VALID")[0]


def lookup(table: ArrayLike, index: Int[Array, "*batch"]) -> Array:
    """`table[index]`, for a one-dimensional table and indices known to be in range."""
    table = jnp.asarray(table)
    if len(table) > FEW_ROWS:
        return table.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)
    return pick(table, index)


def pick(rows: Array, index: Int[Array, "*batch"]) -> Array:
    """For each element, the row that `index` names; the rows broadcast against it."""
    chosen = jnp.broadcast_to(rows[0], jnp.broadcast_shapes(rows.shape[1:], jnp.shape(index)))
    for row in range(1, len(rows)):
        chosen = jnp.where(index == row, rows[row], chosen)
    return chosen


def merge_axes(tree: PyTree, count: int) -> PyTree:
    """Make the first `count` axes of every leaf one."""
    return jax.tree.map(lambda x: x.reshape(math.prod(x.shape[:count]), *x.shape[count:]), tree)


def over(batch: tuple[int, ...], function: Callable[..., Any], *arguments: PyTree) -> Any:
    """Map `function` over the leading axes `batch` of every argument."""
    flat = merge_axes(arguments, len(batch))
    return jax.tree.map(
        lambda x: x.reshape(*batch, *x.shape[1:]), separately(jax.vmap(function), *flat)
    )


def take(tree: PyTree, index: Int[Array, ""], axis: int = 0) -> PyTree:
    """One slice of every leaf, copied out: code that slices as it goes does not vectorise."""
    one = partial(lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)
    return separately(jax.tree.map, lambda x: one(x, index, axis), tree)


def where(condition: Array, if_true: PyTree, if_false: PyTree) -> PyTree:
    """Choose between two pytrees whose leaves lead with the axes of `condition`."""

    def choose(x: Array, y: Array) -> Array:
        return jnp.where(jnp.expand_dims(condition, range(condition.ndim, x.ndim)), x, y)

    return jax.tree.map(choose, if_true, if_false)


def as_jax(tree: PyTree) -> PyTree:
    """Turn NumPy's arrays, which a tracer cannot index, into JAX's."""
    return jax.tree.map(lambda x: jnp.asarray(x) if eqx.is_array(x) else x, tree)


def cast(tree: PyTree, dtype: DTypeLike) -> PyTree:
    """Give every floating-point array in `tree` one dtype."""
    return jax.tree.map(lambda x: x.astype(dtype) if eqx.is_inexact_array(x) else x, tree)
