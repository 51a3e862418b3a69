"""The figures that suit a folder of results."""

import re
from collections.abc import Iterator
from pathlib import PurePath

import pandas as pd
from matplotlib.figure import Figure

from mqjax import plots, reports

_LEGIBLE = len(plots.COLOURS)


def draw(results: pd.DataFrame, summary: pd.DataFrame) -> Iterator[tuple[str, Figure]]:
    """Yield each figure with a name for its file, a set for each problem."""
    taken: set[str] = set()
    for title, metric, configs in reports.by_problem(summary):
        problem = configs["problem"].iloc[0]
        path, marks = PurePath(problem), title.removeprefix(problem)
        stem = re.sub(r"\W+", "-", path.stem + marks).strip("-") or "problem"
        stem = f"{stem}-{len(taken) + 1}" if stem in taken else stem
        taken.add(stem)
        for kind, figure, remark in _of_one_problem(results, configs, metric):
            figure.suptitle(plots.text(path.name + marks + remark), x=0.01, ha="left")
            yield f"{stem}-{kind}", figure


def _of_one_problem(
    results: pd.DataFrame, configs: pd.DataFrame, metric: str
) -> Iterator[tuple[str, Figure, str]]:
    def rows(chosen: pd.DataFrame) -> pd.DataFrame:
        return results[results["config_id"].isin(chosen["config_id"])]

    ranked, varied = configs.sort_values("rank"), reports.varied_settings(configs)
    figure, best = _figure(13), rows(ranked.head(_LEGIBLE))
    axes = [x for x in ("step", "simulator_calls", "seconds") if best[x].any()]
    for ax, x in zip(figure.subplots(1, len(axes), sharey=True), axes, strict=True):
        plots.learning_curves(best, metric, ax, x=x).label_outer()
    yield "curves", _with_one_legend(figure), _remark(len(configs), "settings")

    for setting in varied:
        if pd.api.types.is_numeric_dtype(configs[setting]) and configs[setting].nunique() > 1:
            others = [name for name in varied if name != setting] or ["problem"]
            line = ranked.groupby(others, sort=False, dropna=False).ngroup()
            figure, best = _figure(10), rows(ranked[line < _LEGIBLE])
            for ax, statistic in zip(figure.subplots(1, 2), reports.STATISTICS, strict=True):
                plots.sensitivity(best, setting, metric, ax, statistic=statistic)
            yield setting, _with_one_legend(figure), _remark(line.nunique(), "lines")

    if configs["depth"].nunique() > 1 and configs["breadth"].nunique() > 1:
        figure = _figure(5.5)
        plots.heat_map(rows(configs), metric, figure.subplots())
        yield "depth-breadth", figure, ""


def _figure(width: float) -> Figure:
    return Figure((width, 3.8), layout="constrained")


def _with_one_legend(figure: Figure) -> Figure:
    for ax in figure.axes:
        ax.legend().remove()
    figure.legend(
        *figure.axes[0].get_legend_handles_labels(), loc="outside right center", frameon=False
    )
    return figure


def _remark(count: int, things: str) -> str:
    return f": the best-ranked {_LEGIBLE} of {count} {things}" if count > _LEGIBLE else ""
