"""Threads that keep every core, or every accelerator, busy with compiled calls."""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing
from functools import cache
from typing import Any, TypeVar

import jax

T = TypeVar("T")
Slots = tuple[Any, ...]  # see `devices.slots`


def run_short(jobs: Sequence[Callable[[], T]]) -> list[T]:
    """Run one quick job per core. The caller takes the first, which saves waking a thread."""
    # These settings are local to a thread, and the others need the caller's.
    x64, device = jax.enable_x64.value, jax.default_device.value

    def run(job: Callable[[], T]) -> T:
        with jax.enable_x64(x64), jax.default_device(device):
            return jax.block_until_ready(job())

    others = _resting_threads(os.getpid()).map(run, jobs[1:])
    return [jobs[0](), *others]


def run_long(jobs: Sequence[tuple[Slots, Generator[Any, None, T]]]) -> list[T]:
    """Run jobs in order, each on a free one of its slots, and collect what they return.

    A job yields wherever it can stop. After Ctrl-C, or an error in any job, those under way are
    closed at their next yield, and this waits until they have tidied up.
    """
    stop = threading.Event()

    def drive(job: Generator[Any, None, T], free: deque[Any]) -> Any:
        device = free.pop()  # there are as many threads as slots
        try:
            with jax.default_device(device), closing(job):
                while not stop.is_set():
                    next(job)
        except StopIteration as end:
            return end.value
        finally:
            free.append(device)

    free = {slots: deque(slots) for slots, _ in jobs}
    with ExitStack() as stack:
        pools = {key: stack.enter_context(ThreadPoolExecutor(len(key), "mqjax")) for key in free}
        stack.callback(stop.set)
        futures = [pools[slots].submit(drive, job, free[slots]) for slots, job in jobs]
        wait(futures, return_when=FIRST_EXCEPTION)
    return [future.result() for future in futures]


@cache
def _resting_threads(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), "mqjax")
