"""Checks on what callers pass in. Each error names the setting, the value and the fix.

A traced value cannot be read, so only its shape is checked.
"""

import math
import numbers
import reprlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from mqjax._util.refusal import Refusal

# Three times 0.3333 is a rounded distribution; a row that sums to 0.99 is a mistake.
_ROUNDING = 1e-3


def is_traced(*trees: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def count(name: str, value: Any, fix: str, *, least: int = 1, most: float = math.inf) -> int:
    """Return `value` as an int, if it is a whole number in range."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise Refusal(f"{name}={value!r} is not an integer of at least {least}. {fix}")
    if int(value) > most:
        raise Refusal(f"{name}={value!r} is past the limit of {most:,}. Use a smaller one.")
    return int(value)


def scalar(name: str, value: Any, interval: str, fix: str) -> Any:
    """Return `value` as an array, if it is one number in an interval written like "[0, 1)"."""
    if isinstance(value, jax.core.Tracer) and np.shape(value) == ():
        return finite_array(name, value)
    low, high = map(float, interval[1:-1].split(","))
    if not (
        np.shape(value) == ()
        and np.asarray(value).dtype.kind in "iuf"
        and (value >= low if interval[0] == "[" else value > low)
        and (value <= high if interval[-1] == "]" else value < high)
    ):
        raise Refusal(f"{name}={value!r} is not a number in {interval}. {fix}")
    return np.array(value, np.float64)


def instance(name: str, value: Any, kind: type, example: str) -> Any:
    if not isinstance(value, kind):
        raise Refusal(f"{name}={reprlib.repr(value)} is not a {kind.__name__}. Use {example}.")
    return value


def function(name: str, value: Any) -> Any:
    if not callable(value):
        raise Refusal(f"{name} is a {type(value).__name__}. Use a function of one observation.")
    return value


def as_arrays(tree: Any) -> Any:
    """Turn the Python numbers in a pytree into arrays, and a list of numbers into one array."""
    if isinstance(tree, jax.Array):
        return tree

    def is_numbers(node: Any) -> bool:
        return isinstance(node, list | range) and all(isinstance(x, numbers.Number) for x in node)

    return jax.tree.map(
        lambda x: x if isinstance(x, jax.Array) else np.asarray(x), tree, is_leaf=is_numbers
    )


def finite_array(name: str, value: Any) -> Any:
    """`numbers_in`, if they are all finite."""
    if not is_traced(array := numbers_in(name, value)):
        _refuse(name, array, ~np.isfinite(array), "is {}. Use a finite number.")
    return array


def flags(name: str, value: Any, **allowed: tuple[int, ...]) -> Any:
    """Return `value` as an array of booleans, if it has an `allowed` shape and only 0 and 1."""
    shape(name, array := finite_array(name, value), **allowed)
    if not is_traced(array):
        _refuse(name, array, ~np.isin(array, (0, 1)), "is {}. Use true or false.")
    return array.astype(bool)


def numbers_in(name: str, value: Any) -> Any:
    """Return a float64 NumPy copy of `value`, or the tracer that it is."""
    if is_traced(value):
        return jax.numpy.asarray(value, float)
    try:
        return np.array(value, np.float64)
    except (TypeError, ValueError) as error:
        raise Refusal(
            f"{name} is not a rectangular array of numbers ({error}). "
            "Give every row the same length, and numbers only."
        ) from None


def whole_numbers(name: str, array: np.ndarray, dtype: Any = np.int32) -> np.ndarray:
    """Return `array` in a dtype of integers or flags, if that loses nothing."""
    low, high = (0, 1) if dtype == np.bool_ else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    wrong = (array != np.round(array)) | (array < low) | (array > high)
    _refuse(name, array, wrong, f"is {{}}. Use whole numbers from {low} to {high}.")
    return array.astype(dtype)


def shape(name: str, array: Any, **allowed: tuple[int, ...]) -> None:
    """Check the shape of `array`; each keyword spells the axes of one that is allowed."""
    if np.shape(array) not in allowed.values():
        options = (f"[{', '.join(axes)}] = {list(sizes)}" for axes, sizes in allowed.items())
        raise Refusal(
            f"{name} has shape {list(np.shape(array))}. Give it shape {' or '.join(options)}."
        )


def probabilities(name: str, array: Any, axes: int = 1) -> Any:
    """Return `array` with its last `axes` axes summing to 1, if they did up to rounding."""
    totals = array.sum(tuple(range(-axes, 0)))
    if not is_traced(array):
        _refuse(name, array, array < 0, "is {}. Use probabilities, which are at least 0.")
        fault = "sums to {}, not 1. Use probabilities: divide it by its sum."
        _refuse(name, totals, abs(totals - 1) > _ROUNDING, fault)
    return array / totals[(..., *[None] * axes)]


def renormalised(name: str, array: np.ndarray, axes: int = 1) -> Iterator[str]:
    """A sentence on what `probabilities` does to `array`, if that is more than rounding."""
    totals = np.ravel(array.sum(tuple(range(-axes, 0))))
    if abs((worst := totals[abs(totals - 1).argmax()]) - 1) > 1e-6:
        yield f"{name} has probabilities that sum to {worst:.7g}. They are scaled to sum to 1."


def indices(name: str, array: Any, size: int) -> None:
    """Check that `array` holds integers below `size`, since JAX would clamp the others."""
    fix = f"Use integers from 0 to {size - 1}."
    traced = isinstance(array, jax.core.Tracer)
    values = array if traced else np.asarray(array)
    if values.dtype.kind not in "iu":
        raise Refusal(f"{name} has dtype {values.dtype}. {fix}")
    if not traced and values.size and not 0 <= values.min() <= values.max() < size:
        _refuse(name, values, (values < 0) | (values >= size), f"is {{}}. {fix}")


def _refuse(name: str, array: np.ndarray, wrong: np.ndarray, fault: str) -> None:
    if wrong.any():
        place = [int(i) for i in np.argwhere(wrong)[0]]
        raise Refusal(f"{name}{place or ''} " + fault.format(f"{array[tuple(place)]:.6g}"))
