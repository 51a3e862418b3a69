"""Other people's JAX code, read as a jaxpr: to speed it up, and to prove things about it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jaxtyping import Array, PyTree

from mqjax._xla import backend, threefry, traces
from mqjax._xla.jaxprs import equations, interpret, unchanged
from mqjax._xla.trigonometry import sincos, within_a_turn

# Up to here, selecting over a whole array beats a scatter, which also splits the kernel.
_FEW_ELEMENTS = 1024
# But XLA repeats the selects of a long chain in each one's consumers. With its 52 scatters as
# selects, a step of Asterix takes 50 times as long.
_FEW_SCATTERS = 32
# And a long chain on a large array is quicker in place, unless it holds flags.
_FEW_SELECTED = 4096
_NARROW = jnp.bool_, jnp.int8, jnp.uint8
_REARRANGING = "reshape", "transpose", "squeeze", "slice", "stop_gradient"


class Program:
    """`function`, traced once. It computes in the dtypes of that trace, in either JAX mode."""

    def __init__(self, function: Callable[..., Any], *examples: PyTree) -> None:
        self._jaxpr, self.shapes = jax.make_jaxpr(function, return_shape=True)(*examples)
        self._examples = examples
        self.run = jax.jit(self._run)

    def _run(self, *arguments: PyTree) -> PyTree:
        inputs = jax.tree.map(_converted, arguments, self._examples)
        scatters = sum(x.primitive.name == "scatter" for x in equations(self._jaxpr.jaxpr))
        compute = partial(_compute, scatters=scatters)
        results = interpret(self._jaxpr, jax.tree.leaves(inputs), compute)
        return jax.tree.unflatten(jax.tree.structure(self.shapes), results)

    def widened_from(self) -> Any:
        """The narrow dtype from which its one result was converted to floats, or None."""

        def follow(equation: core.JaxprEqn, sources: list[Any]) -> list[Any]:
            name, before = (
                equation.primitive.name,
                [cast(Any, x.aval).dtype for x in equation.invars],
            )
            if name == "convert_element_type" and before[0] in _NARROW:
                return [before[0]] if equation.params["new_dtype"].kind == "f" else [None]
            return [sources[0] if name in _REARRANGING else None] * len(equation.outvars)

        nothing = [None] * len(self._jaxpr.in_avals)
        first, *others = interpret(self._jaxpr, nothing, follow, lambda _: None)
        return None if others else first

    def formulas(self, first: str = "") -> tuple[Any, ...]:
        """A digest of how each array of the result follows from the arguments.

        Arrays with equal digests are equal. `first` is a name for the first argument: an array
        ignores that argument if its digest is the same under two names.
        """
        names = [first, *map(str, range(1, len(self._jaxpr.in_avals)))]
        return tuple(traces.formulas(self._jaxpr, names))


def _converted(value: Any, example: Any) -> Any:
    return value if value.dtype == example.dtype else value.astype(example.dtype)


def _suits_a_select(equation: core.JaxprEqn, scatters: int) -> bool:
    """Whether it sets one window of a small array, in a program with few `scatters`."""
    array, place, _ = (cast(Any, atom.aval) for atom in equation.invars)
    drops = equation.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    is_small = array.size <= _FEW_ELEMENTS and scatters <= _FEW_SCATTERS
    is_cheap = array.dtype == bool or array.size * scatters <= _FEW_SELECTED
    return drops and place.ndim == 1 and is_small and is_cheap


def _with_window(array: Array, place: Array, window: Array, axes: Any) -> Array:
    """That scatter as a select. A window that would stick out is dropped."""
    starts = dict(zip(axes.scatter_dims_to_operand_dims, place, strict=True))
    window, inside = jnp.expand_dims(window, axes.inserted_window_dims), jnp.array(True)
    for axis, (size, width) in enumerate(zip(array.shape, window.shape, strict=True)):
        if axis not in starts and width == size:
            continue
        start = starts.get(axis, 0)
        offset = lax.broadcasted_iota(place.dtype, array.shape, axis) - start
        inside &= (offset >= 0) & (offset < width) & (start >= 0) & (start <= size - width)
        if width > 1:
            window = jnp.take(window, jnp.arange(size) - start, axis, mode="clip")
    return jnp.where(inside, window, array)


def _compute(equation: core.JaxprEqn, operands: list[Any], scatters: int) -> Sequence[Any]:
    """One operation, in a form that XLA vectorises if there is one."""
    if not backend.IS_TUNED:
        return unchanged(equation, operands)
    primitive = equation.primitive
    if primitive.name in ("sin", "cos"):
        return [sincos(within_a_turn(jnp.asarray(operands[0])))[primitive.name == "cos"]]
    if primitive.name == "scatter" and _suits_a_select(equation, scatters):
        array, place, window = map(jnp.asarray, operands)
        return [_with_window(array, place, window, equation.params["dimension_numbers"])]
    return threefry.apply(equation, operands)
