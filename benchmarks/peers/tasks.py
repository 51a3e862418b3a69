"""The work that mqjax and every peer do."""

import math
from typing import NamedTuple

import numpy as np

DISCOUNT = 0.99
TIME_LIMIT = 500


class Task(NamedTuple):
    env_id: str
    high: tuple[float, ...]  # features cover [-high, high]
    num_actions: int
    learning_rate: float
    bins: int
    width: float  # standard deviation of a Gaussian, in cells


TASKS = {
    "cartpole": Task("CartPole-v1", (2.4, 3.0, 0.2095, 3.5), 2, 3e-2, 2, 0.5),
    "acrobot": Task("Acrobot-v1", (1, 1, 1, 1, 4 * math.pi, 9 * math.pi), 3, 3e-3, 4, 1.0),
}


def grid(task):
    """Cell centres [D, bins] and standard deviations [D]."""
    high = np.asarray(task.high)
    cell = 2 * high / task.bins
    centres = -high[:, None] + cell[:, None] * (np.arange(task.bins) + 0.5)
    return centres.astype(np.float32), (task.width * cell).astype(np.float32)


def sample_inputs(task, roots):
    """Root states [roots, 4], root actions [roots] and weights [A, bins**D]."""
    rng = np.random.default_rng(0)
    spread = (0.5, 0.5, 0.1, 0.5) if task.env_id == "CartPole-v1" else (1.5, 1.5, 2, 4)
    states = rng.uniform(-1, 1, (roots, 4)) * spread
    weights = rng.normal(size=(task.num_actions, task.bins ** len(task.high)))
    actions = rng.integers(task.num_actions, size=roots)
    return states.astype(np.float32), actions.astype(np.int32), weights.astype(np.float32)
