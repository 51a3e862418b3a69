"""Everything that depends on the compiler or the hardware. None of it changes a result."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from itertools import chain
from typing import Any, Generic, TypeVar

import jax
import numpy as np
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend import core

T = TypeVar("T")

_ARRAYS = jax.Array, np.ndarray, np.number, np.bool_

_CPU_OPTIONS = {
    "xla_cpu_prefer_vector_width": 512,
    # These library fusions are slow on small arrays, and their max can drop NaN.
    "xla_cpu_experimental_ynn_fusion_type": "",
    # Our own threads fill the cores, and a single kernel cannot hand out work.
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
}

# Primitives that XLA can emit inline. Others, such as scatter, sort, callbacks and matrix
# products, need its runtime or are much faster through it.
_INLINE = frozenset(
    """abs add and argmax argmin atan2 bitcast_convert_type broadcast_in_dim ceil clamp concatenate
    cond convert_element_type copy cos custom_jvp_call div dynamic_slice dynamic_update_slice eq
    erf erf_inv exp expm1 floor gather ge gt integer_pow iota is_finite jit le log log1p logistic
    lt max min mul ne neg not or pad pow random_bits random_fold_in random_seed random_split
    random_unwrap random_wrap reduce_and reduce_max reduce_min reduce_or reduce_sum
    reduce_window_max reduce_window_sum rem reshape rev round rsqrt scan select_n shift_left
    shift_right_arithmetic shift_right_logical sign sin slice split sqrt square squeeze stack
    stop_gradient sub tanh transpose unstack while xla_metadata_value xor""".split()  # noqa: SIM905
)


def on_cpu() -> bool:
    device = jax.default_device.value
    return (getattr(device, "platform", device) or jax.default_backend()) == "cpu"


def is_tracing() -> bool:
    """Whether a caller's `jit`, `vmap`, `scan` or `grad` is under way."""
    with jax.core.eval_context():
        top_level = core.get_opaque_trace_state()
    return core.get_opaque_trace_state() != top_level


class Compiled(Generic[T]):
    """`jax.jit` with the arrays among the arguments traced and all else static, tuned on CPU.

    Only an outermost `jit` takes compiler options, so inside a trace this is a plain call.
    """

    def __init__(self, function: Callable[..., T], *, donate_first: bool = False) -> None:
        def rejoined(donated: Any, arrays: list[Any], others: tuple[Any, ...], tree: Any) -> T:
            leaves = (
                o if array is None else array for array, o in zip(arrays, others, strict=True)
            )
            return function(*donated, *tree.unflatten(leaves))

        def tuned(*arguments: Any) -> T:
            return _as_one_kernel(partial(rejoined, *arguments))

        jit = partial(jax.jit, donate_argnums=0, static_argnums=(2, 3))
        self._function, self._donated = function, int(donate_first)
        self._anywhere, self._on_cpu = jit(rejoined), jit(tuned, compiler_options=_CPU_OPTIONS)

    def __call__(self, *arguments: Any) -> T:
        if is_tracing():
            return self._function(*arguments)
        leaves, tree = jax.tree.flatten(arguments[self._donated :])
        arrays = [leaf if isinstance(leaf, _ARRAYS) else None for leaf in leaves]
        others = tuple(None if isinstance(leaf, _ARRAYS) else leaf for leaf in leaves)
        jitted = self._on_cpu if on_cpu() else self._anywhere
        return jitted(arguments[: self._donated], arrays, others, tree)


def separately(function: Callable[..., T], *arguments: Any) -> T:
    """Call `function` as a unit that XLA fuses with nothing else.

    On CPU, XLA copies cheap producers into each of their consumers, and a loop with a reshape or
    a concatenation fused into it no longer vectorises. `optimization_barrier` stops neither.
    """
    if not on_cpu():
        return function(*arguments)
    # The metadata of a value lands on the operation that made it: here, the call.
    return set_xla_metadata(jax.jit(partial(function, *arguments))(), inlineable="false")


def _as_one_kernel(function: Callable[[], T]) -> T:
    """Have XLA emit `function` as one piece of machine code for one core, if it can.

    Its CPU runtime otherwise schedules each fusion by itself, across threads, which costs
    several times more than the arithmetic of a training step.
    """
    traced, shapes = jax.make_jaxpr(function, return_shape=True)()
    evaluate = partial(jax.core.eval_jaxpr, traced.jaxpr, traced.consts)
    rebuild = partial(jax.tree.unflatten, jax.tree.structure(shapes))
    if not _is_inline(traced.jaxpr):
        return rebuild(evaluate())
    # XLA aborts on a kernel with a parameter that nothing reads, so an inner call takes them all.
    results = jax.jit(partial(separately, evaluate))()
    return rebuild(set_xla_metadata(results, xla_cpu_small_call="true", inlineable="false"))


def _is_inline(jaxpr: core.Jaxpr) -> bool:
    names = {equation.primitive.name for equation in jaxpr.eqns}
    return names <= _INLINE and all(map(_is_inline, core.subjaxprs(jaxpr)))


def workers() -> int:
    """Compiled calls to keep in flight: one per core, since each runs on one."""
    if not on_cpu() or is_tracing():
        return 1
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@cache
def _pool(size: int, process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(size, "mqjax")


def in_parallel(jobs: Iterable[Callable[[], T]]) -> Iterator[T]:
    """Run jobs on all cores and yield their results in order."""
    jobs = list(jobs)
    if len(jobs) == 1 or workers() == 1:
        return (job() for job in jobs)
    # These settings are local to a thread, and the workers need the caller's.
    x64, device = jax.enable_x64.value, jax.default_device.value

    def run(job: Callable[[], T]) -> T:
        with jax.enable_x64(x64), jax.default_device(device):
            return jax.block_until_ready(job())

    pool = _pool(workers(), os.getpid())
    if len(jobs) > workers():
        return pool.map(run, jobs)
    # A core for each: the caller takes the first, which saves waking a thread for a short job.
    return chain((job() for job in jobs[:1]), pool.map(run, jobs[1:]))
