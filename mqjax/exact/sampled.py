"""The sampled target: its moments, and the biased limit q_{n,m} to which it leads."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from scipy import optimize

from mqjax.exact import atoms, guarantees
from mqjax.exact.atoms import Atoms
from mqjax.exact.fixed_points import fixed_point
from mqjax.exact.model import LinearProblem
from mqjax.exact.newton import Equation
from mqjax.features import Tabular
from mqjax.lookahead.shape import Lookahead
from mqjax.lookahead.targets import build_targets
from mqjax.q.linear import LinearQ

Method = Literal["exact", "binned", "sampled"]

_ATOM_WORK = 4e7  # pairs of atoms added in one evaluation
_MOST_ATOMS, _FEWEST_ATOMS = 1200, 200
_SAMPLED_CALLS = 2e7  # simulator calls in one evaluation
_REPLICATES = 8


class Moments(NamedTuple):
    """Of τ_n at every pair, as [S, A].

    "exact" enumerates the distribution. "binned" does too, but joins close values on the way,
    which moves the mean by about a millionth of the target's deviation. Only "sampled" has a
    standard error.
    """

    mean: np.ndarray
    variance: np.ndarray
    standard_error: np.ndarray
    method: Method


class Limit(NamedTuple):
    """Where the expected update is zero. `bound` is on its distance from the exact fixed point."""

    q: np.ndarray
    error: float
    standard_error: np.ndarray
    method: Method
    bound: float | None


def target_moments(
    model: LinearProblem, q: Any, depth: int, breadth: int = 1, seed: int = 0
) -> Moments:
    lookahead, q = Lookahead(depth, breadth), np.asarray(q, float)
    exact_mean, breadth = model.bellman(q, depth), lookahead.shape(model.env).draws
    if model.env.deterministic:
        return Moments(exact_mean, 0 * q, 0 * q, "exact")
    if bins := _affordable_atoms(model, depth, breadth):
        pairs = _distributions(model, q, depth, breadth, bins)
        mean, variance = np.reshape(
            [(one.mean, one.variance) for one in pairs], (*model.shape, 2)
        ).transpose(2, 0, 1)
        return Moments(
            mean, variance, 0 * q, "exact" if all(one.exact for one in pairs) else "binned"
        )

    draws = max(int(_SAMPLED_CALLS / lookahead.shape(model.env).nodes / q.size), 2)
    states, actions = np.indices(model.shape).reshape(2, -1).repeat(draws, axis=1)
    values = LinearQ(Tabular(len(q)), q.T)
    tree: dict[str, Any] = {"depth": depth, "breadth": breadth}
    targets = build_targets(
        jax.random.key(seed), model.env, values, states, actions, **tree, discount=model.discount
    )
    samples = np.asarray(targets, float).reshape(*model.shape, draws)
    variance = samples.var(-1, ddof=1)
    return Moments(samples.mean(-1), variance, np.sqrt(variance / draws), "sampled")


def can_be_biased(model: LinearProblem, depth: int) -> bool:
    """Bias comes from a max over several actions, each valued by random draws."""
    return depth > 1 and model.shape[1] > 1 and not model.env.deterministic


def bias_bound(model: LinearProblem, q: Any, depth: int, breadth: int = 1) -> float:
    """B, with 0 ≤ E τ_n − Hⁿq ≤ B. It shrinks as 1 / √m."""
    deviations = (
        np.sqrt(target_moments(model, q, j, breadth).variance.max()) for j in range(1, depth)
    )
    total = sum(model.discount ** (depth - j) * sigma for j, sigma in enumerate(deviations, 1))
    return float(np.sqrt((model.shape[1] - 1) / breadth) * total)


def sampled_limit(
    model: LinearProblem, depth: int, breadth: int = 1, eta: float = 0.0
) -> Limit | None:
    """q_{n,m}, sought from the fixed point of the exact target. None if none is found."""
    Lookahead(depth, breadth).check_size(model.env)
    point = fixed_point(model, depth, eta)
    if point.weights is None or point.q is None:
        return None
    if not can_be_biased(model, depth):
        return Limit(point.q, model.error(point.q), 0 * point.q, "exact", 0.0)

    sampled = not _affordable_atoms(model, depth, breadth)
    moments = partial(target_moments, model, depth=depth, breadth=breadth)
    equation = Equation(model, depth, eta)
    # Each replicate keeps its own draws throughout, so its equation is deterministic.
    solved = [
        _solve(equation, partial(moments, seed=seed), point.weights)
        for seed in range(_REPLICATES if sampled else 1)
    ]
    if len(found := [one for one in solved if one is not None]) < len(solved):
        return None
    tables = np.array([table for table, _ in found])
    q, spread = tables.mean(0), tables.std(0, ddof=int(sampled))
    bound = None
    if guarantees.contracts(model, depth, eta):
        norm = model.projection_norm(eta)
        bound = norm * bias_bound(model, q, depth, breadth) / (1 - norm * model.discount**depth)
    return Limit(q, model.error(q), spread / np.sqrt(len(tables)), found[0][1], bound)


def _solve(
    equation: Equation, moments: Callable[[np.ndarray], Moments], start: np.ndarray
) -> tuple[np.ndarray, Method] | None:
    """The bias changes slowly with q, so solve exactly with it held still, and repeat."""
    model, methods = equation.model, []

    def step(weights: np.ndarray) -> np.ndarray:
        found = moments(q := model.q(weights))
        methods.append(found.method)
        held = equation._replace(excess=found.mean - model.bellman(q, equation.depth))
        if (solution := held.newton(weights)) is None:
            solution = held.relax(weights, steps=50)
        return solution - weights

    first = start + step(start)
    precision = {"exact": 1e-10, "binned": 1e-6, "sampled": 1e-4}[methods[0]]
    try:
        tolerance = precision * (abs(first).max() or 1)
        with np.errstate(invalid="ignore"):  # SciPy's own first test divides ∞ by ∞
            weights = optimize.anderson(
                step, first, alpha=1, f_tol=tolerance, maxiter=40, line_search=None
            )
    except optimize.NoConvergence:
        return None
    return model.q(weights), methods[-1]


def _affordable_atoms(model: LinearProblem, depth: int, breadth: int) -> int:
    """The atoms that a distribution may keep, or 0 if there are too many pairs for this method."""
    if np.count_nonzero(model.env.transitions) * depth > 20_000:
        return 0
    additions = model.mu.size * max(depth - 2, 1) * 2 * (breadth - 1).bit_length()
    bins = min(int((_ATOM_WORK / max(additions, 1)) ** 0.5), _MOST_ATOMS)
    return bins if bins >= _FEWEST_ATOMS else 0


def _distributions(
    model: LinearProblem, q: np.ndarray, depth: int, breadth: int, bins: int
) -> list[Atoms]:
    """τ_n for each pair, level by level from the leaves."""
    env, (states, actions) = model.env, model.shape
    transitions, rewards = np.asarray(env.transitions, float), np.asarray(env.rewards, float)
    rewards = np.broadcast_to(rewards.reshape(states, actions, -1), transitions.shape)

    def backed_up(values: list[Atoms], pair: tuple[int, ...]) -> Atoms:
        reached = np.flatnonzero(transitions[pair])
        scales = model.discount * ~np.asarray(env.terminal)
        parts = [
            values[s]._replace(values=rewards[pair][s] + scales[s] * values[s].values)
            for s in reached
        ]
        return atoms.mixture(parts, transitions[pair][reached])

    values = [Atoms(np.array([best]), np.ones(1)) for best in q.max(1)]
    pairs = [backed_up(values, pair) for pair in np.ndindex(model.shape)]
    for _ in range(depth - 1):
        means = [atoms.average(one, breadth, bins) for one in pairs]
        values = [
            atoms.binned(atoms.maximum(means[s * actions : (s + 1) * actions]), 8 * bins)
            for s in range(states)
        ]
        pairs = [backed_up(values, pair) for pair in np.ndindex(model.shape)]
    return pairs
