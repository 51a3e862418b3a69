"""What can be proved about a problem. docs/analysis.md gives the arguments."""

import math

import numpy as np

from mqjax.exact.model import LinearProblem, check_eta

_MARGIN = 1 - 1e-12  # a factor that is 1 up to rounding proves nothing


def depths(model: LinearProblem) -> dict[str, int | None]:
    """The smallest n with constant · γⁿ < 1, for each of L, κ and λ.

    From the first, the fixed point exists and is unique. Only the others make learning converge.
    None where no depth will do, as at a discount of 1.
    """

    def smallest(constant: float) -> int | None:
        if constant * model.discount < _MARGIN:
            return 1
        if model.discount == 1:
            return None
        return math.floor(math.log(_MARGIN / constant) / math.log(model.discount)) + 1

    constants = model.projection_norm(0.0), model.kappa, model.paper_constant
    return dict(zip(("contraction", "certified", "paper"), map(smallest, constants), strict=True))


def eta_thresholds(model: LinearProblem) -> dict[str, float]:
    """Regularized Q-learning converges if η is above 0 and above either one."""
    gamma, inflow = model.discount, np.repeat(model.mu @ model.P, model.shape[1]) * model.live
    with np.errstate(divide="ignore"):  # a pair that is reached and never sampled makes S2 infinite
        pressure = (gamma * inflow[inflow > 0] / (2 * model.mu[inflow > 0])).max(initial=0)
    return {
        "S1": float(
            gamma * _row_sums(model.XD).max() * _row_sums(model.X).max() + _row_sums(model.C).max()
        ),
        "S2": float(model.spectrum[0].max() * (pressure - (2 - gamma) / 2)),
    }


def contracts(model: LinearProblem, depth: int, eta: float) -> bool:
    """Whether Proj_η Hⁿ is a contraction."""
    reach = model.discount**depth
    # The first slab of a large projection usually settles it.
    return (
        next(model.projection_row_sums(eta)) * reach < _MARGIN
        and model.projection_norm(eta) * reach < _MARGIN
    )


def error_bound(model: LinearProblem, depth: int = 1, eta: float = 0.0) -> float | None:
    """A bound on the fixed point's distance from q*, where Proj_η Hⁿ contracts."""
    if not contracts(model, depth, eta):
        return None
    best = model.error(model.q(model.fit(model.optimal_q, eta)))
    return best / (1 - model.projection_norm(eta) * model.discount**depth)


def proof_of_convergence(model: LinearProblem, depth: int = 1, eta: float = 0.0) -> str | None:
    """Why learning with decaying steps converges from any start, at any breadth; or None."""
    reach, eta = model.discount**depth, check_eta(eta)
    if model.kappa * reach < _MARGIN:
        return "κγⁿ < 1"
    own = model.C.diagonal()
    rest = _row_sums(model.C) - own + reach * _row_sums(model.XD) * _row_sums(model.X).max()
    if (rest < _MARGIN * (own + eta))[own > 0].all():
        return "max-norm contraction"
    if eta * _MARGIN > max(model.kappa * reach - 1, 0) * model.spectrum[0].max():
        return "η > (κγⁿ − 1) λ_max(C)"
    if depth == 1 and eta * _MARGIN > max(eta_thresholds(model)["S2"], 0):
        return "η > S2"
    return None


def _row_sums(matrix: np.ndarray) -> np.ndarray:
    return abs(matrix).sum(1)
