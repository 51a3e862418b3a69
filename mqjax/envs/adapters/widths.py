"""Between another library's arrays and those of the mode, 32-bit or 64-bit, that JAX is in."""

import copy
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from mqjax._xla.tracing import outside_any_trace


def canonical(tree: PyTree) -> PyTree:
    """Strongly typed arrays, with the floats of the mode that JAX is in."""

    def convert(leaf: Any) -> Array:
        leaf = jnp.asarray(leaf)
        return leaf.astype(jnp.result_type(float) if eqx.is_inexact_array(leaf) else leaf.dtype)

    return jax.tree.map(convert, tree)


def narrowed(holder: Any) -> Any:
    """A copy for the present mode: a task or generator made in 64-bit mode holds 64-bit tables."""
    result = copy.copy(holder)
    with outside_any_trace():
        for name, value in vars(holder).items():
            if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jnp.number):
                vars(result)[name] = jnp.asarray(np.asarray(value))
            elif name.endswith("generator") and hasattr(value, "__dict__"):
                vars(result)[name] = narrowed(value)
    return result
