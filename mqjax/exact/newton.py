"""Solve q = Proj_η Hⁿ q. With each level's greedy policy fixed, that is a linear system."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from mqjax.exact.model import LinearProblem, Matrix, dense

Policies = Sequence[np.ndarray]  # an action per state, for each level from the leaves up

_MOST_STEPS = 50


class Equation(NamedTuple):
    """w = fit(Hⁿ Xw + excess), where `excess` is 0 or the bias of the sampled target."""

    model: LinearProblem
    depth: int
    eta: float
    excess: np.ndarray | float = 0.0

    def holds(self, weights: np.ndarray) -> bool:
        return self._visit(weights)[0]

    def newton(self, weights: np.ndarray) -> np.ndarray | None:
        """Go from piece to piece. This finds unstable solutions too, but it can cycle."""
        seen = set()
        for _ in range(_MOST_STEPS):
            solved, policies = self._visit(weights)
            if solved:
                return weights
            if (key := np.array(policies).tobytes()) in seen:
                break
            seen.add(key)
            weights = self._solve(policies)[0]
        return None

    def relax(self, weights: np.ndarray, steps: int) -> np.ndarray:
        """Damped iteration, which heads for a stable solution where Newton's method cycles."""
        for _ in range(steps):
            if abs(weights).max() > 1e100:
                break
            weights = (weights + self._image(weights)[0]) / 2
        return weights

    def pieces(self) -> int:
        return math.prod(self.model.legal[self.model.reached].sum(1).tolist()) ** self.depth

    def search_all(self) -> tuple[list[np.ndarray], bool]:
        """Solve every piece. Also say whether that settles it: a singular piece may not."""
        states, choosing = self.model.shape[0], self.model.reached
        options = [np.flatnonzero(mask) for mask in self.model.legal[choosing]]
        solutions, settled = [], True
        for choice in itertools.product(*options, repeat=self.depth):
            policies = np.zeros((self.depth, states), int)
            policies[:, choosing] = np.reshape(choice, (self.depth, -1))
            weights, is_one_of_many = self._solve(list(policies))
            solutions += [weights] * self.holds(weights)
            settled &= not is_one_of_many
        return solutions, settled

    def _image(self, weights: np.ndarray) -> tuple[np.ndarray, Policies]:
        """The right-hand side, and the policies that it takes."""
        model = self.model
        levels = model.iterates(model.q(weights), self.depth - 1)
        return self._fit(levels[-1].max(1)), [level.argmax(1) for level in levels]

    def _fit(self, values: np.ndarray) -> np.ndarray:
        """The weights for targets r + excess + γ P values; X'DP spares a product with P."""
        model = self.model
        moments = model.XD @ (model.rewards + np.ravel(self.excess))
        return model.fit_moments(moments + model.discount * (model.XDP @ values), self.eta)

    def _visit(self, weights: np.ndarray) -> tuple[bool, Policies]:
        (image, policies), q = self._image(weights), self.model.q(weights)
        # Rounding in the projection grows with the condition number of C.
        values = self.model.spectrum[0]
        precision = min(max(1e-11, 1e-15 * values.max() / (values.min() + self.eta)), 1e-6)
        gaps = abs(self.model.zeroed(self.model.q(image - weights)))
        return bool((gaps <= precision * self.model.sizes(q)).all()), policies

    def _solve(self, policies: Policies) -> tuple[np.ndarray, bool]:
        """The solution of one piece, or its best attempt; and whether there are many."""
        model, states = self.model, self.model.shape[0]
        first, *later = _pairs_taken(model, policies)
        earned = np.zeros(states)
        for taken in later:
            earned = (model.rewards + model.discount * (model.P @ earned))[taken]
        constant = self._fit(earned)
        inverse, leaves = model.inverse(self.eta), model.X[first]
        if len(constant) <= states:
            return _fixed(inverse @ slope(model, policies), constant)
        # With more weights than states, solve for the values of the leaves.
        from_leaves = inverse @ _carried(model, later, None)
        values, many = _fixed(leaves @ from_leaves, leaves @ constant)
        return constant + from_leaves @ values, many


def slope(model: LinearProblem, policies: Policies) -> Matrix:
    """The derivative of X'D Hⁿ(Xw) by w, under these policies."""
    first, *later = _pairs_taken(model, policies)
    return _carried(model, later, model.X[first])


def _pairs_taken(model: LinearProblem, policies: Policies) -> list[np.ndarray]:
    """For each level, the row of X and of P that each state's action picks."""
    states, actions = model.shape
    return [np.arange(states) * actions + policy for policy in policies]


def _carried(model: LinearProblem, rows: list[np.ndarray], leaves: Matrix | None) -> Matrix:
    """γⁿ X'DP ⋯ P `leaves`, through the pairs that each level takes; None is the identity."""
    for taken in rows:
        leaves = model.P[taken] if leaves is None else model.P[taken] @ leaves
    return model.discount ** (len(rows) + 1) * (model.XDP if leaves is None else model.XDP @ leaves)


def _fixed(matrix: Matrix, constant: np.ndarray) -> tuple[np.ndarray, bool]:
    """x = matrix · x + constant."""
    system = np.eye(len(constant)) - dense(matrix)
    lu, pivots, _ = lapack.dgetrf(system)
    if abs(lu.diagonal()).min() > 1e-11 * max(abs(system).max(), 1):
        return lapack.dgetrs(lu, pivots, constant)[0], False
    system[abs(system) < 1e-11] = 0
    best = np.linalg.lstsq(system, constant, rcond=1e-11)[0]
    return best, bool(np.allclose(system @ best, constant, rtol=0, atol=1e-9 * abs(constant).max()))
