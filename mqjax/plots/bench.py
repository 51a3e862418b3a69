"""What a target costs by depth and breadth, and on a finite problem, what that cost buys."""

from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mqjax import plots

_MARKERS = {"independent": "o", "common": "s", "stratified": "^"}
_DASHES = {"independent": "-", "common": "--", "stratified": ":"}
_ACCURACIES = {"bias": "bias: mean of $τ_n − q^*$", "error": "root mean square of $τ_n − q^*$"}


def draw(table: pd.DataFrame) -> Figure:
    """A row for each problem if any has errors to show, and otherwise one row for them all."""
    problems = [rows for _, rows in table.groupby("problem", sort=False)]
    if not any(map(_has_errors, problems)):
        figure = Figure((4.6 * len(problems), 3.8), layout="constrained")
        axes = figure.subplots(1, len(problems), sharey=True, squeeze=False)[0]
        for ax, rows in zip(axes, problems, strict=True):
            _cost(ax, rows).legend(frameon=False, loc="upper left")
            ax.label_outer()
        return figure
    figure = Figure((14, 3.6 * len(problems)), layout="constrained")
    grid = figure.subplots(len(problems), 3, squeeze=False)
    for (first, *others), rows in zip(grid, problems, strict=True):
        handles = _cost(first, rows).get_legend_handles_labels()
        for ax, column in zip(others, _ACCURACIES, strict=True):
            _accuracy(ax, rows, column) if _has_errors(rows) else ax.set_axis_off()
        others[-1].legend(*handles, frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    return figure


def _has_errors(rows: pd.DataFrame) -> bool:
    return "error" in rows and bool((rows["error"] > 1e-9).any())


def _cost(ax: Axes, rows: pd.DataFrame) -> Axes:
    for line, look in _lines(rows):
        look["linestyle"] = ""
        ax.plot(line["depth"], line["seconds"], **look)
        ax.plot(line["depth"], line["predicted_seconds"], color=look["color"], linewidth=1)
    ax.plot([], [], color="0.4", linewidth=1, label="$(mA)^{n-1}$ × one leaf")
    ax.set(xlabel=plots.LABELS["depth"], xticks=rows["depth"].unique())
    ax.set(ylabel="seconds per target", yscale="log")
    name = plots.text(PurePath(str(rows["problem"].iloc[0])).name)
    kind = "deterministic" if rows["deterministic"].all() else "random"
    plots.styled(ax).set_title(f"{name} ({kind})", loc="left")
    return ax


def _accuracy(ax: Axes, rows: pd.DataFrame, column: str) -> None:
    for line, look in _lines(rows):
        ax.plot(line["simulator_calls"], line[column], linewidth=1, **look)
        last = line.iloc[-1]
        place = last["simulator_calls"], last[column]
        offset: Any = {"xytext": (5, 0), "textcoords": "offset points", "va": "center"}
        ax.annotate(f"$n$ = {last['depth']}", place, color=look["color"], size="x-small", **offset)
    ax.set(xlabel="simulator calls per target", xscale="log", ylabel=_ACCURACIES[column])
    plots.styled(ax).margins(x=0.1)


def _lines(rows: pd.DataFrame) -> Iterator[tuple[pd.DataFrame, dict[str, Any]]]:
    """One for each breadth and sampling. Depth 1 has neither, and begins them all."""
    deeper = rows[rows["depth"] > 1] if (rows["depth"] > 1).any() else rows
    breadths = sorted(deeper["breadth"].unique())
    for (breadth, sampling), line in deeper.groupby(["breadth", "sampling"], sort=False):
        named = f", {sampling}" * (deeper["sampling"].nunique() > 1)
        yield (
            pd.concat([rows[rows["depth"] == 1], line]).sort_values("depth"),
            {
                "color": plots.COLOURS[breadths.index(breadth) % len(plots.COLOURS)],
                "marker": _MARKERS[str(sampling)],
                "markersize": 4,
                "linestyle": _DASHES[str(sampling)],
                "label": f"$m$ = {breadth}{named}",
            },
        )
