"""Figures of results and of a trained q. Each function draws on an optional Axes and returns it."""

from mqjax.plots.heat import heat_map
from mqjax.plots.labels import LABELS
from mqjax.plots.results import learning_curves, run_means, sensitivity
from mqjax.plots.states import policy, values
from mqjax.plots.style import COLOURS, styled, text

__all__ = [
    "COLOURS",
    "LABELS",
    "heat_map",
    "learning_curves",
    "policy",
    "run_means",
    "sensitivity",
    "styled",
    "text",
    "values",
]
