"""What to run, in sentences. Deeper is never assumed to be safer: only what was checked counts."""

from mqjax.exact import guarantees
from mqjax.exact.fixed_points import FixedPoint
from mqjax.exact.model import SMALL, LinearProblem
from mqjax.exact.sampled import can_be_biased, sampled_limit
from mqjax.lookahead.shape import Lookahead

_QUICK_CALLS = 10**6  # for a tree at every pair, beyond which the bias is not worked out unasked


def advise(model: LinearProblem, points: list[FixedPoint], least_eta: float) -> list[str]:
    def cheapest(candidates: list[FixedPoint]) -> FixedPoint:
        return min(candidates, key=lambda point: (point.depth, point.error))

    stable, advice = [point for point in points if point.stable], []
    if stable:
        first = cheapest(stable)
        closest = min(stable, key=lambda point: (point.error, point.depth, point.eta))
        advice.append(f"Cheapest stable setting: {_describe(model, first)}")
        if closest.error != first.error:
            advice.append(f"Most accurate stable setting: {_describe(model, closest)}")
        proved = [point for point in stable if point.proof]
        if proved and not first.proof:
            advice.append(f"Cheapest with a proof: {_describe(model, cheapest(proved))}")
    else:
        advice.append("None of these settings is known to be stable.")
    if not any(point.proof for point in stable):
        threshold = max(min(guarantees.eta_thresholds(model).values()), 0)
        depth = guarantees.depths(model)["certified"]
        advice.append(
            f"Convergence is proved from depth {depth}, or with eta above {threshold:.4g}."
            if depth
            else f"Convergence is proved with eta above {threshold:.4g}, and by no depth alone."
        )
    if least_eta:
        advice.append(f"At depth 1, a stable fixed point first appears at eta ≈ {least_eta:.3g}.")

    plain = [point for point in points if not point.eta]
    shallowest = min((point.depth for point in plain if point.stable), default=float("inf"))
    if worse := [
        str(p.depth)
        for p in plain
        if p.depth > shallowest and (p.stable is False or p.status == "none exists")
    ]:
        advice.append(
            f"Deeper is not safer: depth {shallowest} is stable, but not {' or '.join(worse)}."
        )
    if any(point.rate == 0 for point in plain):
        advice.append(
            "At eta 0 some errors neither grow nor shrink, as on a cycle that pays nothing, so "
            "where learning ends depends on the start and on chance. Use a discount below 1."
        )
    if model.depends_on_initial_weights:
        advice.append(
            "Some features are never trained, so at eta 0 the limit depends on the initial "
            "weights; these figures use the problem's own. Sample every pair, or use eta > 0."
        )
    return advice


def _describe(model: LinearProblem, point: FixedPoint) -> str:
    calls = Lookahead(point.depth).shape(model.env).nodes
    text = f"depth {point.depth}, eta {point.eta:g}, with error {point.error:.4g}"
    if can_be_biased(model, point.depth):
        quick = calls * model.mu.size <= _QUICK_CALLS and model.shape[0] <= SMALL
        limit = sampled_limit(model, point.depth, 1, point.eta) if quick else None
        text += " at large breadth" + (f" and {limit.error:.4g} at breadth 1" if limit else "")
    grounds = (
        f"Convergence is proved ({point.proof})"
        if point.proof
        else "Stability is local, not proved"
    )
    return f"{text}. {grounds}."
