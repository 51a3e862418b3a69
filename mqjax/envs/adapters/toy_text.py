"""Gymnasium's toy-text environments, from their tables."""

from typing import Any

import numpy as np

from mqjax.envs.finite import FiniteMDP


def from_table(env: Any, time_limit: int | None) -> FiniteMDP:
    """The MDP of `env.P`, with gymnasium's state numbers.

    Gymnasium flags transitions as terminal, not states. Where a state is entered both ways
    (in Taxi), the flagged transitions go to one added absorbing state, the last.
    """
    rows = [(s, a, *outcome) for s in env.P for a in env.P[s] for outcome in env.P[s][a]]
    state, action, chance, after, reward, ends = map(np.array, zip(*rows, strict=True))
    start = np.append(env.initial_state_distrib, 0.0)
    numbers = np.arange(len(start))
    goes_on = np.isin(numbers, after[~ends]) | (start > 0)
    after = np.where(ends & goes_on[after], numbers[-1], after)
    size = max(len(env.P), after.max() + 1)

    # A successor can be listed twice, even with two rewards.
    transitions, paid = np.zeros((2, size, len(env.P[0]), size))
    np.add.at(transitions, (state, action, after), chance)
    np.add.at(paid, (state, action, after), chance * reward)
    is_certain = ((transitions > 0).sum(2) <= 1).all()
    rewards = paid.sum(2) if is_certain else paid / np.where(transitions > 0, transitions, 1)
    terminal = np.isin(numbers[:size], after[ends])
    return FiniteMDP(transitions, rewards, terminal, start[:size], time_limit)
