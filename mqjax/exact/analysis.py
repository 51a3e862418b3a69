"""Everything known about a problem by depth and η, as plain data, ending in advice."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from mqjax.exact import guarantees
from mqjax.exact.advice import advise
from mqjax.exact.fixed_points import FixedPoint, fixed_point, smallest_stable_eta
from mqjax.exact.model import SMALL, LinearProblem, check_eta, model
from mqjax.exact.sampled import sampled_limit
from mqjax.lookahead.shape import Lookahead

DEPTHS, ETAS = range(1, 9), (0.01, 0.1, 0.5, 2.0, 6.0)


def analyze(
    problem: Any,
    depths: Sequence[int] = DEPTHS,
    etas: Sequence[float] | None = None,
    breadths: Sequence[int] = (),
    samplings: Sequence[str] = (),
) -> dict[str, Any]:
    """The content of `mqjax analyze --json`, for anything that `model` takes.

    Sampled limits are found if `breadths` or `samplings` is given. The other is then 1, or
    "independent".
    """
    depths = sorted({Lookahead(depth).depth for depth in depths})
    samplings = [samplings] if isinstance(samplings, str) else list(samplings)
    trees = [
        Lookahead(depth, breadth, sampling=sampling)
        for depth in depths
        for breadth in list(breadths) or [1] * bool(samplings)
        for sampling in samplings or ["independent"]
    ]
    asked, etas = etas is not None, sorted(set(map(check_eta, ETAS if etas is None else etas)))
    found = model(problem)
    for tree in trees:
        tree.check_size(found.env)
    by_depth = [fixed_point(found, depth) for depth in depths]
    by_eta = [fixed_point(found, 1, eta) for eta in etas]
    crossed = [n for n in depths if n > 1] if asked or found.shape[0] <= SMALL else []
    combined = [fixed_point(found, depth, eta) for depth in crossed for eta in etas if eta]
    least_eta = smallest_stable_eta(found)
    return _plain(
        {
            "assumptions": list(found.assumptions),
            "discount": found.discount,
            "optimal_q": found.optimal_q,
            "projected_optimal_q": found.project(found.optimal_q),
            "rank": len(found.spectrum[0]),
            "features": len(found.initial_weights),
            "depends_on_initial_weights": found.depends_on_initial_weights,
            "projection_norm": found.projection_norm(0.0),
            "kappa": found.kappa,
            "lambda": found.paper_constant,
            **{f"{name}_depth": depth for name, depth in guarantees.depths(found).items()},
            "eta_thresholds": guarantees.eta_thresholds(found),
            "smallest_stable_eta": least_eta,
            "fixed_points": [_entry(found, point) for point in by_depth],
            "rpbe": [_entry(found, point) for point in by_eta],
            "combined": [_entry(found, point) for point in combined],
            "sampled_limits": [_limit(found, tree) for tree in trees],
            "advice": advise(
                found,
                by_depth + [p for p in by_eta if p.eta or 1 not in depths] + combined,
                least_eta,
            ),
        }
    )


def _entry(found: LinearProblem, point: FixedPoint) -> dict[str, Any]:
    fields = {name: value for name, value in point._asdict().items() if name != "weights"}
    return fields | {"projection_norm": found.projection_norm(point.eta)}


def _limit(found: LinearProblem, tree: Lookahead) -> dict[str, Any]:
    limit = sampled_limit(found, tree.depth, tree.breadth, sampling=tree.sampling)
    return {"depth": tree.depth, "breadth": tree.breadth, "sampling": tree.sampling} | (
        limit._asdict() if limit else {"q": None}
    )


def _plain(value: Any) -> Any:
    """Lists and floats, with None for the infinity that JSON lacks."""
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(_plain, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
