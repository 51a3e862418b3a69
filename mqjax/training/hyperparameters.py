"""The parts in which runs that share one compilation may differ; see `Experiment.dials`.

Only a number held as an array can differ from lane to lane. All else is compiled in: a Python
number, a function, a table. So the built parts, not the names of settings, say which runs can
go side by side.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from mqjax._xla import backend


def structure(dials: PyTree) -> Hashable:
    """Equal for dials that can be stacked."""
    leaves, tree = jax.tree.flatten(dials)

    def fixed(leaf: Any) -> tuple[Any, Any]:
        if not eqx.is_array(leaf):
            return type(leaf), leaf
        return leaf.dtype, None if is_number(leaf) else backend.fingerprint(leaf)

    return tree, *map(fixed, leaves)


def stacked(each: Sequence[PyTree]) -> PyTree:
    """Dials of one structure, with an entry for each in their numbers."""
    xp: Any = jnp if backend.is_tracing() else np
    return jax.tree.map(lambda *xs: xp.stack(xs) if is_number(xs[0]) else xs[0], *each)


def is_number(leaf: Any) -> bool:
    return eqx.is_array(leaf) and not leaf.ndim and not backend.is_key(leaf)
