"""Summaries of a table of results. A diverged seed is always counted and never left out."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from mqjax import bootstrap
from mqjax.settings import Settings
from mqjax.spelling import choice

WINDOW = 0.05  # the share of a run over which returns are averaged, as in the paper
RETURNS = "episode_return", "eval_return"
METRICS = "q_error", *RETURNS, "weight_norm", "q_bias", "model_error"
STATISTICS = "final", "run_mean"


def summarize(results: pd.DataFrame, metric: str | None = None) -> pd.DataFrame:
    """One row per config, with its settings and how many of its seeds diverged.

    `final` and `run_mean` are means over all seeds of the metric's last value and of its mean over
    the run. Each has an interquartile twin (`_iqm`), and each of those an interval (`_low`,
    `_high`). `rank` orders a problem's configs by the share of seeds that diverged and then by
    `final`; a config with a diverged seed is never first, and one with no value has no rank.
    """
    rows = []
    for config_id, config in configs_of(results).items():
        name = choose_metric(config, metric)
        seeds = per_seed(config, name)
        row = {column: config[column].iloc[0] for column in _labels(results)}
        row |= {"metric": name, "seeds": len(seeds), "diverged": int(seeds["diverged"].sum())}
        for statistic in STATISTICS:
            row |= bootstrap.mean(seeds[statistic]).named(statistic)
            row |= bootstrap.interquartile_mean(seeds[statistic]).named(f"{statistic}_iqm")
        rows.append(row | {"config_id": config_id})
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
    configs, rows = configs_of(results), []
    for _, name, peers in by_problem(summary):
        base_id = _baseline(peers, baseline)
        base = per_seed(configs[base_id], name)
        for peer in peers[peers["config_id"] != base_id].to_dict("records"):
            own, other = per_seed(configs[peer["config_id"]], name).align(base, "inner", axis=0)
            row = {key: peer[key] for key in (*_labels(results), "metric", "config_id")}
            either = own["diverged"] | other["diverged"]
            row |= {"baseline": base_id, "pairs": len(own), "diverged": int(either.sum())}
            for statistic in STATISTICS:
                row |= bootstrap.mean(own[statistic] - other[statistic]).named(statistic)
            rows.append(row)
    estimates = [name + end for name in STATISTICS for end in ("", "_low", "_high")]
    columns = [
        *_labels(results),
        "metric",
        "config_id",
        "baseline",
        "pairs",
        "diverged",
        *estimates,
    ]
    return pd.DataFrame(rows, columns=columns)


def configs_of(results: pd.DataFrame) -> dict[Any, pd.DataFrame]:
    """The rows of each config, by id. A run that two joined tables share counts once."""
    _check(results)
    configs = results.groupby("config_id", sort=False)
    return {name: rows.drop_duplicates(["seed", "step"]) for name, rows in configs}


def by_problem(summary: pd.DataFrame) -> Iterator[tuple[str, str, pd.DataFrame]]:
    """The sets of configs that can be ranked together, each with a title and its metric."""
    for _, peers in summary.groupby(["problem_id", "metric"], sort=False):
        first = peers.iloc[0]
        title, namesakes = first["problem"], summary[summary["problem"] == first["problem"]]
        if namesakes["problem_id"].nunique() > 1:
            parameters = first.get("env_params")
            by_parameters = pd.notna(parameters) and set(
                namesakes[namesakes["env_params"] == parameters]["problem_id"]
            ) == {first["problem_id"]}
            title += f" ({parameters if by_parameters else first['problem_id']})"
        if namesakes["metric"].nunique() > 1:
            title += f" (source = {first['source']})"
        yield title, first["metric"], peers


def choose_metric(results: pd.DataFrame, metric: str | None = None) -> str:
    """`metric` if these runs report it; by default, the first that they all do."""
    _check(results)

    def reported(name: str) -> bool:
        column = "episodes" if name == "episode_return" else name  # a return may be missing
        if name == "model_error":  # as may this, before the first block has ended
            return name in results and bool((results["model"] == "learned").all())
        return name in results and bool(results[column].notna().all())

    available = [name for name in METRICS if reported(name)]
    chosen = available[0] if metric is None else choice("metric", metric, METRICS)
    if chosen in available:
        return chosen
    raise ValueError(
        f"metric={metric!r} is missing from runs of {results['problem'].iloc[0]}. "
        f"Leave those out, or use one of: {', '.join(available)}."
    )


def check_metric(metric: str, settings: Settings, finite: bool) -> None:
    """Before any training: whether runs with these settings will report `metric`."""
    needs = {"q_error": finite, "q_bias": finite, "episode_return": settings.source == "replay"}
    needs |= {
        "eval_return": bool(settings.eval_episodes),
        "model_error": settings.model == "learned",
    }
    if not needs.get(choice("metric", metric, METRICS), True):
        raise ValueError(
            f"metric={metric!r} does not apply to {settings.problem} with source="
            f"{settings.source!r}. q_error needs a finite problem, episode_return "
            "source='replay', eval_return eval_episodes, and model_error model='learned'."
        )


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

    Returns are averaged over the episodes that ended in the last 5% of the run's length, and
    hold their value while none does.
    """
    values = config.pivot(index="step", columns="seed", values=metric)
    if metric != "episode_return":
        return values
    episodes = config.pivot(index="step", columns="seed", values="episodes")
    rows = max(1, round(WINDOW * len(values)))
    totals = (values.fillna(0) * episodes).rolling(rows, min_periods=1).sum()
    counts = episodes.rolling(rows, min_periods=1).sum()
    return (totals / counts.where(counts > 0)).ffill()


def per_seed(config: pd.DataFrame, metric: str) -> pd.DataFrame:
    # A row in which no episode ended is part of one that ends later. To skip it would count
    # long episodes for less, the more so the more rows there are.
    values = config.pivot(index="step", columns="seed", values=metric).bfill().ffill()
    statistics = {"final": curves(config, metric).iloc[-1], "run_mean": values.mean()}
    return pd.DataFrame({"diverged": config.groupby("seed")["diverged"].any(), **statistics})


def _check(results: Any) -> None:
    if not isinstance(results, pd.DataFrame) or "config_id" not in results or results.empty:
        raise ValueError("results holds no runs. Pass rows of what mq.sweep or mq.load returned.")


def _labels(results: pd.DataFrame) -> list[str]:
    return [*setting_columns(results), "problem_id"]


def _ranks(summary: pd.DataFrame) -> pd.Series:
    final = summary["final"]
    loss = np.where(summary["metric"].isin(RETURNS), -final, final.abs())
    ordered = summary.assign(share=summary["diverged"] / summary["seeds"], loss=loss)
    peers = ordered[final.notna()].sort_values(["share", "loss"]).groupby(["problem_id", "metric"])
    # Where every config has a diverged seed, first place stays empty.
    return (peers.cumcount() + 1 + (peers["diverged"].transform("min") > 0)).astype("Int64")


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
