"""Time `mqjax analyze` on two large problems, as a user runs it: python benchmarks/analysis.py"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gymnasium
import numpy as np


def random_problem(states=2000, actions=4, features=100):
    rng = np.random.default_rng(0)
    return {
        "transitions": rng.dirichlet(np.full(states, 0.05), (states, actions)),
        "rewards": rng.random((states, actions)),
        "features": rng.random((states, actions, features)),
        "discount": 0.95,
    }


def taxi():
    """gymnasium's table, with one more state at which episodes end."""
    table = gymnasium.make("Taxi-v4").unwrapped.P
    end, actions = len(table), len(table[0])
    transitions, rewards = np.zeros((end + 1, actions, end + 1)), np.zeros((end + 1, actions))
    for state, action in np.ndindex(end, actions):
        for probability, after, reward, terminated in table[state][action]:
            transitions[state, action, end if terminated else after] += probability
            rewards[state, action] += probability * reward
    terminal = np.arange(end + 1) == end
    return {"transitions": transitions, "rewards": rewards, "terminal": terminal, "discount": 0.95}


with tempfile.TemporaryDirectory() as folder:
    for make in random_problem, taxi:
        path = Path(folder, f"{make.__name__}.npz")
        np.savez(path, **make())
        start = time.perf_counter()
        process = subprocess.Popen([sys.executable, "-m", "mqjax", "analyze", path])
        usage = os.wait4(process.pid, 0)[2]
        seconds = time.perf_counter() - start
        print(
            f"\n== {make.__name__}: {seconds:.1f} s, {usage.ru_maxrss / 2**20:.2f} GiB\n",
            flush=True,
        )
