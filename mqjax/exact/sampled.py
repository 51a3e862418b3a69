"""The sampled target: its moments, and the biased limit q_{n,m} to which it leads."""

from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from scipy import optimize

from mqjax.exact import atoms, common_draws, guarantees
from mqjax.exact.atoms import Atoms, TooManyOutcomes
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
    standard error. At an illegal pair the mean is −inf, and the others are 0.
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
    model: LinearProblem,
    q: Any,
    depth: int,
    breadth: int = 1,
    seed: int = 0,
    sampling: str = "independent",
) -> Moments:
    tree = Lookahead(depth, breadth, sampling=sampling).effective(model.env)
    q = model.checked(q)
    try:
        return _enumerated(model, tree, q)
    except TooManyOutcomes:
        return _simulated(model, tree, seed, q)


def _enumerated(model: LinearProblem, tree: Lookahead, q: np.ndarray) -> Moments:
    zero, exact = np.zeros(model.shape), True
    if model.env.deterministic:
        mean, variance = model.bellman(q, tree.depth), zero
    elif tree.sampling != "independent":
        mean, variance = common_draws.moments(model, tree, q)
    elif bins := _affordable_atoms(model, tree.depth, tree.breadth):
        mean, variance = zero.copy(), zero.copy()
        for pair, one in _distributions(model, q, tree.depth, tree.breadth, bins).items():
            mean[pair], variance[pair], exact = one.mean, one.variance, exact and one.exact
    else:
        raise TooManyOutcomes
    return Moments(model.masked(mean), variance, zero, "exact" if exact else "binned")


def _simulated(model: LinearProblem, tree: Lookahead, seed: int, q: np.ndarray) -> Moments:
    pairs = np.argwhere(model.legal)
    draws = max(int(_SAMPLED_CALLS / tree.shape(model.env).nodes / len(pairs)), 2)
    states, actions = pairs.T.repeat(draws, axis=1)
    values = LinearQ(Tabular(len(q)), model.zeroed(q).T)
    settings: dict[str, Any] = asdict(tree) | {"discount": model.discount}
    targets = build_targets(jax.random.key(seed), model.env, values, states, actions, **settings)
    samples = np.asarray(targets, float).reshape(-1, draws)
    mean, variance = np.zeros((2, *model.shape))
    mean[model.legal], variance[model.legal] = samples.mean(1), samples.var(1, ddof=1)
    return Moments(model.masked(mean), variance, np.sqrt(variance / draws), "sampled")


def can_be_biased(model: LinearProblem, depth: int) -> bool:
    """Bias comes from a max over several actions, each valued by random draws."""
    return depth > 1 and model.most_actions > 1 and not model.env.deterministic


def bias_bound(
    model: LinearProblem, q: Any, depth: int, breadth: int = 1, sampling: str = "independent"
) -> float:
    """B, with 0 ≤ E τ_n − Hⁿq ≤ B. It shrinks as 1 / √m.

    It holds for every sampling and discount: it lets the actions' means depend on each other in
    any way, and strata never add to the variance of a mean.
    """
    tree = Lookahead(depth, breadth, sampling=sampling)
    total = 0.0
    for j in range(1, tree.depth):
        variance = target_moments(model, q, j, breadth, sampling=sampling).variance
        total += model.discount ** (depth - j) * np.sqrt(variance.max())
    return float(np.sqrt((model.most_actions - 1) / breadth) * total)


def sampled_limit(
    model: LinearProblem,
    depth: int,
    breadth: int = 1,
    eta: float = 0.0,
    sampling: str = "independent",
) -> Limit | None:
    """q_{n,m}, sought from the fixed point of the exact target. None if none is found.

    Also None if that point is neutral: there is then a continuum of limits, and none to single out.
    """
    (tree := Lookahead(depth, breadth, sampling=sampling).effective(model.env)).check_size(
        model.env
    )
    point = fixed_point(model, depth, eta)
    if point.weights is None or point.q is None:
        return None
    if not can_be_biased(model, depth):
        return Limit(point.q, model.error(point.q), np.zeros(model.shape), "exact", 0.0)
    if point.rate == 0:
        return None

    equation = Equation(model, depth, eta)
    try:
        solved = [_solve(equation, partial(_enumerated, model, tree), point.weights)]
    except TooManyOutcomes:
        solved = []
        # Each replicate keeps its own draws throughout, so its equation is deterministic.
        while len(solved) < _REPLICATES and all(solved):
            moments = partial(_simulated, model, tree, len(solved))
            solved.append(_solve(equation, moments, point.weights))
    if len(found := [one for one in solved if one is not None]) < len(solved):
        return None
    tables = model.zeroed(np.array([table for table, _ in found]))
    q, spread = model.masked(tables.mean(0)), tables.std(0, ddof=int(len(tables) > 1))
    bound = None
    if guarantees.contracts(model, depth, eta):
        norm, bias = model.projection_norm(eta), bias_bound(model, q, depth, breadth, sampling)
        bound = norm * bias / (1 - norm * model.discount**depth)
    return Limit(q, model.error(q), spread / np.sqrt(len(tables)), found[0][1], bound)


def _solve(
    equation: Equation, moments: Callable[[np.ndarray], Moments], start: np.ndarray
) -> tuple[np.ndarray, Method] | None:
    """The bias changes slowly with q, so solve exactly with it held still, and repeat."""
    model, methods = equation.model, []

    def step(weights: np.ndarray) -> np.ndarray:
        found = moments(q := model.q(weights))
        methods.append(found.method)
        exact = model.bellman(q, equation.depth)
        held = equation._replace(excess=model.zeroed(found.mean) - model.zeroed(exact))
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
    if np.count_nonzero(model.env.transitions[model.legal]) * depth > 20_000:
        return 0
    additions = int(model.legal.sum()) * max(depth - 2, 1) * 2 * (breadth - 1).bit_length()
    bins = min(int((_ATOM_WORK / max(additions, 1)) ** 0.5), _MOST_ATOMS)
    return bins if bins >= _FEWEST_ATOMS else 0


def _distributions(
    model: LinearProblem, q: np.ndarray, depth: int, breadth: int, bins: int
) -> dict[tuple[int, int], Atoms]:
    """τ_n for each legal pair under independent draws, level by level from the leaves."""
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

    legal = [[(s, int(a)) for a in np.flatnonzero(mask)] for s, mask in enumerate(model.legal)]
    values = [Atoms(np.array([best]), np.ones(1)) for best in q.max(1)]
    for _ in range(depth - 1):
        means = (
            [atoms.average(backed_up(values, pair), breadth, bins) for pair in own] for own in legal
        )
        values = [atoms.binned(atoms.maximum(own), 8 * bins) for own in means]
    return {pair: backed_up(values, pair) for own in legal for pair in own}
