"""Results as arrays, one set per config, and as the long table that users see."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mqjax.settings import Settings
from mqjax.sweeps.grid import config_id
from mqjax.training.runner import Group, Outcome


class Runs(NamedTuple):
    """Runs of one config. Every array leads with an axis of seeds."""

    config_id: str
    settings: dict[str, Any]
    seeds: np.ndarray
    weights: np.ndarray
    columns: dict[str, np.ndarray]  # each [seeds, logged steps]


def split(configs: list[Settings], seeds: range, group: Group, outcome: Outcome) -> Iterator[Runs]:
    experiment = group.experiment
    steps = np.broadcast_to(experiment.logged_steps, (group.runs, experiment.log_points))
    columns = {
        "step": steps,
        "simulator_calls": steps * experiment.calls_per_step,
        "seconds": steps / experiment.steps * outcome.seconds[:, None],
        **outcome.log,
    }
    weights = outcome.weights.reshape(group.runs, *experiment.q.weights.shape)
    for index, config in enumerate(configs):
        own = slice(index * len(seeds), (index + 1) * len(seeds))
        rows = {name: column[own] for name, column in columns.items()}
        yield Runs(config_id(config), config.model_dump(), np.asarray(seeds), weights[own], rows)


def to_frame(all_runs: Sequence[Runs]) -> pd.DataFrame:
    """One row per config, seed and logged step. A setting with no effect is missing there."""
    configs = pd.DataFrame([runs.settings | {"config_id": runs.config_id} for runs in all_runs])
    sizes = [runs.columns["step"].size for runs in all_runs]
    frame = configs.dropna(axis="columns", how="all").take(np.repeat(configs.index, sizes))
    measured = pd.concat(map(_measurements, all_runs), ignore_index=True)
    return pd.concat([frame.reset_index(drop=True), measured], axis="columns")


def _measurements(runs: Runs) -> pd.DataFrame:
    columns = {"seed": np.repeat(runs.seeds, runs.columns["step"].shape[1])}
    for name in sorted(runs.columns, key=lambda name: (name != "step", name)):
        column = runs.columns[name].ravel()
        # float32 would overflow in the variance of a diverging run.
        columns[name] = column.astype(float) if column.dtype.kind == "f" else column
    return pd.DataFrame(columns)
