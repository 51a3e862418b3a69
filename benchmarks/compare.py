"""Time mqjax beside its peers: python benchmarks/compare.py [ROW ...]

Contestants take turns in one process, and the best time of each counts. Compilation is left
out. mqjax is timed through its public functions, with their checks and metrics.
"""

import argparse
import math
import sys
import time
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from peers import lanes_jax, plain_jax, scalar_numba
from peers.tasks import DISCOUNT, TASKS, sample_inputs

import mqjax as mq

PEERS = {"plain": plain_jax, "lanes": lanes_jax, "numba": scalar_numba}
STATES = {"cartpole": mq.envs.CartPoleState, "acrobot": mq.envs.AcrobotState}
SLOW_PEER_SECONDS = 2  # a call this long is timed only once


class Row(NamedTuple):
    problem: str
    bins: int
    depth: int
    roots: int = 0
    seeds: int = 0
    steps: int = 0

    @property
    def task(self):
        return TASKS[self.problem]._replace(bins=self.bins, width=min(1.0, self.bins / 4))

    @property
    def units(self):
        """Leaves for a row of targets, updates for one of training."""
        return self.roots * self.task.num_actions ** (self.depth - 1) or self.seeds * self.steps

    def __str__(self):
        size = f"{self.roots} roots" if self.roots else f"{self.seeds} seeds"
        return f"{self.task.env_id[:-3]}, {self.bins} bins, n = {self.depth}, {size}"


ROWS = {
    "T1": Row("cartpole", 2, 4, roots=16384),
    "T2": Row("cartpole", 2, 8, roots=4096),
    "T3": Row("cartpole", 4, 4, roots=16384),
    "T4": Row("acrobot", 4, 4, roots=512),
    "L1": Row("cartpole", 2, 4, seeds=256, steps=5000),
    "L2": Row("cartpole", 2, 1, seeds=256, steps=5000),
    "L3": Row("cartpole", 2, 4, seeds=5, steps=50_000),
    "L4": Row("acrobot", 4, 4, seeds=16, steps=1000),
    "L5": Row("acrobot", 4, 1, seeds=16, steps=5000),
}


def target_calls(row, peers):
    inputs = states, actions, weights = sample_inputs(row.task, row.roots)
    env = mq.envs.make(row.task.env_id)
    q = mq.LinearQ(mq.features.Gaussian(env.low, env.high, row.bins), jnp.array(weights))
    arguments = (
        jax.random.key(0),
        env,
        q,
        STATES[row.problem](*jnp.array(states.T)),
        jnp.array(actions),
    )
    calls = {name: PEERS[name].make_targets(row.task, row.depth, *inputs) for name in peers}
    return calls | {
        "mqjax": lambda: mq.build_targets(*arguments, depth=row.depth, discount=DISCOUNT)
    }


def training_calls(row, peers):
    settings = {name: getattr(row, name) for name in ("problem", "bins", "depth", "steps")}
    experiment = mq.experiment(settings | {"log_points": 20})
    keys = jax.random.split(jax.random.key(0), row.seeds)
    size = row.depth, row.seeds, row.steps
    calls = {name: PEERS[name].make_train(row.task, *size) for name in peers}
    return calls | {"mqjax": lambda: mq.train(keys, experiment).q.weights}


def race(row, peers, rounds):
    """Nanoseconds per unit of work, by contestant."""
    calls = (target_calls if row.roots else training_calls)(row, peers)
    results = {name: np.asarray(call()) for name, call in calls.items()}
    if row.roots:
        for name, result in results.items():
            # Rounding can tip a rare leaf over the edge of termination.
            agreement = np.isclose(result, results["mqjax"], atol=1e-3).mean()
            assert agreement > 0.999, f"{name} agrees on only {agreement:.2%} of the targets"
    best = dict.fromkeys(calls, math.inf)
    for turn in range(rounds):
        for name, call in calls.items():
            if turn < 1 or best[name] < SLOW_PEER_SECONDS:
                start = time.perf_counter()
                jax.block_until_ready(call())
                best[name] = min(best[name], time.perf_counter() - start)
                time.sleep(0.02)  # let its threads stop spinning
    return {name: 1e9 * seconds / row.units for name, seconds in best.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=", ".join(ROWS))
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    options = parser.parse_args()
    if unknown := set(options.rows) - ROWS.keys():
        parser.error(f"no row named {', '.join(unknown)}; use {', '.join(ROWS)}")
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}", file=sys.stderr)
    print("| Row | Work | Unit | mqjax | " + " | ".join(options.peers) + " |")
    print("|---" * (4 + len(options.peers)) + "|")
    for name in options.rows or ROWS:
        row = ROWS[name]
        times = race(row, options.peers, options.rounds)
        peers = (
            f"{times[peer]:,.0f} ({times[peer] / times['mqjax']:.1f}×)" for peer in options.peers
        )
        cells = (
            name,
            str(row),
            "ns/leaf" if row.roots else "ns/update",
            f"{times['mqjax']:,.1f}",
            *peers,
        )
        print("| " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    main()
