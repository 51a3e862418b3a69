"""The target's distribution under common or stratified draws, by enumeration.

All nodes with the same draw indices above them meet the same uniforms, whatever their state. So
a level's values are one random vector over the states, and m independent copies of the level
below make the next.
"""

from typing import NamedTuple

import numpy as np

from mqjax.exact.atoms import TooManyOutcomes
from mqjax.exact.model import LinearProblem
from mqjax.lookahead.shape import Lookahead

_MOST_NUMBERS = 4e6  # formed in one evaluation


class Outcomes(NamedTuple):
    """A random vector: a row for each of its values, with their probabilities."""

    rows: np.ndarray
    weights: np.ndarray


def moments(model: LinearProblem, tree: Lookahead, q: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and variance of τ_n, as [S, A]; 0 at pairs that are not live."""
    env, live = model.env, model.live.reshape(model.shape)
    transitions = np.asarray(env.transitions, float)[live]
    rewards = np.asarray(env.rewards, float)[live].reshape(len(transitions), -1)
    rewards = np.broadcast_to(rewards, transitions.shape)
    scales = model.discount * ~np.asarray(env.terminal)

    levels = _Levels(live, transitions, rewards, scales, tree)
    values = Outcomes(q.max(1)[None], np.ones(1))
    for _ in range(tree.depth - 1):
        values = levels.above(values)

    # The root's own step is a plain draw, which shares nothing with the tree below it.
    centre = values.weights @ values.rows
    spread = values.weights @ (values.rows - centre) ** 2
    returns = rewards + scales * centre
    mean, variance = np.zeros((2, *model.shape))
    mean[live] = (transitions * returns).sum(1)
    variance[live] = (transitions * ((returns - mean[live, None]) ** 2 + scales**2 * spread)).sum(1)
    return mean, variance


class _Levels:
    """Tables have a row for each live pair. The work is counted, so as to give up in time."""

    def __init__(
        self,
        live: np.ndarray,
        transitions: np.ndarray,
        rewards: np.ndarray,
        scales: np.ndarray,
        tree: Lookahead,
    ) -> None:
        self.live, self.rewards, self.scales, self.tree = live, rewards, scales, tree
        self.cumulative, self.numbers = transitions.cumsum(1), 0
        self.cuts = np.unique(self.cumulative)

    def above(self, below: Outcomes) -> Outcomes:
        """Each state's best mean of m draws."""
        draws, stratified = self.tree.breadth, self.tree.sampling == "stratified"
        total = Outcomes(np.zeros((1, len(self.rewards))), np.ones(1))
        for j in range(draws):
            if stratified:
                one = self._draw(below, j / draws, (j + 1) / draws)
            elif j == 0:
                one = self._draw(below, 0, 1)
            self._spend(len(total.rows) * len(one.rows))
            total = _merged(total.rows[:, None] + one.rows, np.outer(total.weights, one.weights))
        states, firsts = np.unique(np.nonzero(self.live)[0], return_index=True)
        values = np.zeros((len(total.rows), len(self.live)))
        values[:, states] = np.maximum.reduceat(total.rows, firsts, axis=1) / draws
        return _merged(values, total.weights)

    def _draw(self, below: Outcomes, low: float, high: float) -> Outcomes:
        """Every pair's return from one uniform in [low, high), which matters only by its cell."""
        edges = np.r_[low, self.cuts[(self.cuts > low) & (self.cuts < high)], high]
        wide = (widths := np.diff(edges)) > 1e-12  # the others are one edge, rounded two ways
        middles = (edges[:-1] + widths / 2)[wide]
        self._spend(len(middles) * len(below.rows))
        after = np.array([np.searchsorted(row[:-1], middles, "right") for row in self.cumulative]).T
        paid = self.rewards[np.arange(len(self.rewards)), after]
        returns = paid + self.scales[after] * below.rows[:, after]
        return _merged(returns, np.outer(below.weights, widths[wide] / widths[wide].sum()))

    def _spend(self, rows: int) -> None:
        self.numbers += rows * len(self.rewards)
        if self.numbers > _MOST_NUMBERS:
            raise TooManyOutcomes


def _merged(rows: np.ndarray, weights: np.ndarray) -> Outcomes:
    """Join rows that differ only by rounding."""
    rows = rows.reshape(weights.size, -1)
    units = 1e-12 * abs(rows).max(0)
    keys = np.ascontiguousarray(np.rint(rows / np.where(units > 0, units, 1)), np.int64)
    whole = keys.view(f"V{keys[0].nbytes}").ravel()
    _, firsts, groups = np.unique(whole, return_index=True, return_inverse=True)
    return Outcomes(rows[firsts], np.bincount(groups, weights.ravel()))
