"""Carry out a plan: train, checkpoint, store and tabulate."""

import logging
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
import pandas as pd
from rich import progress as bars
from rich.console import Console

from mqjax._util import units
from mqjax._util.storage import versions
from mqjax._xla import workers
from mqjax._xla.named_arrays import Snapshot
from mqjax.config.resolve import Config
from mqjax.sweeps import tables
from mqjax.sweeps.claims import POLL_SECONDS, claim
from mqjax.sweeps.grid import Grid
from mqjax.sweeps.planning import Plan, Task
from mqjax.sweeps.store import Store
from mqjax.sweeps.tables import Runs
from mqjax.training.groups import precision
from mqjax.training.runner import Training

CHECKPOINT_SECONDS = 20

Advance = Callable[[float], None]  # adds to the work done


def carry_out(plan: Plan, store: Store | None, progress: bool | None) -> pd.DataFrame:
    """Train what is left of a plan, and return all of its runs."""
    trained = train_tasks(plan, store, progress)
    if store is not None:
        trained = [store.results.read(entry)[0] for entry in store.results_of(plan.grid.configs)]
    return tables.to_frame(trained, _settings(plan.grid, plan.grid.configs), plan.grid.seeds)


def train_tasks(plan: Plan, store: Store | None, progress: bool | None) -> list[Any]:
    """Train every task. Its runs go to the store, or are returned if there is none."""
    if not plan.tasks:
        return []
    if store is not None:
        store.prepare()
    with progress_bar(sum(task.seconds for task in plan.tasks), progress) as advance:
        if store is None:
            return workers.run_long(
                [(task.group.slots, _in_memory(plan.grid, task, advance)) for task in plan.tasks]
            )
        _share_out(plan, store, advance)
    store.drop_needless_checkpoints()
    return []


@contextmanager
def progress_bar(total: float, show: bool | None) -> Iterator[Advance]:
    """Yield a function that adds to the work done."""
    console = Console(stderr=True)
    show = console.is_terminal or console.is_jupyter if show is None else show
    columns = *bars.Progress.get_default_columns(), bars.TimeElapsedColumn()
    with bars.Progress(*columns, console=console, disable=not show) as bar:
        row = bar.add_task("Working", total=total)
        yield lambda work: bar.advance(row, work)
        bar.update(row, completed=total)


def _share_out(plan: Plan, store: Store, advance: Advance) -> None:
    """Leave to other processes the chunks that they are training, and take over if they stop."""

    def left_after_a_round(tasks: list[Task]) -> list[Task]:
        jobs = [(task.group.slots, _into_store(plan.grid, task, store, advance)) for task in tasks]
        stored = workers.run_long(jobs)
        return [task for task, is_stored in zip(tasks, stored, strict=True) if not is_stored]

    if tasks := left_after_a_round(plan.tasks):
        logging.getLogger("mqjax").warning(
            f"Waiting for {units.counted(len(tasks), 'chunk')} that another process is training. "
            f"To train them here instead, delete {store.lock_path(tasks[0].ids).parent}."
        )
    while tasks:
        time.sleep(POLL_SECONDS)
        tasks = left_after_a_round(tasks)


def _in_memory(grid: Grid, task: Task, advance: Advance) -> Generator[None, None, Runs]:
    with precision(task.group.experiment.dtype):
        training = Training(task.group, task.chunk)
        yield from _pauses(task, training, advance)
        return _finished(grid, task, training)[0]


def _into_store(
    grid: Grid, task: Task, store: Store, advance: Advance
) -> Generator[None, None, bool]:
    """Return whether the chunk is stored, which it is unless another process is training it."""
    with claim(store.lock_path(task.ids)) as ours, precision(task.group.experiment.dtype):
        if store.results.holds(task.ids):
            advance(task.seconds)  # another process got there first
            return True
        if not ours:
            return False
        training = Training(task.group, task.chunk, _restore(store, task))
        saved_at = time.monotonic()
        try:
            for _ in _pauses(task, training, advance):
                if time.monotonic() - saved_at > CHECKPOINT_SECONDS:
                    _checkpoint(store, task, training)
                    saved_at = time.monotonic()
                yield
        except GeneratorExit:
            _checkpoint(store, task, training)
            raise
        store.results.write(*_finished(grid, task, training), str(jax.default_device.value))
        store.checkpoints.path(task.ids).unlink(missing_ok=True)
        return True


def _pauses(task: Task, training: Training, advance: Advance) -> Iterator[None]:
    """Train to the end, yielding wherever there is more to do."""
    for updates in training.pieces():
        advance(task.seconds * updates / task.updates)
        if training.step < task.group.experiment.clock.updates:
            yield


def _checkpoint(store: Store, task: Task, training: Training) -> None:
    state, arrays, seconds = training.snapshot()
    store.checkpoints.write(
        task.ids, arrays, state=state, step=training.step, lanes=len(task.chunk), seconds=seconds
    )


def _restore(store: Store, task: Task) -> Snapshot | None:
    """Not the plan's checkpoint but the latest, since another process may have gone further."""
    if (saved := store.checkpoints.read(task.ids)) is None:
        return None
    about, arrays = saved
    if about["versions"] != versions():
        return None
    return Snapshot(about.get("state", {}), arrays, about["seconds"])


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
    return Runs(task.ids, settings, columns), weights


def _settings(grid: Grid, config_ids: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    def described(config: Config) -> dict[str, Any]:
        return config.settings.model_dump() | {"problem_id": f"p{config.problem.fingerprint[:7]}"}

    return {name: described(grid.configs[name]) for name in config_ids}
