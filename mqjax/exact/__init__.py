"""Exact answers for finite problems, in float64: whether learning converges, and to what."""

from mqjax.exact.analysis import analyze
from mqjax.exact.fixed_points import FixedPoint, fixed_point, smallest_stable_eta
from mqjax.exact.guarantees import depths, error_bound, eta_thresholds, proof_of_convergence
from mqjax.exact.model import LinearProblem, model
from mqjax.exact.odes import comparison_systems, mean_ode, ordering_holds
from mqjax.exact.sampled import bias_bound, sampled_limit, target_moments

__all__ = [
    "FixedPoint",
    "LinearProblem",
    "analyze",
    "bias_bound",
    "comparison_systems",
    "depths",
    "error_bound",
    "eta_thresholds",
    "fixed_point",
    "mean_ode",
    "model",
    "ordering_holds",
    "proof_of_convergence",
    "sampled_limit",
    "smallest_stable_eta",
    "target_moments",
]
