"""Train a sweep and tabulate it."""

import logging
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd
from rich import progress as bars
from rich.console import Console

from mqjax.assembly import assemble
from mqjax.draws import Stream
from mqjax.settings import DIALS, Settings
from mqjax.sweeps import store, tables
from mqjax.sweeps.grid import expand
from mqjax.training.runner import Group, train_groups

_log = logging.getLogger("mqjax")


def sweep(
    settings: Mapping[str, Any],
    out: str | os.PathLike[str] | None = None,
    *,
    progress: bool | None = None,
) -> pd.DataFrame:
    """Train every combination of settings on every seed: one row per run and logged step.

    Seed s draws as `train(jax.random.key(s), …)` does, whatever else is in the sweep.

    Args:
        settings: flat settings, in which a list is an axis.
        out: a folder in which to keep the rows and the final weights, for `load`.
        progress: whether to show a bar on standard error; by default, only to a person.
    """
    grid = expand(settings)
    for name in grid.ignored:
        _log.warning("%s has no effect on these runs, so it is not swept.", name)
    structures = defaultdict(list)
    for config in grid.configs:
        structures[tuple(value for name, value in config if name not in DIALS)].append(config)
    groups = [_group(configs, grid.seeds) for configs in structures.values()]
    folder = None if out is None else store.open_folder(out)

    results: dict[Settings, tables.Runs] = {}
    with _progress_bar(groups, progress) as report, train_groups(groups, report) as outcomes:
        for configs, group, outcome in zip(structures.values(), groups, outcomes, strict=True):
            for config, runs in zip(
                configs, tables.split(configs, grid.seeds, group, outcome), strict=True
            ):
                results[config] = runs
                if folder is not None:
                    store.save(folder, runs)
    return tables.to_frame([results[config] for config in grid.configs])


def _group(configs: list[Settings], seeds: range) -> Group:
    numbers = np.tile(np.asarray(seeds, np.uint32), len(configs))
    which = np.repeat(np.arange(len(configs)), len(seeds))
    return Group([assemble(config) for config in configs], which, Stream.from_seeds(numbers))


@contextmanager
def _progress_bar(groups: list[Group], show: bool | None) -> Iterator[Callable[[Group, int], None]]:
    console = Console(stderr=True)
    show = console.is_terminal or console.is_jupyter if show is None else show
    columns = *bars.Progress.get_default_columns(), bars.TimeElapsedColumn()
    with bars.Progress(*columns, console=console, disable=not show) as bar:
        calls = sum(g.runs * g.experiment.steps * g.experiment.calls_per_step for g in groups)
        task = bar.add_task(f"{sum(group.runs for group in groups):,} runs", total=calls)
        yield lambda group, updates: bar.advance(task, updates * group.experiment.calls_per_step)
