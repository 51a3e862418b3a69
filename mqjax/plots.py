"""Figures from a table of results. Each function draws on an optional Axes and returns it."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter

from mqjax import reports

# Okabe and Ito's colours, which readers with any colour vision can tell apart.
COLOURS = ("#D55E00", "#0072B2", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_DASHES = ("-", "--", ":", "-.")

LABELS = {
    "q_error": r"error  $\max\,|q - q^*|$",
    "q_bias": r"bias  mean$\,(q - q^*)$",
    "episode_return": "episode return",
    "weight_norm": r"$|w|$",
    "depth": "depth $n$",
    "breadth": "breadth $m$",
}
_SYMBOLS = {"depth": "$n$", "breadth": "$m$", "eta": r"$\eta$", "learning_rate": r"$\alpha$"}
_LOGARITHMIC = ("q_error", "weight_norm")
_LOG_RANGE = 1e-12, 1e12


def learning_curves(
    results: pd.DataFrame, metric: str | None = None, ax: Axes | None = None
) -> Axes:
    """A line per config: the mean over seeds, in a band of one standard deviation.

    Errors and norms get a logarithmic axis, and the mean and deviation of their logarithms.
    """
    ax, metric = styled(ax), metric or reports.default_metric(results)
    logarithmic, varied = metric in _LOGARITHMIC, reports.varied_settings(results)
    for index, (_, config) in enumerate(results.groupby("config_id", sort=False)):
        # Beyond these bounds a curve has left the figure, and infinities would erase it.
        values = reports.curves(config, metric).clip(1e-38 if logarithmic else -1e38, 1e38)
        values = values.transform(np.log10) if logarithmic else values
        mean, spread = values.mean(axis=1), values.std(axis=1)
        line, low, high = (
            10**y if logarithmic else y for y in (mean, mean - spread, mean + spread)
        )
        colour, dash = COLOURS[index % len(COLOURS)], _DASHES[index // len(COLOURS) % len(_DASHES)]
        ax.plot(values.index, line, dash, color=colour, linewidth=1.5, label=_label(config, varied))
        ax.fill_between(values.index, low, high, color=colour, alpha=0.15, linewidth=0)
    if logarithmic:
        ax.set_yscale("log")
        bottom, top = ax.get_ylim()
        if bottom < _LOG_RANGE[1] and top > _LOG_RANGE[0]:
            ax.set_ylim(max(bottom, _LOG_RANGE[0]), min(top, _LOG_RANGE[1]))
    ax.set(xlabel="steps", ylabel=LABELS.get(metric, metric), xlim=(0, results["step"].max()))
    ax.xaxis.set_major_formatter(EngFormatter(sep=""))
    ax.legend(frameon=False)
    return ax


def run_means(results: pd.DataFrame, metric: str | None = None, ax: Axes | None = None) -> Axes:
    """Each config's mean over the whole run: a dot per seed, and their mean ± standard error."""
    ax, metric = styled(ax), metric or reports.default_metric(results)
    summary, varied = reports.summarize(results, metric), reports.varied_settings(results)
    labels = []
    for index, row in enumerate(summary.to_dict("records")):
        config = results[results["config_id"] == row["config_id"]]
        seeds, colour = config.groupby("seed")[metric].mean(), COLOURS[index % len(COLOURS)]
        offsets = np.linspace(-0.25, 0.25, len(seeds) + 2)[1:-1]
        ax.plot(
            index + offsets, seeds, ".", color=colour, alpha=0.5, markeredgewidth=0, markersize=7
        )
        ax.errorbar(
            index,
            row["run_mean"],
            row["run_mean_se"],
            fmt="_",
            color="black",
            capsize=3,
            markersize=16,
        )
        labels.append(_label(config, varied).replace(" (", "\n("))
    ax.set_xticks(range(len(labels)), labels)
    ax.set(ylabel=f"{LABELS.get(metric, metric)}, whole run", xlim=(-0.6, len(labels) - 0.4))
    return ax


def styled(ax: Axes | None = None) -> Axes:
    """`ax`, or the Axes of a new figure, in the style that these plots share."""
    ax = ax or plt.subplots(figsize=(5, 3.5), layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(axis="y", color="0.92", linewidth=0.6)
    ax.set_axisbelow(True)
    return ax


def _label(config: pd.DataFrame, varied: list[str]) -> str:
    def text(value: Any) -> str:
        return f"{value:g}" if isinstance(value, float) else str(value).replace("$", r"\$")

    first = config.iloc[0]
    named = (
        f"{_SYMBOLS.get(name, name)} = {text(first[name])}"
        for name in varied
        if pd.notna(first[name])
    )
    label = ", ".join(named) or text(first["problem"])
    diverged = config.groupby("seed")["diverged"].any()
    return f"{label} ({diverged.sum()} of {len(diverged)} diverged)" if diverged.any() else label
