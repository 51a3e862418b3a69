"""Whether code is being traced, and how to read a constant when it is."""

from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import jax
from jax.extend import core


def is_tracing() -> bool:
    """Whether a caller's `jit`, `vmap`, `scan` or `grad` is under way."""
    return trace_state() != _top_level()


def trace_state() -> Any:
    """Equal only within the same level of `jit`, `vmap`, `scan` or `grad`."""
    return core.get_opaque_trace_state()


def outside_any_trace() -> AbstractContextManager[Any]:
    """Within it, operations on concrete arrays run at once, even inside a caller's `jit`."""
    return jax.core.eval_context()


@cache
def _top_level() -> Any:
    with outside_any_trace():
        return trace_state()
