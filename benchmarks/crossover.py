"""How many runs make a GPU faster than the CPU: python benchmarks/crossover.py [PROBLEM ...]

Each count of seeds is timed on both, without compilation, beside the place that mqjax would choose.
"""

import sys
from functools import partial

import jax
import timing

import mqjax as mq

WORK = {  # steps, and counts of seeds on both sides of the modelled crossover
    "cartpole": (2000, [256, 1024, 4096]),
    "acrobot": (200, [4, 16, 64]),
}


def seconds_on(device, settings):
    keys = jax.random.split(jax.random.key(0), settings["seeds"])
    with jax.default_device(device):
        train = partial(mq.train, keys, mq.experiment(settings))
        return min(timing.seconds(train) for _ in range(3))  # the first compiles


def main():
    timing.heading("Problem, n = 4", "Seeds", "CPU, ms", f"{jax.default_backend()}, ms", "Chosen")
    for problem in sys.argv[1:] or WORK:
        steps, counts = WORK[problem]
        for seeds in counts:
            settings = {"problem": problem, "depth": 4, "steps": steps, "seeds": seeds}
            times = (seconds_on(device, settings) for device in ("cpu", jax.default_backend()))
            chosen = mq.plan(settings).tasks[0].group.slots[0].platform
            timing.row(problem, seeds, *(f"{1e3 * time:.0f}" for time in times), chosen)


if __name__ == "__main__":
    main()
