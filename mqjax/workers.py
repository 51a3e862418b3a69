"""Threads that keep every core, or every accelerator, busy with compiled calls."""

import os
import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import closing
from functools import cache
from queue import SimpleQueue
from typing import Any, TypeVar

import jax

from mqjax import backend

T = TypeVar("T")


def run_short(jobs: Sequence[Callable[[], T]]) -> list[T]:
    """Run one quick job per core. The caller takes the first, which saves waking a thread."""
    # These settings are local to a thread, and the others need the caller's.
    x64, device = jax.enable_x64.value, jax.default_device.value

    def run(job: Callable[[], T]) -> T:
        with jax.enable_x64(x64), jax.default_device(device):
            return jax.block_until_ready(job())

    others = _resting_threads(os.getpid()).map(run, jobs[1:])
    return [jobs[0](), *others]


def run_long(jobs: Sequence[Generator[Any, None, T]]) -> list[T]:
    """Run jobs in order, each on a free device, and collect what they return.

    A job yields wherever it can stop. After Ctrl-C, or an error in any job, those under way are
    closed at their next yield, and this waits until they have tidied up.
    """
    slots, stop = backend.slots(), threading.Event()
    free: SimpleQueue[Any] = SimpleQueue()
    for device in slots:
        free.put(device)

    def drive(job: Generator[Any, None, T]) -> Any:
        device = free.get()
        try:
            with jax.default_device(device), closing(job):
                while not stop.is_set():
                    next(job)
        except StopIteration as end:
            return end.value
        finally:
            free.put(device)

    with ThreadPoolExecutor(len(slots), "mqjax") as pool:
        try:
            futures = [pool.submit(drive, job) for job in jobs]
            wait(futures, return_when=FIRST_EXCEPTION)
        finally:
            stop.set()
    return [future.result() for future in futures]


@cache
def _resting_threads(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), "mqjax")
