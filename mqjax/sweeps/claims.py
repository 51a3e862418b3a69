"""Locks by which processes that share a folder keep out of each other's chunks.

They only save work: a chunk that is trained twice is stored twice, and served once.
"""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

POLL_SECONDS = 0.5


@contextmanager
def claim(path: Path) -> Iterator[bool]:
    """Yield whether the work is ours, without waiting. The claim ends with the process."""
    with ExitStack() as stack:
        ours = True
        try:
            # A soft lock is a mere file, which would outlive a process that is killed.
            stack.enter_context(FileLock(path, blocking=False, fallback_to_soft=False))
        except Timeout:
            ours = False
        except OSError:  # this file system has no locks, so nobody holds one
            pass
        if ours:
            stack.callback(_remove, path)
        yield ours


@contextmanager
def waiting_for(path: Path) -> Iterator[None]:
    """`claim`, once nobody else holds it."""
    while True:
        with claim(path) as ours:
            if ours:
                yield
                return
        time.sleep(POLL_SECONDS)


def _remove(path: Path) -> None:
    with suppress(OSError):  # Windows removes no file that is open
        path.unlink()
