"""The parts in which runs that share one compilation may differ.

Only arrays can differ from lane to lane. All else is compiled in, such as a Python number or a
function. So the built parts have the last word on which runs go side by side.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from mqjax._xla.packed import is_key
from mqjax._xla.tracing import is_tracing
from mqjax.rules import Rule


class Hyperparameters(NamedTuple):
    discount: Float[Array, ""]
    rule: Rule
    exploration: PyTree  # see `Source.exploration`

    def structure(self) -> Hashable:
        """Equal for those that can be stacked."""
        leaves, tree = jax.tree.flatten(self)
        kinds: Any = ((x.dtype, x.shape) if eqx.is_array(x) else (type(x), x) for x in leaves)
        return tree, *kinds


def stacked(each: Sequence[Hyperparameters]) -> Hyperparameters:
    """Each array gains a first axis, with an entry for each."""

    def stack(*leaves: Any) -> Any:
        if not eqx.is_array(leaves[0]):
            return leaves[0]
        return (jnp if is_tracing() or is_key(leaves[0]) else np).stack(leaves)

    return jax.tree.map(stack, *each)
