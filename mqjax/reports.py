"""Summaries of a table of results. A diverged seed is always counted and never left out."""

import numpy as np
import pandas as pd

from mqjax.settings import Settings

WINDOW = 0.05  # the share of a run over which returns are averaged, as in the paper


def default_metric(results: pd.DataFrame) -> str:
    """The first of `q_error`, `episode_return` and `weight_norm` that every config reports."""
    for metric in ("q_error", "episode_return"):
        if metric in results and results.groupby("config_id")[metric].count().all():
            return metric
    return "weight_norm"


def varied_settings(results: pd.DataFrame) -> list[str]:
    """The settings that tell the configs apart, leaving out those that follow from others."""
    configs, distinct = results.drop_duplicates("config_id"), 1
    varied: list[str] = []
    for name in (name for name in Settings.model_fields if name in configs):
        if (count := len(configs.drop_duplicates([*varied, name]))) > distinct:
            varied, distinct = [*varied, name], count
    return varied


def curves(config: pd.DataFrame, metric: str) -> pd.DataFrame:
    """One config's metric, with a row per step and a column per seed.

    Returns are averaged over the episodes that ended in the last 5% of the run's length.
    """
    if metric not in config:
        raise ValueError(
            f"metric={metric!r} is not in these results. Use {default_metric(config)!r}."
        )
    values = config.pivot(index="step", columns="seed", values=metric)
    if metric != "episode_return":
        return values
    episodes = config.pivot(index="step", columns="seed", values="episodes")
    rows = max(1, round(WINDOW * len(values)))
    totals = (values.fillna(0) * episodes).rolling(rows, min_periods=1).sum()
    counts = episodes.rolling(rows, min_periods=1).sum()
    return totals / counts.where(counts > 0)


def summarize(results: pd.DataFrame, metric: str | None = None) -> pd.DataFrame:
    """One row per config: the metric's final value and its mean over the run.

    Each is a mean over seeds, with a standard error (`_se`) if there are two or more.
    """
    metric, varied = metric or default_metric(results), varied_settings(results)
    rows = []
    for config_id, config in results.groupby("config_id", sort=False):
        diverged = config.groupby("seed")["diverged"].any()
        row = {name: config[name].iloc[0] for name in varied}
        row |= {"seeds": len(diverged), "diverged": diverged.sum()}
        finals, means = curves(config, metric).iloc[-1], config.groupby("seed")[metric].mean()
        for name, values in {"final": finals, "run_mean": means}.items():
            with np.errstate(invalid="ignore", over="ignore"):  # diverged seeds may be infinite
                row |= {name: values.mean(skipna=False), f"{name}_se": values.sem(skipna=False)}
        rows.append(row | {"config_id": config_id})
    return pd.DataFrame(rows)
