"""Named arms against what they spend, with a panel for each problem."""

import math
from collections.abc import Sequence
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from mqjax import reports
from mqjax.plots import labels
from mqjax.plots.results import learning_curves
from mqjax.plots.style import LOGARITHMIC, look_of, text

_PANEL = 3.0, 2.4  # inches
_MOST_ACROSS = 5
_GOAL_LOOK: dict[str, Any] = {"color": "0.45", "linewidth": 0.8, "linestyle": (0, (4, 3))}


def arms(results: pd.DataFrame, metric: str | None = None, *, x: str | None = None) -> Figure:
    """Each arm's mean over seeds with its 95% interval, and a dashed line at the baseline's end.

    `x` is `step`, `simulator_calls` or `seconds`; by default, whatever the budget was in.
    """
    table = reports.compare_arms(results, metric=metric)
    sections = list(reports.by_problem(table))
    across = math.ceil(len(sections) / (down := math.ceil(len(sections) / _MOST_ACROSS)))
    size = (_PANEL[0] * across, _PANEL[1] * down + 0.5) if len(sections) > 1 else (5.5, 4)
    figure, names = Figure(size, layout="constrained"), list(table["name"].unique())
    lines: dict[str, Any] = {}
    for index, (title, judged_by, configs, _) in enumerate(sections):
        ax, runs = figure.add_subplot(down, across, index + 1), _rows(results, configs)
        looks = [look_of(names.index(name)) for name in configs["name"]]
        learning_curves(runs, judged_by, ax, x=x or _spent(configs), limits=False, looks=looks)
        lines |= dict(zip(configs["name"], ax.get_legend_handles_labels()[0], strict=True))
        ax.legend().remove()
        goals = configs["final"][configs["config_id"].isin(configs["baseline"])]
        # A curve of errors is a geometric mean, which does not end at the final score.
        for goal in filter(math.isfinite, goals) if judged_by not in LOGARITHMIC else ():
            lines["the baseline's final score"] = ax.axhline(goal, **_GOAL_LOOK)
        diverged = configs[configs["diverged"] > 0]
        remarks = [f"\n{x['name']}: {x['diverged']} diverged" for x in diverged.to_dict("records")]
        ax.set_title(text(title + "".join(remarks)), loc="left", fontsize="medium")
        if index % across and table["metric"].nunique() == 1:
            ax.set_ylabel("")
    _add_legend(figure, lines, names)
    return figure


def _rows(results: pd.DataFrame, configs: pd.DataFrame) -> pd.DataFrame:
    return results[results["config_id"].isin(configs["config_id"])]


def _spent(configs: pd.DataFrame) -> str:
    budgets = {"budget_seconds": "seconds", "budget_calls": "simulator_calls"}
    given = configs.reindex(columns=list(budgets)).notna().any()
    return next((cost for budget, cost in budgets.items() if given[budget]), "step")


def _add_legend(figure: Figure, lines: dict[str, Any], names: Sequence[str]) -> None:
    order = [*names, *(name for name in lines if name not in names)]
    widest = 0.6 + 0.09 * max(map(len, order))  # inches
    figure.legend(
        [lines[name] for name in order],
        [labels.in_legend(text(name)) for name in order],
        loc="outside lower center",
        ncols=max(int(figure.get_figwidth() / widest), 1),
        frameon=False,
    )
