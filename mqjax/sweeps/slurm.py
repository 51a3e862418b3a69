"""A sweep as a Slurm array job, through submitit. Every task writes to the one results folder."""

import itertools
import os
import subprocess
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from mqjax import checks, plugins
from mqjax.assembly import assemble
from mqjax.ids import Identifier
from mqjax.sweeps import planning, run
from mqjax.sweeps.grid import Grid
from mqjax.sweeps.planning import Plan
from mqjax.sweeps.store import Store
from mqjax.sweeps.tables import RunId
from mqjax.training import costs

# Checkpoints make a requeued task cheap, so a modest time limit and many requeues suit any sweep.
_DEFAULTS = {"name": "mqjax", "timeout_min": 60, "cpus_per_task": 1}
_MAX_REQUEUES = 1000
_SLOWEST_POLL_SECONDS = 60


@dataclass
class Shard:
    """One task of the array."""

    grid: Grid
    runs: set[RunId]
    store: Store
    memory: float | None

    def __call__(self) -> None:
        identify = Identifier()
        for config_id in {config_id for config_id, _ in self.runs}:
            if (config := self.grid.configs[config_id]).users_code and identify(
                config
            ) != config_id:
                names = " or ".join(code.name for code in config.users_code)
                raise ValueError(
                    f"{names} computes something else here than when this job was submitted. It "
                    "was edited, or this node has another JAX. Submit again."
                )
        plan = planning.make(self.grid, self.store, self.memory, self.runs)
        print(
            f"Process {os.getpid()}: {plan.new_runs} of {len(self.runs)} runs to train", flush=True
        )
        run.train_tasks(plan, self.store, progress=False)

    def checkpoint(self) -> Any:
        """submitit calls this at a time-out or pre-emption, and requeues what it returns."""
        return _submitit().helpers.DelayedSubmission(self)


def submit(
    plan: Plan, store: Store, max_jobs: int, options: Mapping[str, Any], memory: float | None
) -> list[Any]:
    """Submit what is left of a plan as at most `max_jobs` tasks; `options` are submitit's."""
    checks.count("max_jobs", max_jobs, "Use the most array tasks to submit.")
    options = _DEFAULTS | dict(options)
    if memory is None and "mem_gb" in options:
        memory = checks.scalar("mem_gb", options["mem_gb"], "(0, inf)", "Use a number.") / 2
    pending = {run for task in plan.tasks for run in task.ids}
    shards = [
        Shard(plan.grid, runs, store, memory)
        for runs in _split(plan.grid, max_jobs)
        if runs & pending
    ]
    if not shards:
        return []
    store.prepare()
    # submitit reads a % in its folder as a placeholder, and Slurm does too.
    if "%" in str(store.folder.resolve()):
        raise ValueError(
            f"out={str(store.folder)!r} has a % in its path, which Slurm expands. Rename it."
        )
    # Tasks inherit this, and need it to find the user's modules.
    folders = [str(code.folder) for code in _users_code(plan.grid)]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*folders, os.getenv("PYTHONPATH")]))
    try:
        executor = _submitit().AutoExecutor(
            store.folder / "slurm",
            cluster=options.pop("cluster", "slurm"),
            slurm_max_num_timeout=_MAX_REQUEUES,
            local_max_num_timeout=_MAX_REQUEUES,
        )
        executor.update_parameters(**options)
        return executor.submit_array(shards)
    except (AssertionError, NameError, RuntimeError, ValueError) as error:
        raise ValueError(
            f"nothing was submitted with the Slurm options {options}: {error}"
        ) from None


def wait(jobs: list[Any], advance: Callable[[float], None]) -> None:
    """Return when every task has ended, well or badly."""
    began = time.monotonic()
    while jobs:
        # Ask ever less often, to spare the cluster's controller.
        time.sleep(min(1 + (time.monotonic() - began) / 20, _SLOWEST_POLL_SECONDS))
        unfinished = _unfinished(jobs)
        advance(len(jobs) - len(unfinished))
        jobs = unfinished


def _unfinished(jobs: list[Any]) -> list[Any]:
    if not isinstance(jobs[0], _submitit().SlurmJob):
        return [job for job in jobs if not job.done()]
    # submitit's `done` needs Slurm's accounting to notice a killed task; the queue does not.
    command = ["squeue", "--me", "--array", "--noheader", "--format=%i"]
    answer = subprocess.run(command, capture_output=True, text=True)
    queued = answer.stdout.split()
    return [job for job in jobs if answer.returncode or job.job_id in queued]


def _split(grid: Grid, shards: int) -> list[set[RunId]]:
    """Stretches of equal cost. They ignore what is stored, so a rerun finds its checkpoints."""
    runs: list[RunId] = []
    prices: list[float] = []
    for config_ids in planning.by_structure(grid):
        experiment = assemble(grid.configs[config_ids[0]])
        runs += itertools.product(config_ids, grid.seeds)
        prices += [experiment.steps * costs.estimate(experiment).update_ns] * (
            len(runs) - len(prices)
        )
    middles = np.cumsum(prices) - np.divide(prices, 2)
    owners = (middles / sum(prices) * shards).astype(int)
    return [
        {runs[index] for index in np.flatnonzero(owners == owner)} for owner in np.unique(owners)
    ]


def _users_code(grid: Grid) -> set[plugins.Plugin]:
    return {code for config in grid.configs.values() for code in config.users_code}


def _submitit() -> Any:
    try:
        import submitit
    except ImportError:
        raise ValueError("--slurm needs submitit. Install it with: pip install submitit") from None
    return submitit
