"""What the exact analysis predicts for the runs in a table of results."""

from functools import lru_cache

import pandas as pd

from mqjax import exact, reports
from mqjax.assembly import assemble
from mqjax.configs import find_problem, resolve
from mqjax.lookahead import Lookahead
from mqjax.settings import Settings, parse

_MOST_STATES, _MOST_CALLS = 1000, 10**6  # beyond which a figure should not wait for the answer


def limit(config: pd.DataFrame, metric: str) -> float | None:
    """Where one config's `q_error` or `q_bias` would end with decaying steps.

    None unless the rule is Q-learning's, pairs come from μ, and a stable limit is found.
    """
    row = config.iloc[0]
    given = {name: row[name] for name in reports.setting_columns(config) if pd.notna(row[name])}
    covered = {"source": "distribution", "rule": "q-learning", "optimizer": "sgd"}
    if metric not in ("q_error", "q_bias") or not covered.items() <= given.items():
        return None
    return _limits(parse(Settings, given), row["config_id"]).get(metric)


@lru_cache(maxsize=256)
def _limits(settings: Settings, config_id: str) -> dict[str, float]:
    try:
        config = resolve(settings, *find_problem(settings.problem))
    except ValueError:  # its MDP file has gone
        return {}
    if config.id != config_id:  # or has been edited
        return {}
    model, tree = exact.model(assemble(config)), Lookahead(settings.depth, settings.breadth)
    if (
        model.shape[0] > _MOST_STATES
        or model.mu.size * tree.simulator_calls(model.env) > _MOST_CALLS
    ):
        return {}
    if not exact.fixed_point(model, settings.depth, settings.eta).stable:
        return {}
    found = exact.sampled_limit(model, settings.depth, settings.breadth, settings.eta)
    if found is None:
        return {}
    return {
        "q_error": found.error,
        "q_bias": (found.q - model.optimal_q).ravel()[model.live].mean(),
    }
