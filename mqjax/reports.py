"""Summaries of a table of results. A diverged seed is always counted and never left out."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from mqjax import bootstrap
from mqjax.settings import Settings
from mqjax.spelling import choice

WINDOW = 0.05  # the share of a run over which returns are averaged, as in the paper
METRICS = "q_error", "episode_return", "weight_norm", "q_bias"
STATISTICS = "final", "run_mean"


def summarize(results: pd.DataFrame, metric: str | None = None) -> pd.DataFrame:
    """One row per config, with its settings and how many of its seeds diverged.

    `final` and `run_mean` are means over all seeds of the metric's last value and of its mean over
    the run. Each has an interquartile twin (`_iqm`), and each of those an interval (`_low`,
    `_high`). `rank` orders a problem's configs by the share of seeds that diverged and then by
    `final`; a config with a diverged seed is never first.
    """
    rows = []
    for config_id, config in results.groupby("config_id", sort=False):
        name = choose_metric(config, metric)
        seeds = per_seed(config, name)
        row = {setting: config[setting].iloc[0] for setting in setting_columns(results)}
        row |= {"metric": name, "seeds": len(seeds), "diverged": int(seeds["diverged"].sum())}
        for statistic in STATISTICS:
            row |= bootstrap.mean(seeds[statistic]).named(statistic)
            row |= bootstrap.interquartile_mean(seeds[statistic]).named(f"{statistic}_iqm")
        rows.append(row | {"config_id": config_id})
    if not rows:
        raise ValueError("results has no rows. Pass the table that mq.sweep or mq.load returned.")
    summary = pd.DataFrame(rows)
    return summary.assign(rank=_ranks(summary))


def compare(
    results: pd.DataFrame,
    baseline: str | Mapping[str, Any] | None = None,
    metric: str | None = None,
) -> pd.DataFrame:
    """Each config minus a baseline, paired by seed, with an interval for the mean difference.

    `baseline` is a config id, or settings that single one out, such as {"depth": 1}. By default it
    is each problem's best-ranked config. `diverged` counts pairs in which either run did.
    """
    summary = summarize(results, metric)
    configs = dict(iter(results.groupby("config_id", sort=False)))
    rows = []
    for (_, name), peers in summary.groupby(["problem", "metric"], sort=False):
        base_id = _baseline(peers, baseline)
        base = per_seed(configs[base_id], str(name))
        for peer in peers[peers["config_id"] != base_id].to_dict("records"):
            own, other = per_seed(configs[peer["config_id"]], str(name)).align(
                base, "inner", axis=0
            )
            row = {key: peer[key] for key in (*setting_columns(results), "metric", "config_id")}
            either = own["diverged"] | other["diverged"]
            row |= {"baseline": base_id, "pairs": len(own), "diverged": int(either.sum())}
            for statistic in STATISTICS:
                row |= bootstrap.mean(own[statistic] - other[statistic]).named(statistic)
            rows.append(row)
    return pd.DataFrame(rows)


def choose_metric(results: pd.DataFrame, metric: str | None = None) -> str:
    """`metric` if these runs report it; by default, the first that they all do."""

    def reported(name: str) -> bool:
        column = "episodes" if name == "episode_return" else name  # a return may be missing
        return name in results and bool(results[column].notna().all())

    available = [name for name in METRICS if reported(name)]
    if metric is None or choice("metric", metric, METRICS) in available:
        return available[0] if metric is None else choice("metric", metric, METRICS)
    raise ValueError(f"metric={metric!r} is not in these runs. Use one of: {', '.join(available)}.")


def setting_columns(table: pd.DataFrame) -> list[str]:
    return [name for name in Settings.model_fields if name in table]


def varied_settings(table: pd.DataFrame) -> list[str]:
    """The columns that tell the configs apart, leaving out those that follow from others."""
    configs, distinct = table.drop_duplicates("config_id"), 1
    varied: list[str] = []
    # The id comes last, for runs of an MDP file before and after an edit.
    for name in [*setting_columns(configs), "config_id"]:
        if (count := len(configs.drop_duplicates([*varied, name]))) > distinct:
            varied, distinct = [*varied, name], count
    return varied


def curves(config: pd.DataFrame, metric: str) -> pd.DataFrame:
    """One config's metric, with a row per step and a column per seed.

    Returns are averaged over the episodes that ended in the last 5% of the run's length.
    """
    values = config.pivot(index="step", columns="seed", values=metric)
    if metric != "episode_return":
        return values
    episodes = config.pivot(index="step", columns="seed", values="episodes")
    rows = max(1, round(WINDOW * len(values)))
    totals = (values.fillna(0) * episodes).rolling(rows, min_periods=1).sum()
    counts = episodes.rolling(rows, min_periods=1).sum()
    return totals / counts.where(counts > 0)


def per_seed(config: pd.DataFrame, metric: str) -> pd.DataFrame:
    seeds = config.groupby("seed")
    final = curves(config, metric).iloc[-1]
    return pd.DataFrame(
        {"diverged": seeds["diverged"].any(), "final": final, "run_mean": seeds[metric].mean()}
    )


def _ranks(summary: pd.DataFrame) -> pd.Series:
    loss = np.where(
        summary["metric"] == "episode_return", -summary["final"], summary["final"].abs()
    )
    ordered = summary.assign(share=summary["diverged"] / summary["seeds"], loss=loss)
    peers = ordered.sort_values(["share", "loss"]).groupby(["problem", "metric"])
    # Where every config has a diverged seed, first place stays empty.
    return peers.cumcount() + 1 + (peers["diverged"].transform("min") > 0)


def _baseline(peers: pd.DataFrame, baseline: str | Mapping[str, Any] | None) -> str:
    if baseline is None:
        return peers.sort_values("rank")["config_id"].iloc[0]
    wanted = {"config_id": baseline} if isinstance(baseline, str) else baseline
    matches = peers
    for name, value in wanted.items():
        matches = matches[matches[choice("baseline", name, peers.columns)] == value]
    if len(matches) != 1:
        raise ValueError(
            f"baseline={baseline!r} matches {len(matches)} configs of {peers['problem'].iloc[0]}. "
            f"Single one out by {', '.join(varied_settings(peers))}, or give its config_id."
        )
    return matches["config_id"].iloc[0]
