"""How to ask each backend's compiler for fast code. None of it changes a result."""

from collections.abc import Callable, Hashable
from functools import cache, partial
from typing import Any, Generic, TypeVar

import jax
import numpy as np
from jax.experimental.layout import Layout, with_layout_constraint
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend import core

from mqjax._xla import jaxprs

T = TypeVar("T")

ARRAYS: Any = jax.Array, np.ndarray, np.number, np.bool_, jax.ShapeDtypeStruct

_CPU_OPTIONS = {
    "xla_cpu_prefer_vector_width": 512,
    # These library fusions are slow on small arrays, and their max can drop NaN.
    "xla_cpu_experimental_ynn_fusion_type": "",
    # Our own threads fill the cores, and a single kernel cannot hand out work. And a sum that is
    # rewritten as a tree no longer vectorises.
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner,tree_reduction_rewriter",
}

# A step is a few dozen tiny kernels. With its loops in one CUDA graph, the host is not asked
# whether to go on after each step, and kernels that do not depend on each other overlap.
_GPU_OPTIONS = {
    "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,WHILE,CONDITIONAL",
    "xla_gpu_command_buffer_scheduling_mode": "CONCURRENT",
    "xla_gpu_graph_min_graph_size": 1,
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
    return _platform() == "cpu"


def _platform() -> str:
    device = jax.default_device.value
    return getattr(device, "platform", device) or jax.default_backend()


def is_tracing() -> bool:
    """Whether a caller's `jit`, `vmap`, `scan` or `grad` is under way."""
    return trace_state() != _top_level()


def trace_state() -> Any:
    """Equal only within the same level of `jit`, `vmap`, `scan` or `grad`."""
    return core.get_opaque_trace_state()


@cache
def _top_level() -> Any:
    with jax.core.eval_context():
        return trace_state()


@jax.tree_util.register_pytree_node_class
class Packed:
    """Any pytree as its arrays and a static rest. It is quicker to flatten than a module."""

    def __init__(self, arrays: list[Any], rest: tuple[Any, ...]) -> None:
        self.arrays, self.rest = arrays, rest

    @classmethod
    def of(cls, value: Any) -> "Packed":
        leaves, tree = jax.tree.flatten(value)
        arrays = [leaf for leaf in leaves if isinstance(leaf, ARRAYS)]
        others = tuple(None if isinstance(leaf, ARRAYS) else leaf for leaf in leaves)
        return cls(arrays, (others, tree))

    def unpacked(self) -> Any:
        (others, tree), arrays = self.rest, iter(self.arrays)
        return tree.unflatten(next(arrays) if other is None else other for other in others)

    def tree_flatten(self) -> tuple[list[Any], tuple[Any, ...]]:
        return self.arrays, self.rest

    @classmethod
    def tree_unflatten(cls, rest: tuple[Any, ...], arrays: Any) -> "Packed":
        return cls(list(arrays), rest)


class Compiled(Generic[T]):
    """`jax.jit` with the arrays among the arguments traced and all else static, tuned by backend.

    Only an outermost `jit` takes compiler options, so inside a trace this is a plain call.
    The function is one kernel, or if not `whole`, makes its own with `as_kernel`.
    """

    def __init__(
        self, function: Callable[..., T], *, donate_first: bool = False, whole: bool = True
    ) -> None:
        def plain(donated: Any, others: Packed) -> T:
            return function(*donated, *others.unpacked())

        def tuned(donated: Any, others: Packed) -> T:
            return as_kernel(plain, donated, others) if whole else plain(donated, others)

        jit = partial(jax.jit, donate_argnums=0)
        self._function, self._donated = function, int(donate_first)
        self._anywhere = jit(plain)
        self._tuned = {
            "cpu": jit(tuned, compiler_options=_CPU_OPTIONS),
            "gpu": jit(plain, compiler_options=_GPU_OPTIONS),
        }

    def __call__(self, *arguments: Any) -> T:
        if is_tracing():
            return self._function(*arguments)
        return self._tuned.get(_platform(), self._anywhere)(*self._split(arguments))

    def shapes(self, *arguments: Any) -> Any:
        """The shapes and dtypes of the result, without compiling."""
        return self._anywhere.eval_shape(*self._split(arguments))

    def lowered(self, *arguments: Any) -> jax.stages.Lowered:
        """Arrays may be given as shapes. Once this is compiled, so is a call like it."""
        return self._tuned.get(_platform(), self._anywhere).lower(*self._split(arguments))

    def peak_bytes(self, *arguments: Any) -> int:
        """The memory that a call needs beyond its arguments, by XLA's own account."""
        memory: Any = self.lowered(*arguments).compile().memory_analysis()
        return memory.temp_size_in_bytes + memory.output_size_in_bytes

    def _split(self, arguments: tuple[Any, ...]) -> tuple[Any, Packed]:
        return arguments[: self._donated], Packed.of(arguments[self._donated :])


def is_key(value: Any) -> bool:
    return isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def fingerprint(value: Any) -> Hashable:
    """Something that changes when a number or an array in `value` does."""

    def of_leaf(leaf: Any) -> Hashable:
        if not isinstance(leaf, ARRAYS) or isinstance(leaf, jax.core.Tracer):
            return leaf if isinstance(leaf, int | float | str) else id(leaf)
        return leaf.shape, hash(bytes_of(leaf))

    return tuple(map(of_leaf, jax.tree.leaves(value)))


def bytes_of(array: Any) -> bytes:
    with jax.core.eval_context():  # a constant can be read inside a trace too
        return np.asarray(jax.random.key_data(array) if is_key(array) else array).tobytes()


def separately(function: Callable[..., T], *arguments: Any, everywhere: bool = False) -> T:
    """Call `function` as a unit that XLA fuses with nothing else.

    On CPU, XLA copies cheap producers into each of their consumers, and a loop with a reshape or
    a concatenation fused into it no longer vectorises. `optimization_barrier` stops neither
    there. An accelerator wants few kernels, so it may fuse, unless this holds `everywhere`.
    """
    if not on_cpu():
        results = function(*arguments)
        return jax.lax.optimization_barrier(results) if everywhere else results
    # The metadata of a value lands on the operation that made it: here, the call.
    return set_xla_metadata(jax.jit(partial(function, *arguments))(), inlineable="false")


def with_last_axis_outermost(array: jax.Array) -> jax.Array:
    """In memory only. The choice spreads to a loop that carries the array."""
    return with_layout_constraint(array, Layout((array.ndim - 1, *range(array.ndim - 1))))


def as_kernel(function: Callable[..., T], *arguments: Any) -> T:
    """On CPU, have XLA emit `function` as one piece of machine code for one core, if it can.

    Its runtime otherwise schedules each fusion by itself, across threads, which costs several
    times more than the arithmetic of a training step. Use it only within `Compiled`.
    """
    if not on_cpu():
        return function(*arguments)
    # XLA aborts on a kernel with a parameter that nothing reads. So the kernel hands all of them
    # to an inner call, and none may be a constant or empty, since XLA would fold that away.
    packed, inner = Packed.of(arguments), jax.jit(lambda packed: function(*packed.unpacked()))
    if not (all(x.size for x in packed.arrays) and _is_inline(inner.trace(packed).jaxpr.jaxpr)):
        return inner(packed)
    kernel = jax.jit(lambda passed: set_xla_metadata(inner(passed), inlineable="false"))
    return set_xla_metadata(kernel(packed), xla_cpu_small_call="true", inlineable="false")


def _is_inline(jaxpr: core.Jaxpr) -> bool:
    return jaxprs.primitives(jaxpr) <= _INLINE
