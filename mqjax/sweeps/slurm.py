"""A sweep as a Slurm array job, through submitit. Every task writes to the one results folder."""

import itertools
import logging
import os
import re
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mqjax._util import checks
from mqjax._util.refusal import Refusal
from mqjax._xla import devices
from mqjax.config import user_code
from mqjax.config.build import assemble
from mqjax.config.ids import Identifier
from mqjax.sweeps import planning, run, slurm_options, slurm_queue
from mqjax.sweeps.grid import Grid
from mqjax.sweeps.planning import Plan
from mqjax.sweeps.store import Store
from mqjax.sweeps.tables import RunId
from mqjax.training import costs

_SLOWEST_POLL_SECONDS = 60
_MOST_FAILED_POLLS = 10  # in a row: seconds at first, and later enough for a controller to restart
_LARGEST_NODE_GIB = 4096
# Reasons for waiting that a free node does not end, such as a time limit above the partition's.
_STUCK = re.compile("^Partition|PerJob|Never|Invalid|Bad|held", re.IGNORECASE)


@dataclass
class Shard:
    """One task of the array."""

    grid: Grid
    runs: set[RunId]
    store: Store
    memory: float | None

    def __call__(self) -> None:
        signal.signal(signal.SIGTERM, _on_sigterm)  # which submitit ignores
        identify = Identifier()
        for config_id in {config_id for config_id, _ in self.runs}:
            config = self.grid.configs[config_id]
            if config.users_code and identify(config) != config_id:
                names = " or ".join(code.name for code in config.users_code)
                raise Refusal(
                    f"{names} computes something else here than when this job was submitted. It "
                    "was edited, or this node has another JAX. Submit again."
                )
        plan = planning.make(self.grid, self.store, self.memory, self.runs)
        print(
            f"Process {os.getpid()}: {plan.new_runs} of {len(self.runs)} runs to train", flush=True
        )
        run.train_tasks(plan, self.store, progress=False)

    def checkpoint(self) -> Any:
        """submitit calls this on its warning signal, requeues what it returns, and exits."""
        for number in signal.SIGTERM, _warning_signal():  # neither may cut the way out short
            signal.signal(number, signal.SIG_IGN)
        return _submitit().helpers.DelayedSubmission(self)


def _on_sigterm(number: int, frame: Any) -> None:
    """Exit, which writes the checkpoints as Ctrl-C does, and come back unless cancelled."""
    signal.signal(number, signal.SIG_IGN)  # Slurm repeats it, also to the squeue started here
    job = _submitit().JobEnvironment()
    if job.cluster == "slurm" and slurm_queue.needs_requeue(job.job_id):
        signal.raise_signal(_warning_signal())
    raise SystemExit(128 + number)


def _warning_signal() -> signal.Signals:
    return signal.Signals[f"SIG{_submitit().JobEnvironment.USR_SIG}"]


def memory_to_plan_with(memory: float | None) -> float:
    """GiB for a plan made here, which must refuse no run that a task with `memory` could hold.

    A login node often allows each user little, and shares that among many more cores.
    """
    if memory is not None:
        checks.scalar("memory", memory, "(0, inf)", "Use a number of GiB.")
    return (memory or _LARGEST_NODE_GIB) * len(devices.slots())


def submit(
    plan: Plan, store: Store, max_jobs: int, options: Mapping[str, Any], memory: float | None
) -> list[Any]:
    """Submit what is left of a plan as at most `max_jobs` tasks; `options` are submitit's."""
    checks.count("max_jobs", max_jobs, "Use the most array tasks to submit.")
    pending = {run for task in plan.tasks for run in task.ids}
    shards = [
        Shard(plan.grid, runs, store, memory)
        for runs in _split(plan.grid, max_jobs)
        if runs & pending
    ]
    return submit_calls(shards, plan.grid, store, options)


def submit_calls(
    calls: Sequence[Callable[[], Any]], grid: Grid, store: Store, options: Mapping[str, Any]
) -> list[Any]:
    """A task of one array for each call. They can import the user's code that `grid` names."""
    parameters = slurm_options.parameters(options)
    if not calls:
        return []
    store.prepare()
    # submitit reads a % in its folder as a placeholder, and Slurm does too.
    if "%" in str(store.folder.resolve()):
        raise Refusal(
            f"out={str(store.folder)!r} has a % in its path, which Slurm expands. Rename it."
        )
    # Tasks inherit this, and need it to find the user's modules.
    folders = [str(code.folder) for code in _users_code(grid)]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*folders, os.getenv("PYTHONPATH")]))
    of_executor = {
        key: parameters.pop(key)
        for key in list(parameters)
        if key == "cluster" or key.endswith(("_python", "_max_num_timeout"))
    }
    try:
        executor = _submitit().AutoExecutor(store.folder / "slurm", **of_executor)
        executor.update_parameters(**parameters)
        with slurm_options.environment(options):
            return executor.submit_array(calls)
    except (AssertionError, NameError, RuntimeError, ValueError) as error:
        raise Refusal(f"nothing was submitted with the Slurm options {options}: {error}") from None


def wait(jobs: list[Any], advance: Callable[[float], None], clusters: str | None = None) -> None:
    """Return when every task has ended, well or badly."""
    began, failures, told = time.monotonic(), 0, set[str]()
    while jobs:
        # Ask ever less often, to spare the cluster's controller.
        time.sleep(min(1 + (time.monotonic() - began) / 20, _SLOWEST_POLL_SECONDS))
        try:
            unfinished, failures = _unfinished(jobs, clusters), 0
        except OSError as error:
            if (failures := failures + 1) < _MOST_FAILED_POLLS:
                continue
            raise OSError(
                f"squeue failed {failures} times in a row ({error}). The job goes on: run the "
                "same command when it has ended."
            ) from None
        for reason in set(filter(_STUCK.search, unfinished.values())) - told:
            logging.getLogger("mqjax").warning("Slurm is holding tasks back: %s", reason)
            told.add(reason)
        advance(len(jobs) - len(unfinished))
        jobs = list(unfinished)


def _unfinished(jobs: list[Any], clusters: str | None) -> dict[Any, str]:
    """Each with the reason why it waits."""
    if not isinstance(jobs[0], _submitit().SlurmJob):
        return {job: "" for job in jobs if not job.done()}
    # submitit's `done` needs Slurm's accounting to notice a killed task; the queue does not.
    reasons = slurm_queue.reasons(clusters)
    return {job: reasons[job.job_id] for job in jobs if job.job_id in reasons}


def _split(grid: Grid, shards: int) -> list[set[RunId]]:
    """Stretches of equal cost. They ignore what is stored, so a rerun finds its checkpoints."""
    runs: list[RunId] = []
    prices: list[float] = []
    for config_ids in planning.by_structure(grid):
        experiment = assemble(grid.configs[config_ids[0]])
        runs += itertools.product(config_ids, grid.seeds)
        prices += [experiment.clock.updates * costs.estimate(experiment).update_ns] * (
            len(runs) - len(prices)
        )
    middles = np.cumsum(prices) - np.divide(prices, 2)
    owners = (middles / sum(prices) * shards).astype(int)
    return [
        {runs[index] for index in np.flatnonzero(owners == owner)} for owner in np.unique(owners)
    ]


def _users_code(grid: Grid) -> set[user_code.Plugin]:
    return {code for config in grid.configs.values() for code in config.users_code}


def _submitit() -> Any:
    try:
        import submitit
    except ImportError:
        raise Refusal("--slurm needs submitit. Install it with: pip install submitit") from None
    return submitit
