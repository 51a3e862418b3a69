"""The P, N and G6 rows of compare.py: training from rollouts, beside plain JAX.

Compilation is left out. On CPU each side trains one seed on each core. The peers are scripts, so
each of their seeds is a process that is kept to its core, which needs Linux.
"""

import json
import os
import subprocess
import sys
import time
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

import jax

import mqjax as mq

CORES = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
PQN_STEPS, BOARD_SECONDS = 40 * 4096, 6
TREE = {"depth": 2, "act_depth": 2, "learn_from": "all", "sampling": "common"}


class Row(NamedTuple):
    work: str
    settings: dict
    peer: list[str]
    leaves_over_peers: int = 1
    seeds_on_a_gpu: int = 0

    def __str__(self):
        return self.work


def pqn(game, depth=0):
    settings = {"problem": f"{game}-MinAtar", "preset": "pqn", "steps": PQN_STEPS}
    flags = [f"--game={game}", f"--steps={PQN_STEPS}", f"--depth={depth}", "--episodes=0"]
    work = f"PQN on {game}" + ", with a tree of depth 2" * bool(depth)
    return Row(work, settings | (TREE if depth else {}), ["pqn.py", *flags])


ROWS = {
    "P1": pqn("Breakout"),
    "P2": pqn("Asterix"),
    "P3": pqn("Breakout", depth=2),
    # The peer has breadth at the root only, and so half as many leaves.
    "N1": Row(
        "2048 with n-tuples, n = 2, m = 2, per 32 leaves",
        {"problem": "pgx/2048", "actors": 256, "batch_size": 256, "breadth": 2, "steps": 256 * 500}
        | TREE,
        ["ntuple_2048.py", "--depth=2", "--breadth=2", f"--seconds={BOARD_SECONDS}"],
        leaves_over_peers=2,
    ),
}
GPU_ROWS = {
    f"G6-{seeds}": pqn("Asterix")._replace(work=f"PQN on Asterix × {seeds}", seeds_on_a_gpu=seeds)
    for seeds in (1, 16)
}
HEADING = "Row", "Work", "mqjax, µs a step of each seed", "plain"


def ours(row):
    """Seconds for a step of one seed."""
    experiment = mq.experiment(row.settings | {"log_points": 5})
    keys = jax.random.split(jax.random.key(0), row.seeds_on_a_gpu or len(CORES))
    times = []
    for _ in range(2):  # the first call compiles
        start = time.perf_counter()
        with jax.default_device(jax.devices()[0]) if row.seeds_on_a_gpu else nullcontext():
            jax.block_until_ready(mq.train(keys, experiment))
        times.append(time.perf_counter() - start)
    return min(times) / experiment.steps / row.leaves_over_peers


def theirs(row):
    script, *flags = row.peer
    command = [sys.executable, Path(__file__).with_name("peers") / script, *flags]
    if row.seeds_on_a_gpu:  # the better of its two convolutions
        commands = ([*command, f"--seeds={row.seeds_on_a_gpu}", f"--conv={i}"] for i in (0, 1))
        return min(json.loads(subprocess.check_output(x))["seconds"] for x in commands) / PQN_STEPS
    children = [
        subprocess.Popen(
            ["taskset", "-c", str(core), *command, f"--seed={core}"], stdout=subprocess.PIPE
        )
        for core in CORES
    ]
    results = [json.loads(child.communicate()[0]) for child in children]
    each = [x.get("seconds", BOARD_SECONDS) / x.get("steps", PQN_STEPS) for x in results]
    return sum(each) / len(each)


def cells(row, rounds):
    """A call takes seconds, so there is one round."""
    mine, peer = ours(row), theirs(row)
    return f"{1e6 * mine:.1f}", f"{1e6 * peer:.1f} ({peer / mine:.2f}×)"
