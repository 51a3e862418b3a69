"""The built-in problems, each with the settings that its paper or our experiments use."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from mqjax import envs
from mqjax.config.problems.base import Problem
from mqjax.envs import FiniteMDP

IDS = {"cartpole": "CartPole-v1", "acrobot": "Acrobot-v1"}

_CONTROL = {"features": "gaussian", "discount": 0.99}
DEFAULTS_BY_ID: dict[str, dict[str, Any]] = {
    "CartPole-v1": _CONTROL | {"learning_rate": 0.03, "steps": 200_000, "bins": 2},
    "Acrobot-v1": _CONTROL | {"learning_rate": 0.003, "steps": 800_000, "bins": 4},
    "MountainCar-v0": {
        "learning_rate": 0.05,
        "steps": 1_000_000,
        "tilings": 16,
        "epsilon_fraction": 0.1,
    },
    "pgx/2048": {
        "features": "tuples",
        "source": "rollouts",
        "actors": 256,
        "horizon": 1,
        # Many actors share the weights of common tuples. In a large batch, their steps overshoot.
        "batch_size": 16,
        "learning_rate": 8.0,  # on the mean over the batch, so 0.5 for each pair
        "schedule": "linear",
        "discount": 1.0,
        "epsilon_fraction": 0.0,
        "epsilon_end": 0.0,
        "steps": 10_240_000,
    },
}

_DEFAULTS_BY_PRESET = {"pgx/2048": {"lookahead": {"breadth": 2}}}


def by_id(env_id: str, parameters: dict[str, Any]) -> Problem:
    env = envs.make(env_id, **parameters)
    if isinstance(env, FiniteMDP):
        steps = max(100_000, 1000 * env.num_states * env.num_actions)
        return Problem(env, {"discount": 0.95, "steps": steps})
    is_adapter = isinstance(env, envs.Gymnax | envs.Jumanji | envs.Pgx)
    identity = repr((env_id, parameters)) if is_adapter else ""
    defaults, by_preset = DEFAULTS_BY_ID.get(env_id, {}), _DEFAULTS_BY_PRESET.get(env_id, {})
    return Problem(env, defaults, identity=identity, preset_defaults=by_preset)


def two_state() -> Problem:
    """w → 2w (Tsitsiklis and Van Roy, 1996): one action, which leads to state 1."""
    return Problem(
        FiniteMDP(transitions=[[[0, 1]], [[0, 1]]], rewards=np.zeros((2, 1))),
        {"discount": 0.9, "learning_rate": 0.1, "steps": 5_000},
        features=np.array([[[1.0]], [[2.0]]]),
        initial_weights=np.ones(1),
    )


def star() -> Problem:
    """Baird's star (1995): action 0 leads to the hub, state 6, and action 1 to any other."""
    transitions = np.zeros((7, 2, 7))
    transitions[:, 0, 6], transitions[:, 1, :6] = 1, 1 / 6
    per_state = np.hstack([2 * np.eye(7), np.ones((7, 1))])
    per_state[6, 6:] = 1, 2
    initial_weights = np.ones(16)
    initial_weights[6] = 10
    return Problem(
        FiniteMDP(transitions, rewards=np.zeros((7, 2))),
        {"discount": 0.98, "learning_rate": 0.01, "steps": 200_000},
        features=np.einsum("ab,sk->sabk", np.eye(2), per_state).reshape(7, 2, 16),
        distribution=np.tile([1 / 49, 6 / 49], (7, 1)),
        initial_weights=initial_weights,
    )


def bias() -> Problem:
    """Actions that differ only by noise, which a max over sampled targets mistakes for value."""
    return Problem(
        FiniteMDP(transitions=np.full((2, 2, 2), 0.5), rewards=[[0, 0], [1, 1]]),
        {"discount": 0.9, "learning_rate": 0.1, "steps": 5_000},
    )


def close_call() -> Problem:
    """As `bias`, but action 1 pays a little more, which a choice among noisy draws often misses."""
    return Problem(FiniteMDP(bias().env.transitions, [[0, 0.3], [1, 1.3]]), bias().defaults)


def no_solution() -> Problem:
    """One state, on which Q-learning has no fixed point at all."""
    return Problem(
        FiniteMDP(transitions=np.ones((1, 2, 1)), rewards=np.ones((1, 2))),
        {"discount": 0.9, "learning_rate": 0.1, "steps": 10_000},
        features=np.array([[[1.0], [2.0]]]),
    )


def three_cycle() -> Problem:
    """A ring of three states, on which depths 2 and 5 diverge though depth 1 does not."""
    return Problem(
        FiniteMDP(transitions=np.roll(np.eye(3), 1, axis=1)[:, None], rewards=np.zeros((3, 1))),
        {"discount": 0.95, "learning_rate": 0.05, "steps": 20_000},
        features=np.array([[[1.0]], [[1.0]], [[2.0]]]),
        distribution=np.array([[0.8], [0.1], [0.1]]),
        initial_weights=np.ones(1),
    )


def inventory() -> Problem:
    """A shop that holds up to 20 units orders 0, 4, 8 or 12 each day, and meets Poisson demand.

    A unit costs 1 and sells for 3, an order costs 4 more, and a unit left overnight costs 0.2.
    """
    from scipy.stats import poisson

    stock, order, left = np.ix_(range(21), range(0, 13, 4), range(21))
    sold, demand = np.minimum(stock + order, 20) - left, poisson(5)
    transitions = np.where(left > 0, demand.pmf(sold), demand.sf(sold - 1))
    rewards = np.where(sold >= 0, 3 * sold - order - 4 * (order > 0) - 0.2 * left, 0)
    return Problem(
        FiniteMDP(transitions, rewards, time_limit=100),
        {"discount": 0.95, "learning_rate": 0.03, "steps": 100_000},
    )


BY_NAME: dict[str, Callable[[], Problem]] = {
    make.__name__.replace("_", "-"): cache(make)
    for make in (two_state, star, bias, close_call, no_solution, three_cycle, inventory)
}
