"""The figures that suit a folder of results."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import PurePath

import pandas as pd
from matplotlib.figure import Figure

from mqjax import plots, reports
from mqjax.plots import heat, labels

_LEGIBLE = len(plots.COLOURS)
_CHARACTERS_PER_INCH = 10  # of a title

Drawn = tuple[str, Figure, str]  # its kind, and a remark for its title


def draw(results: pd.DataFrame, summary: pd.DataFrame) -> Iterator[tuple[str, Figure]]:
    """Yield each figure with a name for its file, a set for each problem."""
    taken: set[str] = set()
    problems = results.groupby("problem_id")
    for section in reports.by_problem(summary):
        problem, problem_id = section.configs.iloc[0][["problem", "problem_id"]]
        path, marks = PurePath(problem), section.title.removeprefix(problem)
        stem = re.sub(r"\W+", "-", path.stem + marks).strip("-") or "problem"
        names = stem, f"{stem}-{section.metric}", f"{stem}-{len(taken) + 1}"
        stem = next((name for name in names if name not in taken), names[-1])
        taken.add(stem)
        runs = problems.get_group(problem_id)
        for draw_some in _curves, _sensitivities, _heat_maps:
            for kind, figure, remark in draw_some(runs, section):
                _add_title(figure, plots.text(path.name + marks + remark), section)
                yield f"{stem}-{kind}", figure


def _curves(results: pd.DataFrame, section: reports.Section) -> Iterator[Drawn]:
    configs, varied = _best_first(section), reports.varied_settings(section.configs)
    figure, best = _figure(11), _rows(results, configs["config_id"][:_LEGIBLE])
    axes = [x for x in ("step", "simulator_calls", "seconds") if best[x].any()]
    for ax, x in zip(figure.subplots(1, len(axes), sharey=True), axes, strict=True):
        plots.learning_curves(best, section.metric, ax, x=x, named_by=varied).label_outer()
    yield "curves", _with_one_legend(figure), _remark(section, len(configs), "settings")


def _sensitivities(results: pd.DataFrame, section: reports.Section) -> Iterator[Drawn]:
    configs, varied = _best_first(section), reports.varied_settings(section.configs)
    for setting, lines in _axes(configs, varied).items():
        figure = _figure(8.5)
        best = _rows(results, (one for own, shared in lines[:_LEGIBLE] for one in own + shared))
        for ax, statistic in zip(figure.subplots(1, 2), reports.STATISTICS, strict=True):
            plots.sensitivity(
                best, setting, section.metric, ax, statistic=statistic, named_by=varied
            )
        yield setting, _with_one_legend(figure), _remark(section, len(lines), "lines")


def _axes(configs: pd.DataFrame, varied: list[str]) -> dict[str, list[reports.Line]]:
    """The lines along each numeric setting that has any; failing that, the points along one."""
    lines = {
        name: reports.lines(configs, name)
        for name in varied
        if pd.api.types.is_numeric_dtype(configs[name]) and configs[name].nunique() > 1
    }
    swept = [name for name in lines if any(len(own + shared) > 1 for own, shared in lines[name])]
    return {name: lines[name] for name in swept or list(lines)[:1]}


def _heat_maps(results: pd.DataFrame, section: reports.Section) -> Iterator[Drawn]:
    """One for each set of configs that are ranked together."""
    configs, setting = section.configs, section.yardstick
    contests = (peers for _, peers in configs.groupby(reports.contests(configs)))
    grids = (peers for peers in contests if (peers[["depth", "breadth"]].nunique() > 1).all())
    for index, peers in enumerate(islice(grids, _LEGIBLE), 1):
        figure = Figure(heat.size_for(peers), layout="constrained")
        plots.heat_map(_rows(results, peers["config_id"]), section.metric, figure.subplots())
        if setting is None:
            yield "depth-breadth", figure, ""
        else:
            yield f"depth-breadth-{index}", figure, f", {setting} = {peers[setting].iloc[0]:.8g}"


def _best_first(section: reports.Section) -> pd.DataFrame:
    return section.configs.sort_values("rank", kind="stable")


def _rows(results: pd.DataFrame, config_ids: Iterable[str]) -> pd.DataFrame:
    return results[results["config_id"].isin(set(config_ids))]


def _figure(width: float) -> Figure:
    return Figure((width, 3.8), layout="constrained")


def _with_one_legend(figure: Figure) -> Figure:
    for ax in figure.axes:
        ax.legend().remove()
    entries = figure.axes[0].get_legend_handles_labels()
    labels.make_room(figure.legend(*entries, loc="outside right center", frameon=False))
    return figure


def _add_title(figure: Figure, heading: str, section: reports.Section) -> None:
    if section.fixed:
        width = int(_CHARACTERS_PER_INCH * figure.get_figwidth())
        heading += f"\n{labels.of_settings(section.configs, list(section.fixed), width)}"
    figure.set_figheight(figure.get_figheight() + 0.2 * heading.count("\n"))
    figure.suptitle(heading, x=0.01, ha="left")


def _remark(section: reports.Section, count: int, things: str) -> str:
    if count <= _LEGIBLE:
        return ""
    which = "best-ranked" if section.configs["rank"].notna().any() else "first"
    within = f", ranked within each {section.yardstick}" if section.yardstick else ""
    return f": the {which} {_LEGIBLE} of {count} {things}{within}"
