"""Run a comparison fairly: choose each arm's step size on some seeds, and report on others."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from mqjax import reports
from mqjax.studies import SEEDS, TUNING_SEEDS, Comparison

Sweep = Callable[[Mapping[str, Any], Path], pd.DataFrame]


def tuned(comparison: Comparison, sweep: Sweep, folder: Path, seeds: Any = SEEDS) -> pd.DataFrame:
    """The results go to `folder`, and the runs that chose the step sizes to `folder`/tuning."""
    arms = []
    for arm in comparison.arms:
        candidates = comparison.settings | arm | {"learning_rate": comparison.rates}
        trials = reports.summarize(sweep(candidates | TUNING_SEEDS, folder / "tuning"))
        # Returns end near their ceiling, so they are judged over the whole run; errors, at its end.
        is_return = trials["metric"].isin(reports.RETURNS)
        loss = (-trials["run_mean"]).where(is_return, trials["final"])
        best = trials.assign(loss=loss).sort_values(["diverged", "loss"]).iloc[0]
        arms.append(arm | {"learning_rate": best["learning_rate"]})
    return sweep(comparison.settings | {"variants": arms, "seeds": seeds}, folder)
