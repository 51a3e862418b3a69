"""The built-in problems, each with the settings that its paper or our experiments use."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np

from mqjax.envs import Acrobot, CartPole, FiniteMDP


@dataclass(frozen=True, eq=False)
class Problem:
    """An environment and its default settings; for a finite one, perhaps its own arrays too."""

    env: FiniteMDP | CartPole | Acrobot
    defaults: Mapping[str, Any]
    features: np.ndarray | None = None  # [S, A, K]
    distribution: np.ndarray | None = None  # [S, A]
    initial_weights: np.ndarray | None = None  # [K]

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the arrays that define the problem."""
        arrays: list[Any] = [self.features, self.distribution, self.initial_weights]
        if isinstance(env := self.env, FiniteMDP):
            arrays += [env.transitions, env.rewards, env.terminal, env.start]
        digest = hashlib.sha256(type(self.env).__name__.encode())
        for array in arrays:
            digest.update(repr(np.shape(array)).encode())
            digest.update(b"" if array is None else (np.asarray(array, "<f8") + 0).tobytes())
        return digest.hexdigest()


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


def cartpole() -> Problem:
    defaults = {"discount": 0.99, "learning_rate": 0.03, "steps": 200_000, "bins": 2}
    return Problem(CartPole(), defaults)


def acrobot() -> Problem:
    defaults = {"discount": 0.99, "learning_rate": 0.003, "steps": 800_000, "bins": 4}
    return Problem(Acrobot(), defaults)


BY_NAME: dict[str, Callable[[], Problem]] = {
    make.__name__.replace("_", "-"): cache(make)
    for make in (two_state, star, bias, no_solution, three_cycle, cartpole, acrobot)
}
