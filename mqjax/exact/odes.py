"""The mean ODE of learning, and the comparison systems of Regularized Q-learning.

Time is α · steps. With M(Π) = −C − ηI + γ X'DP Π X, and x = w − w_η:

    mean    dx/dt = M(Π_{Xw}) x + γ X'DP (Π_{Xw} − Π_η) q_η
    upper   du/dt = M(Π_{Xu}) u
    lower   dl/dt = M(Π_η) l
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.integrate import solve_ivp

from mqjax._util import checks
from mqjax._util.refusal import Refusal
from mqjax.exact.fixed_points import fixed_point
from mqjax.exact.model import LinearProblem, check_eta, dense
from mqjax.exact.newton import slope


class ComparisonSystems(NamedTuple):
    """Distances from w_η, each [times, K]."""

    lower: np.ndarray
    mean: np.ndarray
    upper: np.ndarray


def mean_ode(
    model: LinearProblem, times: Any, depth: int = 1, eta: float = 0.0, start: Any = None
) -> np.ndarray:
    """The weights at each time, under the exact target, from `start` or the initial weights."""
    eta = check_eta(eta)

    def velocity(weights: np.ndarray) -> np.ndarray:
        target = model.zeroed(model.bellman(model.q(weights), depth)).ravel()
        return model.XD @ target - model.C @ weights - eta * weights

    return _integrate(velocity, _start(model, start), times)


def comparison_systems(
    model: LinearProblem, times: Any, eta: float, start: Any = None
) -> ComparisonSystems:
    """The three systems at depth 1, all from the weights `start`."""
    point = fixed_point(model, 1, eta)
    if point.weights is None or point.q is None:
        raise Refusal(f"eta={eta!r} has no fixed point to compare with ({point.status}). Raise it.")
    at_rest, offset = slope(model, [point.q.argmax(1)]), _start(model, start) - point.weights

    def lower(x: np.ndarray) -> np.ndarray:
        return at_rest @ x - model.C @ x - eta * x

    def upper(x: np.ndarray) -> np.ndarray:
        return model.discount * (model.XDP @ model.q(x).max(1)) - model.C @ x - eta * x

    mean = mean_ode(model, times, 1, eta, start) - point.weights
    return ComparisonSystems(
        _integrate(lower, offset, times), mean, _integrate(upper, offset, times)
    )


def ordering_holds(model: LinearProblem) -> bool:
    """Whether lower ≤ mean ≤ upper must last: X ≥ 0, and no M(Π) is negative off the diagonal."""
    features = dense(model.X)
    by_state = np.where(model.legal[..., None], features.reshape(*model.shape, -1), np.inf).min(1)
    least = model.discount * (model.XDP @ by_state) - dense(model.C)
    np.fill_diagonal(least, 0)
    return bool(features.min() >= 0 and least.min() >= -1e-12 * model.spectrum[0].max())


def _start(model: LinearProblem, start: Any) -> np.ndarray:
    weights = checks.finite_array("start", model.initial_weights if start is None else start)
    checks.shape("start", weights, K=model.initial_weights.shape)
    return weights


def _integrate(
    velocity: Callable[[np.ndarray], np.ndarray], start: np.ndarray, times: Any
) -> np.ndarray:
    times = checks.finite_array("times", times)
    if (
        times.ndim != 1
        or not times.size
        or times[0] < 0
        or times[-1] == 0
        or (np.diff(times) <= 0).any()
    ):
        raise Refusal("times are not increasing from 0 or later. Use np.linspace(0, 10, 100), say.")
    return solve_ivp(
        lambda _, x: velocity(x), (0, times[-1]), start, t_eval=times, rtol=1e-9, atol=1e-12
    ).y.T
