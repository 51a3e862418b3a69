"""What a large sweep spends outside compiled code: python benchmarks/sweep_overhead.py

10,000 runs of star are trained, resumed and loaded. Then the same is done at a tenth of the
steps, in a fresh process, to compare peak memory.
"""

import multiprocessing
import resource
import tempfile
import time

import jax
import numpy as np

import mqjax as mq
from mqjax._xla import devices
from mqjax._xla.compiled import Compiled
from mqjax.training import runner

SETTINGS = {"problem": "star", "learning_rate": np.geomspace(1e-3, 0.1, 20), "seeds": 500}


def covered(spans):
    """The time for which at least one span was open."""
    total, reached = 0, 0
    for start, end in sorted(spans):
        total, reached = total + max(end - max(start, reached), 0), max(reached, end)
    return total


def measure(steps):
    spans = []

    def timed(compiled):
        def call(*arguments):
            start = time.perf_counter()
            result = jax.block_until_ready(compiled(*arguments))
            spans.append((start, time.perf_counter()))
            return result

        return call

    Compiled.__call__ = timed(Compiled.__call__)
    runner.compile_side_by_side = timed(runner.compile_side_by_side)
    with tempfile.TemporaryDirectory() as out:
        marks = [time.perf_counter()]
        for stage in mq.sweep, mq.sweep, lambda _, out: mq.load(out):
            rows = len(stage(SETTINGS | {"steps": steps}, out))
            marks.append(time.perf_counter())
    total, cores = marks[-1] - marks[0], len(devices.slots())
    busy = sum(end - start for start, end in spans) / cores
    print(
        f"{steps:,} steps, {rows:,} rows: finish, resume, load = {np.diff(marks).round(2)} s\n"
        f"  with no core in compiled code or compilation: {1 - covered(spans) / total:.1%}\n"
        f"  averaged over {cores} cores: {1 - busy / total:.1%}\n"
        f"  peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MiB"
    )


if __name__ == "__main__":
    for steps in 200_000, 20_000:
        process = multiprocessing.get_context("spawn").Process(target=measure, args=(steps,))
        process.start()
        process.join()
