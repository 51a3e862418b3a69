"""A pytree's arrays by name, so that they can be stored, and put back only where they belong."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PyTree

from mqjax._xla.packed import is_key

Signature = dict[str, str]  # each array's dtype and shape, by name


class Snapshot(NamedTuple):
    """All that a chunk needs in order to go on."""

    signature: Signature
    arrays: dict[str, np.ndarray]
    seconds: float


def signature_of(tree: PyTree) -> Signature:
    """Of a pytree of arrays, or of their shapes. A key's dtype names its generator."""
    return {_name(path): f"{x.dtype}{list(x.shape)}" for path, x in jax.tree.leaves_with_path(tree)}


def arrays_of(tree: PyTree) -> dict[str, np.ndarray]:
    """On the host, with a typed key as its bits."""
    return {
        _name(path): np.asarray(jax.random.key_data(x) if is_key(x) else x)
        for path, x in jax.tree.leaves_with_path(tree)
        if eqx.is_array(x)
    }


def with_arrays(tree: PyTree, arrays: Mapping[str, Any]) -> PyTree:
    """`tree`, with these in the place of the leaves that they name."""

    def replaced(path: Any, old: Any) -> Any:
        if (new := arrays.get(_name(path))) is None:
            return old
        return jax.random.wrap_key_data(new, impl=jax.random.key_impl(old)) if is_key(old) else new

    return jax.tree.map_with_path(replaced, tree)


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path).removeprefix(".")
