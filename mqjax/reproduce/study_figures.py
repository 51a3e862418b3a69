"""The figure of a study."""

import pandas as pd
from matplotlib.figure import Figure

from mqjax import plots
from mqjax.reproduce.studies import Comparison


def draw(comparisons: list[Comparison], results: list[pd.DataFrame]) -> Figure:
    """Under a budget, a panel for each problem. Otherwise a row of two for each comparison."""
    if all("budget_seconds" in one.settings for one in comparisons):
        return plots.arms(pd.concat(results, ignore_index=True), comparisons[0].metric)
    figure = Figure((12, 2.9 * len(comparisons)), layout="constrained")
    rows = figure.subplots(len(comparisons), 2, sharey="row", squeeze=False)
    for comparison, runs, (left, right) in zip(comparisons, results, rows, strict=True):
        named_by = ["name", "learning_rate"]
        for ax, x in (left, "step"), (right, "simulator_calls"):
            plots.learning_curves(runs, comparison.metric, ax, x=x, limits=False, named_by=named_by)
        seeds = runs["seed"].nunique()
        left.set_title(f"{comparison.title}; {seeds} seeds, 95% intervals", loc="left")
        left.legend().remove()
        right.set_ylabel("")
        right.legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    return figure
