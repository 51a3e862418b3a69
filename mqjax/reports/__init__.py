"""Summaries of a table of results. A diverged seed is always counted and never left out."""

from mqjax.reports.arms import compare_arms
from mqjax.reports.contrasts import Line, lines, setting_columns, varied_settings
from mqjax.reports.metrics import (
    RETURNS,
    STATISTICS,
    check_metric,
    choose_metric,
    configs_of,
    curves,
    per_seed,
    spelt_metric,
)
from mqjax.reports.ranking import YARDSTICKS, contests, ranks
from mqjax.reports.summaries import Section, by_problem, compare, summarize

__all__ = [
    "RETURNS",
    "STATISTICS",
    "YARDSTICKS",
    "Line",
    "Section",
    "by_problem",
    "check_metric",
    "choose_metric",
    "compare",
    "compare_arms",
    "configs_of",
    "contests",
    "curves",
    "lines",
    "per_seed",
    "ranks",
    "setting_columns",
    "spelt_metric",
    "summarize",
    "varied_settings",
]
