"""Which configs of a summary can be ranked together, and their order."""

import numpy as np
import pandas as pd

from mqjax.reports.metrics import RETURNS

# The measures of quality, each with the setting that changes what it measures: the discount
# defines q*, and the time limit how much an episode can earn. Other metrics give no rank.
YARDSTICKS = {"q_error": "discount", "q_bias": "discount"} | dict.fromkeys(RETURNS, "time_limit")


def contests(summary: pd.DataFrame) -> pd.Series:
    """A number for each config, which it shares with those whose metric means the same."""
    keys = summary[["problem_id", "metric"]].copy()
    for setting in summary.columns.intersection(list(YARDSTICKS.values())):
        keys[setting] = summary[setting].where(summary["metric"].map(YARDSTICKS) == setting)
    return keys.groupby(list(keys), sort=False, dropna=False).ngroup()


def ranks(summary: pd.DataFrame, statistic: str = "final") -> pd.Series:
    """Places within each contest, by the share of seeds that diverged and then by `statistic`.

    Equals share a place. A config whose value is missing has none, unless it diverged.
    """
    value, share = summary[statistic], summary["diverged"] / summary["seeds"]
    loss = (-value).where(summary["metric"].isin(RETURNS), value.abs()).fillna(np.inf)
    is_ranked = summary["metric"].isin(YARDSTICKS) & (value.notna() | (share > 0))
    entries = pd.DataFrame({"contest": contests(summary), "share": share, "loss": loss})[is_ranked]
    rivals = entries.assign(order=entries.groupby(["share", "loss"]).ngroup()).groupby("contest")
    # Where every config has a diverged seed, first place stays empty.
    places = rivals["order"].rank(method="min") + (rivals["share"].transform("min") > 0)
    return places.reindex(summary.index).astype("Int64")
