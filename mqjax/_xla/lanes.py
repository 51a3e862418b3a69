"""Between code that is written for one run and code that works on all lanes at once."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Int, PyTree

from mqjax._xla.packed import Packed


def in_every_lane(
    function: Callable[..., PyTree],
    lane: Int[Array, ""],
    shared: PyTree,
    own: PyTree,
    like: PyTree,
) -> PyTree:
    """From inside a `vmap` over lanes, call `function(shared, own)` once for all of them.

    There `own` and the result have one more axis, the last, while `shared` stays as it is. Plain
    `vmap` would put that axis first, where a CPU does not vectorise it.

    Args:
        lane: any value that the `vmap` maps over, so that it cannot pass this call by.
        like: has the shapes of the result in one lane.
    """
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), like)

    @custom_vmap
    def one_lane(lane: Array, shared: Packed, own: PyTree) -> PyTree:
        # Only its shapes are used: `vmap` replaces the call by `all_lanes`.
        return jax.tree.map(lambda x: jnp.full(x.shape, jnp.nan, x.dtype), shapes)

    @one_lane.def_vmap
    def all_lanes(lanes: int, is_mapped: Any, _: Array, shared: Packed, own: PyTree) -> Any:
        def lanes_last(x: Array, has_lanes: bool) -> Array:
            return jnp.moveaxis(x if has_lanes else jnp.broadcast_to(x, (lanes, *x.shape)), 0, -1)

        # A `cond` whose branch differs by lane gives every operand that axis.
        shared = jax.tree.map(lambda x, copied: x[0] if copied else x, shared, is_mapped[1])
        result = function(shared.unpacked(), jax.tree.map(lanes_last, own, is_mapped[2]))
        lanes_first = jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0), result)
        return lanes_first, jax.tree.map(lambda _: True, result)

    return one_lane(lane, Packed.of(shared), own)
