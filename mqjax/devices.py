"""Where compiled calls run, how many at once, and in how much memory."""

import os
from contextlib import AbstractContextManager
from itertools import cycle, islice
from typing import Any, TypeVar

import jax
import psutil

from mqjax.backend import is_tracing, on_cpu

T = TypeVar("T")


def choices() -> list[Any]:
    """Values for `jax.default_device`: the present one, and the CPU if the user left that open."""
    chosen = jax.default_device.value
    is_open = chosen is None and not is_tracing() and not on_cpu() and _allows_cpu()
    return [None, "cpu"] if is_open else [chosen]


def _allows_cpu() -> bool:
    return "cpu" in (jax.config.values["jax_platforms"] or "cpu").split(",")


def for_tiny_steps() -> AbstractContextManager[Any]:
    """A CPU takes a long chain of them about a hundred times faster."""
    return jax.default_device(choices()[-1])


def slots() -> tuple[Any, ...]:
    """A device for each compiled call to keep in flight. On CPU, each call takes one core."""
    chosen = jax.default_device.value
    devices = [chosen] if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)
    if is_tracing():
        return tuple(devices[:1])
    if not on_cpu():
        return tuple(devices)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return tuple(islice(cycle(devices), max(cores or 1, len(devices))))


def memory_budget(total: int | None) -> int:
    """Bytes for one call in flight: its share of `total`, or of half the memory that there is."""
    in_flight = slots()
    if total is not None:
        return total // len(in_flight)
    if not on_cpu():
        return in_flight[0].memory_stats()["bytes_limit"] // 2
    return psutil.virtual_memory().total // 2 // len(in_flight)


def to_device(arrays: T) -> T:
    """Copy to the default device without committing to it, so that results can go anywhere."""
    return jax.device_put(jax.device_get(arrays))
