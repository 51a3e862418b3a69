"""Carry out a plan: train, checkpoint, store and tabulate."""

import logging
import os
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import jax
import numpy as np
import pandas as pd
from rich import progress as bars
from rich.console import Console

from mqjax import workers
from mqjax.configs import Config
from mqjax.sweeps import planning, tables
from mqjax.sweeps.grid import Grid, expand
from mqjax.sweeps.planning import Plan, Task
from mqjax.sweeps.store import Store
from mqjax.sweeps.tables import Runs
from mqjax.training.groups import precision
from mqjax.training.runner import Snapshot, Training

CHECKPOINT_SECONDS = 20


def sweep(
    settings: Mapping[str, Any],
    out: str | os.PathLike[str] | None = None,
    *,
    memory: float | None = None,
    progress: bool | None = None,
) -> pd.DataFrame:
    """Train every combination of settings on every seed: one row per run and logged step.

    Seed s draws as `train(jax.random.key(s), …)` does, whatever else is in the sweep.

    Args:
        settings: flat settings, in which a list is an axis.
        out: a folder that keeps results and checkpoints. Runs that it holds are not trained again.
        memory: GiB that training may hold at once; by default, half of what there is.
        progress: whether to show a bar on standard error; by default, only to a person.
    """
    store = None if out is None else Store(out)
    plan = planning.make(expand(settings), store, memory)
    for note in plan.grid.notes:
        logging.getLogger("mqjax").warning(note)
    return carry_out(plan, store, progress)


def carry_out(plan: Plan, store: Store | None, progress: bool | None) -> pd.DataFrame:
    """Train what is left of a plan, and return all of its runs."""
    trained = train_tasks(plan, store, progress)
    if store is not None:
        trained = [entry.runs() for entry in store.results_of(plan.grid.configs)]
    return tables.to_frame(trained, _settings(plan.grid, plan.grid.configs), plan.grid.seeds)


def train_tasks(plan: Plan, store: Store | None, progress: bool | None) -> list[Any]:
    """Train every task. Its runs go to the store, or are returned if there is none."""
    if not plan.tasks:
        return []
    if store is not None:
        store.prepare()
    with progress_bar(sum(task.seconds for task in plan.tasks), progress) as advance:
        jobs = [(task.group.slots, _job(plan.grid, task, store, advance)) for task in plan.tasks]
        trained = workers.run_long(jobs)
    if store is not None:
        store.drop_needless_checkpoints()
    return trained


@contextmanager
def progress_bar(total: float, show: bool | None) -> Iterator[Callable[[float], None]]:
    """Yield a function that adds to the work done."""
    console = Console(stderr=True)
    show = console.is_terminal or console.is_jupyter if show is None else show
    columns = *bars.Progress.get_default_columns(), bars.TimeElapsedColumn()
    with bars.Progress(*columns, console=console, disable=not show) as bar:
        row = bar.add_task("Working", total=total)
        yield lambda work: bar.advance(row, work)
        bar.update(row, completed=total)


def _job(
    grid: Grid, task: Task, store: Store | None, advance: Callable[[float], None]
) -> Generator[None, None, Runs | None]:
    if store is not None and store.results.path(task.ids).exists():
        advance(task.seconds)  # another process got there first
        return None
    with precision(task.group.experiment.dtype):
        training, saved_at = Training(task.group, task.chunk, _restore(task)), time.monotonic()
        try:
            for steps in training.pieces():
                advance(task.seconds * steps / task.steps)
                if training.step == task.group.experiment.steps:
                    break
                if time.monotonic() - saved_at > CHECKPOINT_SECONDS:
                    _checkpoint(store, task, training)
                    saved_at = time.monotonic()
                yield
        except GeneratorExit:
            _checkpoint(store, task, training)
            raise
        runs, weights = _finished(grid, task, training)
    if store is None:
        return runs
    device = str(jax.default_device.value)
    store.results.write(
        task.ids, runs.columns | {"weights": weights}, settings=runs.settings, device=device
    )
    store.checkpoints.path(task.ids).unlink(missing_ok=True)
    return None


def _checkpoint(store: Store | None, task: Task, training: Training) -> None:
    if store is not None:
        arrays, seconds = training.snapshot()
        named = {str(index): array for index, array in enumerate(arrays)}
        store.checkpoints.write(
            task.ids, named, step=training.step, lanes=len(task.chunk), seconds=seconds
        )


def _restore(task: Task) -> Snapshot | None:
    if task.checkpoint is not None:
        with suppress(FileNotFoundError):  # another process has finished with it
            arrays = task.checkpoint.arrays()
            return Snapshot(
                [arrays[str(i)] for i in range(len(arrays))], task.checkpoint.about["seconds"]
            )
    return None


def _finished(grid: Grid, task: Task, training: Training) -> tuple[Runs, np.ndarray]:
    experiment, count = task.group.experiment, len(task.ids)
    weights, log = jax.tree.map(lambda x: x[:count], training.results())
    steps = np.tile(experiment.logged_steps, (count, 1))
    columns = log | {
        "step": steps,
        "simulator_calls": experiment.simulator_calls(steps),
        "seconds": steps / experiment.steps * (training.seconds / count),
    }
    settings = _settings(grid, dict(task.ids))
    return Runs(task.ids, settings, columns), weights.reshape(count, *experiment.q.weights.shape)


def _settings(grid: Grid, config_ids: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    def described(config: Config) -> dict[str, Any]:
        return config.settings.model_dump() | {"problem_id": f"p{config.problem.fingerprint[:7]}"}

    return {name: described(grid.configs[name]) for name in config_ids}
