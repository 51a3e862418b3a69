"""Small matrix products as plain arithmetic, for CPUs.

XLA's own go through its runtime, which costs a training step its single kernel and packs both
operands each time. Written out, a few rows at a pass, they run near the peak of a core.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jaxtyping import Array, Float

from mqjax._xla import jaxprs
from mqjax._xla.arrays import total
from mqjax._xla.backend import is_tuned_for_cpu
from mqjax._xla.hints import separately

_VECTOR = 16
_ROWS_PER_PASS = 16  # longer chains of multiplications run at half the speed
_MOST_TERMS = 128  # beyond which compiling takes longer than the runtime's product loses


def written_out(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`, with its small matrix products written out. Differentiate inside."""
    if not is_tuned_for_cpu():
        return function(*arguments)
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    results = jaxprs.interpret(closed, jax.tree.leaves(arguments), _apply)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _apply(equation: core.JaxprEqn, operands: list[Any]) -> Sequence[Any]:
    if equation.primitive.name == "dot_general":
        (inner, (batch, _)), (left, right) = equation.params["dimension_numbers"], operands
        result: Any = equation.outvars[0].aval
        are_matrices = not batch and len(inner[0]) == 1 and left.ndim == right.ndim == 2
        if are_matrices and left.shape[inner[0][0]] <= _MOST_TERMS:
            left, right = (x.astype(result.dtype) for x in operands)
            return [_product(left, right, inner[0][0], inner[1][0])]
    return jaxprs.unchanged(equation, operands)


def _product(left: Array, right: Array, left_axis: int, right_axis: int) -> Float[Array, "M N"]:
    """Summed over those axes. The vectors run along N if it is long enough, else along the sum."""
    if right.shape[1 - right_axis] < _VECTOR:
        rows, columns = _with_last(left, left_axis), _with_last(right, right_axis)
        return separately(lambda: (rows[:, None] * columns).sum(-1))
    right = _with_last(right, 1 - right_axis)
    sums: list[Array] = []
    for start in range(0, len(right), _ROWS_PER_PASS):
        sums = [separately(_add_rows, sums, left, left_axis, right, start)]
    return sums[0]


def _add_rows(sums: list[Array], left: Array, axis: int, right: Array, start: int) -> Array:
    rows = range(start, min(start + _ROWS_PER_PASS, len(right)))
    column = (lambda i: left[:, i, None]) if axis else (lambda i: left[i, :, None])
    return total([*sums, *(column(i) * right[i] for i in rows)])


def _with_last(matrix: Array, axis: int) -> Array:
    return matrix if axis == 1 else separately(jnp.transpose, matrix)
