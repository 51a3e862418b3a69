"""Run a comparison fairly: choose each arm's step size on some seeds, and report on others."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from mqjax import reports
from mqjax._util.refusal import Refusal
from mqjax.reproduce.studies import SEEDS, TUNING_SEEDS, Comparison

Sweep = Callable[[Mapping[str, Any], Path], pd.DataFrame]


def tuned(comparison: Comparison, sweep: Sweep, folder: Path, seeds: Any = SEEDS) -> pd.DataFrame:
    """The results go to `folder`, and the runs that chose the step sizes to `folder`/tuning."""
    # Biases of either sign cancel, so they are no guide to a step size.
    metric = "q_error" if comparison.metric == "q_bias" else comparison.metric
    if metric not in reports.YARDSTICKS:
        raise Refusal(
            f"metric={metric!r} is no measure of quality, so it cannot choose a step size. "
            f"Use one of: {', '.join(reports.YARDSTICKS)}."
        )
    # Returns end near their ceiling, so they are judged over the whole run; errors, at its end.
    statistic = "run_mean" if metric in reports.RETURNS else "final"
    arms = []
    for arm in comparison.arms:
        candidates = comparison.settings | arm | {"learning_rate": comparison.rates}
        trials = reports.summarize(sweep(candidates | TUNING_SEEDS, folder / "tuning"), metric)
        places = reports.ranks(trials, statistic)
        if places.isna().all():
            raise Refusal(
                f"rates={comparison.rates} give no {metric} for {arm}, so none is best. "
                "Set a time_limit, or use another metric."
            )
        arms.append(arm | {"learning_rate": trials["learning_rate"].iloc[places.argmin()]})
    return sweep(comparison.settings | {"variants": arms, "seeds": seeds}, folder)
