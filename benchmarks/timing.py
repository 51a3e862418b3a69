"""What the benchmarks share: taking turns, and printing a Markdown table."""

import math
import time

import jax

_SLOW_SECONDS = 2  # a call this long is timed only once
_TURN_SECONDS = 0.03


def best_times(calls, rounds):
    """The best seconds of each call, which has been made once before, as they take turns.

    A quick call is repeated in its turn, so that no time is that of waking up from the pause.
    """
    best = dict.fromkeys(calls, math.inf)
    for turn in range(rounds):
        for name, call in calls.items():
            if turn < 1 or best[name] < _SLOW_SECONDS:
                times = [seconds(call)]
                while sum(times) < _TURN_SECONDS:
                    times.append(seconds(call))
                best[name] = min(best[name], *times)
                time.sleep(0.02)  # let its threads stop spinning
    return best


def seconds(call):
    start = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start


def heading(*cells):
    row(*cells)
    print("|---" * len(cells) + "|")


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
