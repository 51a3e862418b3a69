"""Figures of results and of a q. All but `arms` and `episode` draw on an optional Axes."""

from mqjax.plots.comparisons import arms
from mqjax.plots.episodes import episode
from mqjax.plots.heat import heat_map
from mqjax.plots.labels import LABELS
from mqjax.plots.results import learning_curves, run_means, sensitivity
from mqjax.plots.states import policy, values
from mqjax.plots.style import COLOURS, styled, text
from mqjax.plots.trees import tree

__all__ = [
    "COLOURS",
    "LABELS",
    "arms",
    "episode",
    "heat_map",
    "learning_curves",
    "policy",
    "run_means",
    "sensitivity",
    "styled",
    "text",
    "tree",
    "values",
]
