"""Everything that depends on the compiler or the hardware. None of it changes a result."""

import os
from collections.abc import Callable, Hashable
from functools import cache, partial
from itertools import chain, cycle, islice
from typing import Any, Generic, TypeVar

import jax
import numpy as np
import psutil
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend import core

T = TypeVar("T")

_ARRAYS = jax.Array, np.ndarray, np.number, np.bool_

_CPU_OPTIONS = {
    "xla_cpu_prefer_vector_width": 512,
    # These library fusions are slow on small arrays, and their max can drop NaN.
    "xla_cpu_experimental_ynn_fusion_type": "",
    # Our own threads fill the cores, and a single kernel cannot hand out work. And a sum that is
    # rewritten as a tree no longer vectorises.
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner,tree_reduction_rewriter",
}

# Primitives that XLA can emit inline. Others, such as scatter, sort, callbacks and matrix
# products, need its runtime or are much faster through it.
_INLINE = frozenset(
    """
    abs add add_any and argmax argmin atan2 bitcast_convert_type broadcast_in_dim ceil clamp
    concatenate cond convert_element_type copy cos custom_jvp_call div dynamic_slice
    dynamic_update_slice eq erf erf_inv exp expm1 floor gather ge gt integer_pow iota is_finite
    jit le log log1p logistic lt max min mul ne neg not or pad pow random_bits random_fold_in
    random_seed random_split random_unwrap random_wrap reduce_and reduce_max reduce_min
    reduce_or reduce_sum reduce_window_max reduce_window_sum rem reshape rev round rsqrt scan
    select_n shift_left shift_right_arithmetic shift_right_logical sign sin slice split sqrt
    square squeeze stack stop_gradient sub tanh transpose unstack while xla_metadata_value xor
    """.split()  # noqa: SIM905
)


def on_cpu() -> bool:
    device = jax.default_device.value
    return (getattr(device, "platform", device) or jax.default_backend()) == "cpu"


def is_tracing() -> bool:
    """Whether a caller's `jit`, `vmap`, `scan` or `grad` is under way."""
    return core.get_opaque_trace_state() != _top_level()


@cache
def _top_level() -> Any:
    with jax.core.eval_context():
        return core.get_opaque_trace_state()


@jax.tree_util.register_pytree_node_class
class Packed:
    """Any pytree as its arrays and a static rest. It is quicker to flatten than a module."""

    def __init__(self, arrays: list[Any], rest: tuple[Any, ...]) -> None:
        self.arrays, self.rest = arrays, rest

    @classmethod
    def of(cls, value: Any) -> "Packed":
        leaves, tree = jax.tree.flatten(value)
        arrays = [leaf for leaf in leaves if isinstance(leaf, _ARRAYS)]
        others = tuple(None if isinstance(leaf, _ARRAYS) else leaf for leaf in leaves)
        # An object that is no pytree is known by its identity, yet its attributes may have changed.
        attributes = (vars(other).values() for other in others if hasattr(other, "__dict__"))
        return cls(arrays, (others, tree, tuple(map(fingerprint, chain(*attributes)))))

    def unpacked(self) -> Any:
        (others, tree, _), arrays = self.rest, iter(self.arrays)
        return tree.unflatten(next(arrays) if other is None else other for other in others)

    def tree_flatten(self) -> tuple[list[Any], tuple[Any, ...]]:
        return self.arrays, self.rest

    @classmethod
    def tree_unflatten(cls, rest: tuple[Any, ...], arrays: Any) -> "Packed":
        return cls(list(arrays), rest)


class Compiled(Generic[T]):
    """`jax.jit` with the arrays among the arguments traced and all else static, tuned on CPU.

    Only an outermost `jit` takes compiler options, so inside a trace this is a plain call.
    """

    def __init__(self, function: Callable[..., T], *, donate_first: bool = False) -> None:
        def plain(donated: Any, others: Packed) -> T:
            return function(*donated, *others.unpacked())

        def tuned(donated: Any, others: Packed) -> T:
            return _as_one_kernel(plain, donated, others)

        jit = partial(jax.jit, donate_argnums=0)
        self._function, self._donated = function, int(donate_first)
        self._anywhere, self._on_cpu = jit(plain), jit(tuned, compiler_options=_CPU_OPTIONS)

    def __call__(self, *arguments: Any) -> T:
        if is_tracing():
            return self._function(*arguments)
        return (self._on_cpu if on_cpu() else self._anywhere)(*self._split(arguments))

    def shapes(self, *arguments: Any) -> Any:
        """The shapes and dtypes of the result, without compiling."""
        return self._anywhere.eval_shape(*self._split(arguments))

    def peak_bytes(self, *arguments: Any) -> int:
        """The memory that a call needs beyond its arguments, by XLA's own account."""
        jitted = self._on_cpu if on_cpu() else self._anywhere
        memory: Any = jitted.lower(*self._split(arguments)).compile().memory_analysis()
        return memory.temp_size_in_bytes + memory.output_size_in_bytes

    def _split(self, arguments: tuple[Any, ...]) -> tuple[Any, Packed]:
        return arguments[: self._donated], Packed.of(arguments[self._donated :])


def is_key(value: Any) -> bool:
    return isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def fingerprint(value: Any) -> Hashable:
    """Something that changes when a number or an array in `value` does."""

    def of_leaf(leaf: Any) -> Hashable:
        if not isinstance(leaf, _ARRAYS) or isinstance(leaf, jax.core.Tracer):
            return leaf if isinstance(leaf, int | float | str) else id(leaf)
        return leaf.shape, hash(
            np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf).tobytes()
        )

    return tuple(map(of_leaf, jax.tree.leaves(value)))


def separately(function: Callable[..., T], *arguments: Any) -> T:
    """Call `function` as a unit that XLA fuses with nothing else.

    On CPU, XLA copies cheap producers into each of their consumers, and a loop with a reshape or
    a concatenation fused into it no longer vectorises. `optimization_barrier` stops neither
    there. Elsewhere it does, and keeps a chain of hashes from becoming one vast fusion.
    """
    if not on_cpu():
        return jax.lax.optimization_barrier(function(*arguments))
    # The metadata of a value lands on the operation that made it: here, the call.
    return set_xla_metadata(jax.jit(partial(function, *arguments))(), inlineable="false")


def _as_one_kernel(function: Callable[..., T], *arguments: Any) -> T:
    """Have XLA emit `function` as one piece of machine code for one core, if it can.

    Its CPU runtime otherwise schedules each fusion by itself, across threads, which costs
    several times more than the arithmetic of a training step.
    """
    # XLA aborts on a kernel with a parameter that nothing reads. So the kernel hands all of them
    # to an inner call, and none may be a constant or empty, since XLA would fold that away.
    inner = jax.jit(function)
    has_empty = any(not leaf.size for leaf in jax.tree.leaves(arguments))
    if has_empty or not _is_inline(inner.trace(*arguments).jaxpr.jaxpr):
        return inner(*arguments)
    kernel = jax.jit(lambda *passed: set_xla_metadata(inner(*passed), inlineable="false"))
    return set_xla_metadata(kernel(*arguments), xla_cpu_small_call="true", inlineable="false")


def _is_inline(jaxpr: core.Jaxpr) -> bool:
    names = {equation.primitive.name for equation in jaxpr.eqns}
    return names <= _INLINE and all(map(_is_inline, core.subjaxprs(jaxpr)))


def slots() -> list[Any]:
    """A device for each compiled call to keep in flight. On CPU, each call takes one core."""
    chosen = jax.default_device.value
    devices = [chosen] if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)
    if is_tracing():
        return devices[:1]
    if not on_cpu():
        return devices
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return list(islice(cycle(devices), max(cores or 1, len(devices))))


def memory_budget(total: int | None) -> int:
    """Bytes for one call in flight: its share of `total`, or of half the memory that there is."""
    in_flight = slots()
    if total is not None:
        return total // len(in_flight)
    if not on_cpu():
        return in_flight[0].memory_stats()["bytes_limit"] // 2
    return psutil.virtual_memory().total // 2 // len(in_flight)


def to_device(arrays: T) -> T:
    return jax.device_put(arrays, jax.default_device.value)
