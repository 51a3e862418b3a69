"""The words on a figure of results, and the room that they need."""

import re
from collections.abc import Iterable

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.legend import Legend

from mqjax import reports
from mqjax.plots.style import MOST_INCHES, text

LABELS = {
    "q_error": r"error  $\max\,|q - q^*|$",
    "q_bias": r"bias  mean$\,(q - q^*)$",
    "episode_return": "episode return",
    "eval_return": "greedy return",
    "model_error": "held-out error of the model",
    "weight_norm": r"$|w|$",
    "step": "steps",
    "simulator_calls": "simulator calls",
    "seconds": "seconds of training",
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
_WIDTH = 50  # characters in a line of a legend
_MOST_INSIDE = 200  # characters in the box of a legend that leaves the lines in view


def telling_apart(results: pd.DataFrame) -> list[str]:
    """The columns by which to name each config."""
    configs = results.drop_duplicates("config_id")
    is_named = "name" in configs and configs["name"].nunique() == len(configs)
    return ["name"] if is_named else reports.varied_settings(configs)


def of_statistic(metric: str, statistic: str) -> str:
    return f"{LABELS[metric]}, {'final' if statistic == 'final' else 'whole run'}"


def of_settings(configs: pd.DataFrame, names: list[str], width: int = _WIDTH) -> str:
    """These configs' settings; one that moves from the first to the last is given as a range."""
    phrases = []
    for name in names:
        if len(values := configs[name].dropna()):
            ends = dict.fromkeys(map(text, values.iloc[[0, -1]]))
            lead = "" if name == "name" else f"{_SYMBOLS.get(name, name)} = "
            phrases.append(lead + " to ".join(ends))
    phrases = phrases or [f"{_SYMBOLS.get(name, name)} = none" for name in names]
    return in_legend(wrapped(phrases, width) or text(configs["problem"].iloc[0]))


def in_legend(label: str) -> str:
    """A legend hides a label that begins with an underscore."""
    return re.sub("^_", "\u200b_", label)


def of_config(config: pd.DataFrame, names: list[str], ends: pd.Series, width: int = _WIDTH) -> str:
    """One config's settings, and how many seeds diverged or else have no value among `ends`."""
    label, diverged = of_settings(config.iloc[:1], names, width), config.groupby("seed")["diverged"]
    for seeds, fate in (diverged.any(), "diverged"), (ends.isna(), "missing"):
        if seeds.any():
            return wrapped([label, f"({seeds.sum()} of {len(seeds)} {fate})"], width, joint="")
    return label


def wrapped(phrases: Iterable[str], width: int, joint: str = ",") -> str:
    """The phrases in lines of about `width` characters, each phrase in one piece."""
    words = ""
    for phrase in phrases:
        fits = len(words.rpartition("\n")[2]) + len(phrase) < width
        words += (joint + (" " if fits else "\n")) * bool(words) + phrase
    return words


def add_legend(ax: Axes, *, may_resize: bool) -> None:
    """Inside the axes; or beside them, if it would hide the lines and the figure may grow."""
    lines = "\n".join(ax.get_legend_handles_labels()[1]).splitlines()
    is_large = len(lines) * max(map(len, lines), default=0) > _MOST_INSIDE
    if is_large and may_resize:
        make_room(ax.legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5)))
    else:
        ax.legend(frameon=False)


def make_room(legend: Legend) -> None:
    """Grow a figure to hold a legend beside its axes."""
    figure, box = legend.figure, legend.get_window_extent()
    assert isinstance(figure, Figure)
    _grow(figure, figure.get_figwidth() + box.width / figure.dpi, box.height / figure.dpi + 1)


def fit_ticks(ax: Axes) -> None:
    """Grow a figure until the labels along its foot stand apart."""
    figure, sizes = ax.figure, [label.get_window_extent().size for label in ax.get_xticklabels()]
    assert isinstance(figure, Figure)
    width, height = np.max(sizes, axis=0) / figure.dpi
    _grow(figure, 1.1 * len(sizes) * width + 1, figure.get_figheight() + height)


def _grow(figure: Figure, width: float, height: float) -> None:
    figure.set_size_inches(*np.clip([width, height], figure.get_size_inches(), MOST_INCHES))
