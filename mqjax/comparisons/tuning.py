"""An arm's choice among its candidates, from their runs on the tuning seeds."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from mqjax import reports
from mqjax._util import checks
from mqjax._util.refusal import Refusal
from mqjax.comparisons.arms import Arm, Values
from mqjax.config.settings import Settings, WholeSweep, parse
from mqjax.sweeps.grid import MAX_ROWS

_FIRST_SEED = 1_000_000


def seeds_apart_from(final: range, count: int) -> range:
    count = checks.count("tuning_seeds", count, "Use 4, say.", most=MAX_ROWS)
    overlaps = final.start < _FIRST_SEED + count and final.stop > _FIRST_SEED
    first = final.stop if overlaps else _FIRST_SEED
    return range(first, first + count)


def metric_for(asked: str | None) -> str | None:
    """Biases of either sign cancel, so q_bias chooses by the error."""
    if asked is not None and asked not in reports.YARDSTICKS:
        raise Refusal(
            f"metric={asked!r} is no measure of quality, so it cannot tune. "
            f"Use one of: {', '.join(reports.YARDSTICKS)}."
        )
    return "q_error" if asked == "q_bias" else asked


def best(arm: Arm, ids: Sequence[Sequence[str]], trials: pd.DataFrame, asked: WholeSweep) -> Values:
    """The candidate with the fewest diverged seeds, and then the best score. Ties go to the first.

    `ids` has a row for each candidate, with its config on each problem. A problem's scores count
    as shares of their largest, so that each problem has the same weight.
    """
    losses, diverged = [], []
    for column in zip(*ids, strict=True):
        runs = trials[trials["config_id"].isin(column)]
        metric = reports.choose_metric(runs, metric_for(asked.metric))
        summary = reports.summarize(runs, metric).set_index("config_id").loc[list(column)]
        scores = summary[asked.tune_by].to_numpy()
        says_nothing = np.isnan(scores).all() and not summary["diverged"].any()
        if metric not in reports.YARDSTICKS or says_nothing:
            raise Refusal(
                f"{arm.name!r} has no return or error on {summary['problem'].iloc[0]} by which "
                f"to tune {' and '.join(arm.axes)}. Set eval_episodes and a time_limit."
            )
        if reports.YARDSTICKS[metric] in arm.axes:
            raise Refusal(
                f"tune names discount, which changes what {metric} measures. Tune it by a return, "
                "with metric='eval_return'."
            )
        loss = np.where(np.isnan(scores), np.inf, -scores if metric in reports.RETURNS else scores)
        losses.append(loss / (abs(loss[np.isfinite(loss)]).max(initial=0) or 1))
        diverged.append(summary["diverged"].to_numpy())
    return arm.candidates[np.lexsort((np.mean(losses, 0), np.sum(diverged, 0)))[0]]


def at_edge(arm: Arm, chosen: Values) -> list[str]:
    """The numeric settings for which a better value may lie beyond those that were tried."""

    def read(name: str, value: object) -> Any:
        return getattr(parse(Settings, {"problem": "", name: value}), name)

    names = []
    for name, axis in arm.axes.items():
        numbers = [x for value in axis if type(x := read(name, value)) in (int, float)]
        best = read(name, chosen[name])
        is_least_possible = best == 0 or (type(best) is int and best == 1)
        if numbers and (best == max(numbers) or (best == min(numbers) and not is_least_possible)):
            names.append(name)
    return names
