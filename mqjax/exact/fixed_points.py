"""The fixed points of Proj_η Hⁿ: where learning stops if the target is exact."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from mqjax.exact import guarantees
from mqjax.exact.model import SMALL, LinearProblem, check_eta
from mqjax.exact.newton import Equation
from mqjax.exact.stability import growth_rate
from mqjax.lookahead.shape import Lookahead

_MOST_PIECES = 4096
_RANDOM_STARTS = 8


class FixedPoint(NamedTuple):
    """The stable solution nearest q*, failing that any solution, or the lack of one.

    `status` is "unique" or "none exists" only where that is proved. "found" leaves open whether
    there are others, and "none found" whether there is any. `stable` is local and may be unknown,
    as it is at a rate of 0. `proof` says why learning converges from every start, where it
    provably does.
    """

    depth: int
    eta: float
    status: Literal["unique", "several", "found", "none exists", "none found"]
    weights: np.ndarray | None = None
    q: np.ndarray | None = None
    error: float | None = None
    bound: float | None = None
    stable: bool | None = None
    rate: float | None = None
    proof: str | None = None


def fixed_point(model: LinearProblem, depth: int = 1, eta: float = 0.0) -> FixedPoint:
    equation = Equation(model, Lookahead(depth).depth, check_eta(eta))
    proof = guarantees.proof_of_convergence(model, depth, eta)
    unique = proof is not None or guarantees.contracts(model, depth, eta)
    points: list[FixedPoint] = []

    def note(weights: np.ndarray) -> None:
        q = model.q(weights)
        q[abs(q) < 1e-13 * model.scale] = 0
        gaps = (abs(model.zeroed(q) - model.zeroed(p.q)) for p in points if p.q is not None)
        if not any((gap <= 1e-7 * model.sizes(q)).all() for gap in gaps):
            rate = growth_rate(model, q, depth, eta, cheap=proof is not None)
            stable = True if proof else rate < 0 if rate else None
            bound = guarantees.error_bound(model, depth, eta)
            points.append(
                FixedPoint(
                    depth, eta, "found", weights, q, model.error(q), bound, stable, rate, proof
                )
            )

    complete = False
    if not unique and equation.pieces() <= _MOST_PIECES:
        solutions, complete = equation.search_all()
        for weights in solutions:
            note(weights)
    for start in () if complete else _starts(equation):
        if (solution := equation.newton(start)) is not None:
            note(solution)
        if points and (unique or (model.shape[0] > SMALL and points[-1].stable is not False)):
            break

    if not points:
        return FixedPoint(depth, eta, "none exists" if complete else "none found", proof=proof)
    best = min(points, key=lambda point: (not point.stable, point.error))
    if len(points) > 1:
        return best._replace(status="several")
    return best._replace(status="unique") if unique or complete else best


def smallest_stable_eta(model: LinearProblem, depth: int = 1) -> float:
    """The η at which a stable fixed point first appears, on the way up from 0, to 4 digits or so.

    Stability need not be monotone in η; a stable stretch shorter than a factor of 2 can be missed.
    """

    def is_stable(eta: float) -> bool:
        return bool(fixed_point(model, depth, eta).stable)

    plain = fixed_point(model, depth)
    if plain.stable or plain.rate == 0:  # any η tips a rate of 0
        return 0.0
    low, high = 0.0, 1.001 * guarantees.eta_thresholds(model)["S1"]  # which is stable by proof
    for eta in high / 2.0 ** np.arange(12, 0, -1):
        if is_stable(eta):
            high = eta
            break
        low = eta
    for _ in range(12):
        middle = (low + high) / 2
        low, high = (low, middle) if is_stable(middle) else (middle, high)
    return float(high)


def _starts(equation: Equation) -> Iterator[np.ndarray]:
    model, rng = equation.model, np.random.default_rng(0)
    yield (near := model.fit(model.optimal_q, equation.eta))
    yield model.fit(-model.optimal_q, equation.eta)
    yield equation.relax(near, steps=50)
    size = 3 * abs(model.zeroed(model.optimal_q)).max() or 1
    for _ in range(_RANDOM_STARTS if model.shape[0] <= SMALL else 0):
        q = np.zeros(model.shape)
        q.flat[model.counted] = size * rng.normal(size=model.counted.sum())
        yield model.fit(q, equation.eta)
