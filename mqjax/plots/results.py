"""Figures from a table of results."""

from collections.abc import Mapping
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize
from matplotlib.ticker import EngFormatter, NullLocator

from mqjax import bootstrap, predictions, reports
from mqjax.plots.style import look_of, styled, text
from mqjax.spelling import choice

LABELS = {
    "q_error": r"error  $\max\,|q - q^*|$",
    "q_bias": r"bias  mean$\,(q - q^*)$",
    "episode_return": "episode return",
    "eval_return": "greedy return",
    "model_error": "held-out error of the model",
    "weight_norm": r"$|w|$",
    "step": "steps",
    "simulator_calls": "simulator calls",
    "depth": "depth $n$",
    "breadth": "breadth $m$",
    "learning_rate": r"step size $\alpha$",
    "eta": r"regularization $\eta$",
}
_SYMBOLS = {
    "depth": "$n$",
    "beam": "$k$",
    "breadth": "$m$",
    "eta": r"$\eta$",
    "learning_rate": r"$\alpha$",
}
_LOGARITHMIC = ("q_error", "weight_norm")
_LIMIT_LOOK: dict[str, Any] = {"linestyle": (0, (1, 2)), "linewidth": 1.2}
_LOG_RANGE = 1e-12, 1e12


def learning_curves(
    results: pd.DataFrame,
    metric: str | None = None,
    ax: Axes | None = None,
    *,
    x: str = "step",
    band: str = "interval",
    limits: bool = True,
    named_by: list[str] | None = None,
) -> Axes:
    """A line per config, the mean over seeds, against `step`, `simulator_calls` or `seconds`.

    `band` is the mean's 95% bootstrap `interval`, or one standard `deviation`. For errors and
    norms, which span decades, these are statistics of the logarithm.

    With `limits`, a dotted line marks where decaying steps would end, if that is known exactly.
    The legend gives the settings in `named_by`; by default, enough to tell the lines apart.
    """
    x = choice("x", x, ("step", "simulator_calls", "seconds"))
    band, metric = (
        choice("band", band, ("interval", "deviation")),
        reports.choose_metric(results, metric),
    )
    ax, logarithmic = styled(ax), metric in _LOGARITHMIC
    varied = named_by or reports.varied_settings(results)
    predicted = False
    for index, config in enumerate(reports.configs_of(results).values()):
        # Beyond these bounds a curve has left the figure, and infinities would erase it.
        values = reports.curves(config, metric).clip(1e-38 if logarithmic else -1e38, 1e38)
        values = values.transform(np.log10) if logarithmic else values
        mean, spread = values.mean(axis=1), values.std(axis=1)
        ends = (
            bootstrap.band(values.to_numpy())
            if band == "interval"
            else (mean - spread, mean + spread)
        )
        line, low, high = (10**y if logarithmic else y for y in (mean, *ends))
        along, look = config.groupby("step")[x].mean(), look_of(index)
        look["marker"] = "o" if mean.count() == 1 else ""  # one point makes no line
        ax.plot(along, line, linewidth=1.5, label=_config_label(config, varied), **look)
        ax.fill_between(along, low, high, color=look["color"], alpha=0.15, linewidth=0)
        limit = predictions.limit(config, metric) if limits else None
        if limit is not None and (limit or not logarithmic):
            ax.axhline(limit, color=look["color"], **_LIMIT_LOOK)
            predicted = True
    if predicted:
        ax.plot([], [], color="0.3", label="predicted limit", **_LIMIT_LOOK)
    _scale_y(ax, metric)
    ax.set(xlabel=LABELS.get(x, x), ylabel=LABELS[metric])
    lengths = results.groupby("config_id")[x].max()
    if lengths.max() > 30 * lengths.min() > 0:
        ax.set_xscale("log")
    else:
        ax.set_xlim(0, lengths.max() or 1)  # logs take no simulator calls
        ax.locator_params("x", nbins=5)
        if lengths.max() >= 1000:
            ax.xaxis.set_major_formatter(EngFormatter(sep=""))
    ax.legend(frameon=False)
    return ax


def run_means(results: pd.DataFrame, metric: str | None = None, ax: Axes | None = None) -> Axes:
    """Each config's mean over the whole run: a dot per seed, and their mean with its interval."""
    metric, varied = reports.choose_metric(results, metric), reports.varied_settings(results)
    ax, labels = styled(ax), []
    for index, config in enumerate(reports.configs_of(results).values()):
        seeds = reports.per_seed(config, metric)["run_mean"].clip(-1e38, 1e38)
        offsets = np.linspace(-0.25, 0.25, len(seeds) + 2)[1:-1]
        ax.plot(index + offsets, seeds, "o", color=look_of(index)["color"], alpha=0.5, mew=0, ms=4)
        value, low, high = bootstrap.mean(seeds)
        error = np.maximum([[value - low], [high - value]], 0)
        ax.errorbar(index, value, error, fmt="_", color="black", capsize=3, markersize=16)
        labels.append(_config_label(config, varied).replace(" (", "\n("))
    _scale_y(ax, metric)
    ax.set_xticks(range(len(labels)), labels)
    ax.set(ylabel=f"{LABELS[metric]}, whole run", xlim=(-0.6, len(labels) - 0.4))
    return ax


def sensitivity(
    results: pd.DataFrame,
    setting: str = "learning_rate",
    metric: str | None = None,
    ax: Axes | None = None,
    *,
    statistic: str = "final",
) -> Axes:
    """`final` or `run_mean` against one setting, with a line for each value of the others.

    A config with a diverged seed is a cross above the axes, not a point on its line. An
    error too small for the axis is a triangle at its foot.
    """
    metric, statistic = (
        reports.choose_metric(results, metric),
        choice("statistic", statistic, reports.STATISTICS),
    )
    setting = choice("setting", setting, reports.setting_columns(results))
    ax, summary = styled(ax), reports.summarize(results, metric).dropna(subset=setting)
    others = [name for name in reports.varied_settings(summary) if name != setting]
    lines = summary.groupby(others, sort=False, dropna=False) if others else [((), summary)]
    for index, (_, line) in enumerate(lines):
        line, look = line.sort_values(setting), look_of(index)
        calm = line["diverged"] == 0
        value, low, high = (line[statistic + end].where(calm) for end in ("", "_low", "_high"))
        ax.plot(line[setting], value, marker="o", ms=4, label=_label(line.iloc[0], others), **look)
        ax.vlines(line[setting], low, high, color=look["color"], linewidth=1)
        if metric in _LOGARITHMIC and value.max() > _LOG_RANGE[0]:
            for place in line[setting][value < _LOG_RANGE[0]]:
                ax.plot(place, _LOG_RANGE[0], "v", color=look["color"], clip_on=False)
        above: dict[str, Any] = {"transform": ax.get_xaxis_transform(), "clip_on": False}
        for place in line[setting][~calm]:
            ax.plot(place, 1.02 + 0.03 * index, "x", color=look["color"], **above)
    if summary["diverged"].any():
        ax.plot([], [], "x", color="0.3", label="some seeds diverged")
    _mark_values(ax, np.sort(summary[setting].unique()))
    _scale_y(ax, metric)
    ax.set(xlabel=LABELS.get(setting, setting), ylabel=_statistic_label(metric, statistic))
    ax.legend(frameon=False)
    return ax


def heat_map(
    results: pd.DataFrame,
    metric: str | None = None,
    ax: Axes | None = None,
    *,
    statistic: str = "final",
) -> Axes:
    """`final` or `run_mean` by depth and breadth. Where other settings vary, the best-ranked."""
    metric, statistic = (
        reports.choose_metric(results, metric),
        choice("statistic", statistic, reports.STATISTICS),
    )
    summary = reports.summarize(results, metric)
    cells = (
        summary.sort_values("rank")
        .drop_duplicates(["depth", "breadth"])
        .set_index(["depth", "breadth"])
    )
    values, diverged, seeds = (
        cells[name].unstack().astype(float) for name in (statistic, "diverged", "seeds")
    )
    if 1 in values.index:  # breadth has no effect at depth 1, so one run fills the row
        for table in values, diverged, seeds:
            table.loc[1] = table.loc[1].iloc[0]
    shown = values.where(diverged == 0).to_numpy()
    finite = shown[np.isfinite(shown)]
    spans_decades = metric in _LOGARITHMIC and finite.size and 0 < 20 * finite.min() < finite.max()
    # Lighter is better.
    colours = plt.get_cmap("viridis" if metric in reports.RETURNS else "viridis_r").with_extremes(
        bad="0.9"
    )
    ax = styled(ax)
    image = ax.imshow(
        shown, colours, LogNorm() if spans_decades else Normalize(), aspect="auto", origin="lower"
    )
    for (row, column), value in np.ndenumerate(values):
        lost, total = diverged.to_numpy()[row, column], seeds.to_numpy()[row, column]
        if not np.isnan(total):
            words = f"{lost:.0f} of {total:.0f}\ndiverged" if lost else f"{value:.3g}"
            light = lost or np.isnan(value) or image.to_rgba(value)[1] > 0.6
            ax.text(
                column, row, words, ha="center", va="center", color="black" if light else "white"
            )
    if finite.size:
        ax.figure.colorbar(image, ax=ax, label=_statistic_label(metric, statistic))
    ax.set_xticks(range(len(values.columns)), values.columns)
    ax.set_yticks(range(len(values)), values.index)
    ax.set(xlabel=LABELS["breadth"], ylabel=LABELS["depth"])
    ax.grid(False)
    if len(cells) < len(summary):
        ax.set_title("The best-ranked setting in each cell", loc="right", fontsize="medium")
    return ax


def _mark_values(ax: Axes, values: np.ndarray) -> None:
    """Tick a setting's values, on a logarithmic axis if they span a decade; 0 may be one."""
    if values.dtype.kind not in "if":
        return
    positive = values[values > 0]
    if values[0] >= 0 and positive.size and positive[-1] >= 10 * positive[0]:
        if values[0]:
            ax.set_xscale("log")
        else:
            ax.set_xscale("symlog", linthresh=positive[0], linscale=0.5)
    if len(values) <= 8:
        ax.set_xticks(values, list(map(text, values)))
        ax.xaxis.set_minor_locator(NullLocator())


def _scale_y(ax: Axes, metric: str) -> None:
    if metric in _LOGARITHMIC and ax.dataLim.y1 > 20 * max(ax.dataLim.y0, 0):
        ax.set_yscale("log")
        bottom, top = ax.get_ylim()
        if bottom < _LOG_RANGE[1] and top > _LOG_RANGE[0]:
            ax.set_ylim(max(bottom, _LOG_RANGE[0]), min(top, _LOG_RANGE[1]))


def _statistic_label(metric: str, statistic: str) -> str:
    return f"{LABELS[metric]}, {'final' if statistic == 'final' else 'whole run'}"


def _label(row: Mapping[str, Any] | pd.Series, names: list[str]) -> str:
    named = (
        f"{_SYMBOLS.get(name, name)} = {text(row[name])}" for name in names if pd.notna(row[name])
    )
    # A legend hides a label that begins with an underscore.
    return ", ".join(named) or text(row["problem"]).replace("_", "\u200b_", 1)


def _config_label(config: pd.DataFrame, varied: list[str]) -> str:
    label, diverged = _label(config.iloc[0], varied), config.groupby("seed")["diverged"].any()
    return f"{label} ({diverged.sum()} of {len(diverged)} diverged)" if diverged.any() else label
