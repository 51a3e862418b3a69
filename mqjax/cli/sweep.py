"""`mqjax sweep`: plan, train or resume, and report."""

import sys
from argparse import Namespace
from typing import Any

from mqjax import reports
from mqjax._util import units
from mqjax._util.refusal import Refusal
from mqjax.config.settings import NAMES, read_settings
from mqjax.envs import FiniteMDP
from mqjax.sweeps import planning, run, slurm, slurm_options
from mqjax.sweeps.grid import expand
from mqjax.sweeps.store import Store

_MAX_JOBS = 16


def main(options: Namespace) -> None:
    flags = {name: value for name in NAMES if (value := getattr(options, name)) is not None}
    settings = read_settings(options.file) if options.file else {}
    variants = [
        {k: v for k, v in one.items() if k not in flags} for one in settings.get("variants", [])
    ]
    grid = expand(settings | flags | {"variants": variants})
    if options.out is None and not options.dry_run:
        raise Refusal("--out is missing. Name a folder for the results, or use --dry-run.")
    if not options.slurm and (options.slurm_option or options.max_jobs is not None):
        raise Refusal("--max-jobs and --slurm-option have no effect without --slurm. Add it.")
    for settings, problem, *_ in grid.configs.values() if options.metric else ():
        reports.check_metric(options.metric, settings, isinstance(problem.env, FiniteMDP))
    cluster = slurm_options.read(options.slurm_option)
    memory = slurm.memory_to_plan_with(options.memory) if options.slurm else options.memory

    store = Store(options.out or "")
    plan = planning.make(grid, store if options.out else None, memory)
    print(plan, file=sys.stdout if options.dry_run else sys.stderr, flush=True)
    if options.dry_run:
        return
    if options.slurm:
        _train_on_slurm(plan, store, cluster, options)
        if (plan := planning.make(grid, store, memory)).tasks:
            raise OSError(
                f"the Slurm job ended with {units.counted(plan.new_runs, 'run')} unfinished; see "
                f"{store.folder / 'slurm'}. The same command resumes them."
            )
    results = run.carry_out(plan, store, progress=True)
    from mqjax.cli.report import report_on

    report_on(results, store.folder, options)


def _train_on_slurm(
    plan: planning.Plan, store: Store, cluster: dict[str, Any], options: Namespace
) -> None:
    most = _MAX_JOBS if options.max_jobs is None else options.max_jobs
    if jobs := slurm.submit(plan, store, most, cluster, options.memory):
        array, clusters = jobs[0].job_id.partition("_")[0], slurm_options.clusters(cluster)
        where = f" --clusters={clusters}" if clusters else ""
        print(
            f"Submitted job {array} with {len(jobs)} tasks. It outlives this command; to end it:",
            file=sys.stderr,
        )
        print(f"  scancel{where} {array}", file=sys.stderr, flush=True)
        with run.progress_bar(len(jobs), show=True) as advance:
            slurm.wait(jobs, advance, clusters)
