"""Hints to the compiler. None changes a result, and each is a plain call when tuning is off."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax

from mqjax._xla import backend, jaxprs
from mqjax._xla.packed import Packed

T = TypeVar("T")

# Primitives that XLA can emit inline. Others, such as scatter, sort, callbacks and matrix
# products, need its runtime or are much faster through it.
_INLINE = frozenset(
    """
    abs add add_any and argmax argmin atan2 bitcast_convert_type broadcast_in_dim ceil clamp
    checkpoint concatenate cond convert_element_type copy cos custom_jvp_call div dynamic_slice
    dynamic_update_slice eq erf erf_inv exp expm1 floor gather ge gt integer_pow iota is_finite
    jit le log log1p logistic lt max min mul ne neg not or pad pow random_bits random_fold_in
    random_seed random_split random_unwrap random_wrap reduce_and reduce_max reduce_min
    reduce_or reduce_sum reduce_window_max reduce_window_sum rem remat2 reshape rev round rsqrt scan
    select_n shift_left shift_right_arithmetic shift_right_logical sign sin slice split sqrt
    square squeeze stack stop_gradient sub tanh tile transpose unstack while xla_metadata_value xor
    """.split()  # noqa: SIM905
)


def separately(function: Callable[..., T], *arguments: Any, everywhere: bool = False) -> T:
    """Call `function` as a unit that XLA fuses with nothing else.

    On CPU, XLA copies cheap producers into each of their consumers, and a loop with a reshape or
    a concatenation fused into it no longer vectorises. `optimization_barrier` stops neither
    there. An accelerator wants few kernels, so it may fuse, unless this holds `everywhere`.
    """
    if not backend.IS_TUNED:
        return function(*arguments)
    if not backend.on_cpu():
        results = function(*arguments)
        return jax.lax.optimization_barrier(results) if everywhere else results
    # The metadata of a value lands on the operation that made it: here, the call.
    return _marked(jax.jit(partial(function, *arguments))(), inlineable="false")


def with_last_axis_outermost(array: jax.Array) -> jax.Array:
    """In memory only. The choice spreads to a loop that carries the array."""
    if not backend.IS_TUNED:
        return array
    from jax.experimental.layout import Layout, with_layout_constraint

    return with_layout_constraint(array, Layout((array.ndim - 1, *range(array.ndim - 1))))


def as_kernel(function: Callable[..., T], *arguments: Any) -> T:
    """On CPU, have XLA emit `function` as one piece of machine code for one core, if it can.

    Its runtime otherwise schedules each fusion by itself, across threads, which costs several
    times more than the arithmetic of a training step. Use it only within `Compiled`.
    """
    if not backend.is_tuned_for_cpu():
        return function(*arguments)
    # XLA aborts on a kernel with a parameter that nothing reads. So the kernel hands all of them
    # to an inner call, and none may be a constant or empty, since XLA would fold that away.
    packed, inner = Packed.of(arguments), jax.jit(lambda packed: function(*packed.unpacked()))
    if not (all(x.size for x in packed.arrays) and _is_inline(inner.trace(packed).jaxpr.jaxpr)):
        return inner(packed)
    kernel = jax.jit(lambda passed: _marked(inner(passed), inlineable="false"))
    return _marked(kernel(packed), xla_cpu_small_call="true", inlineable="false")


def _is_inline(jaxpr: Any) -> bool:
    return jaxprs.primitives(jaxpr) <= _INLINE


def _marked(value: T, **attributes: str) -> T:
    # Imported only here, since a JAX that we have not tested may lack it.
    from jax.experimental.xla_metadata import set_xla_metadata

    return set_xla_metadata(value, **attributes)
