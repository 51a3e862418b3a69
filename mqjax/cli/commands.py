"""One function for each command. Tables go to standard output, progress to standard error."""

import json
import sys
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from mqjax import bench as benchmark
from mqjax import exact, papers, problems, reports, tuning, units
from mqjax.cli import printing
from mqjax.envs import FiniteMDP, check_env
from mqjax.figures import bench as bench_figure
from mqjax.figures import papers as paper_figures
from mqjax.figures import report as report_figures
from mqjax.figures import studies as study_figures
from mqjax.settings import NAMES, Settings, parse, read_settings
from mqjax.spelling import choice
from mqjax.studies import STUDIES
from mqjax.sweeps import planning, run, slurm
from mqjax.sweeps.grid import expand
from mqjax.sweeps.store import Store, load, make_folder

_MAX_JOBS = 16


def sweep(options: Namespace) -> None:
    flags = {name: value for name in NAMES if (value := getattr(options, name)) is not None}
    settings = read_settings(options.file) if options.file else {}
    variants = [
        {k: v for k, v in one.items() if k not in flags} for one in settings.get("variants", [])
    ]
    grid = expand(settings | flags | {"variants": variants})
    if options.out is None and not options.dry_run:
        raise ValueError("--out is missing. Name a folder for the results, or use --dry-run.")
    if not options.slurm and (options.slurm_option or options.max_jobs is not None):
        raise ValueError("--max-jobs and --slurm-option have no effect without --slurm. Add it.")
    for settings, problem, *_ in grid.configs.values() if options.metric else ():
        reports.check_metric(options.metric, settings, isinstance(problem.env, FiniteMDP))

    store = Store(options.out or "")
    plan = planning.make(grid, store if options.out else None, options.memory)
    print(plan, file=sys.stdout if options.dry_run else sys.stderr, flush=True)
    if options.dry_run:
        return
    if options.slurm:
        _train_on_slurm(plan, store, options)
        if (plan := planning.make(grid, store, options.memory)).tasks:
            raise OSError(
                f"the Slurm job ended with {units.counted(plan.new_runs, 'run')} unfinished; see "
                f"{store.folder / 'slurm'}. The same command resumes them."
            )
    _report(run.carry_out(plan, store, progress=True), store.folder, options)


def report(options: Namespace) -> None:
    _report(load(options.out), Store(options.out).folder, options)


def reproduce(options: Namespace) -> None:
    def sweep(settings: Mapping[str, Any], folder: Path) -> pd.DataFrame:
        plan = planning.make(expand(settings), store := Store(folder), memory=None)
        return run.carry_out(plan, store, progress=True)

    names = [choice("experiment", name, [*papers.SWEEPS, *STUDIES]) for name in options.names]
    seeds = {} if options.seeds is None else {"seeds": options.seeds}
    expand({"problem": "star"} | seeds)  # refuse bad seeds before any tuning
    for name in dict.fromkeys(names or papers.SWEEPS):
        folder = Path(options.out).expanduser() / name
        if comparisons := STUDIES.get(name):
            each = [tuning.tuned(one, sweep, folder, **seeds) for one in comparisons]
            for one, results in zip(comparisons, each, strict=True):
                print(one.title)
                summary = reports.summarize(results, one.metric)
                printing.summary(summary, [*one.varied, "learning_rate"])
            figure = study_figures.draw(comparisons, each)
        else:
            results = sweep(papers.SWEEPS[name] | seeds, folder)
            printing.summary(reports.summarize(results, "q_bias" if name == "bias" else None))
            figure = paper_figures.draw(name, results)
        print(f"Results: {folder}")
        _save(figure, folder.parent, name)


def check(options: Namespace) -> None:
    settings = parse(Settings, vars(options))
    name, problem = problems.find(settings.problem, settings.env_params)
    check_env(problem.env)
    print(f"{name}: no fault found.")


def analyze(options: Namespace) -> None:
    axes = {
        f"{name}s": [
            getattr(parse(Settings, {"problem": options.problem, name: v}), name) for v in values
        ]
        for name in ("depth", "eta", "breadth")
        if (values := getattr(options, name))
    }
    problem = {
        name: getattr(options, name) for name in ("problem", "env_params", "discount", "features")
    }
    analysis = exact.analyze(problem, **axes)
    if options.json:
        print(json.dumps(analysis))
    else:
        printing.analysis(options.problem, analysis)


def bench(options: Namespace) -> None:
    grid, rows = benchmark.grid(options.problem, options.depth, options.breadth), []
    folder = make_folder(Path(options.out).expanduser())
    for note in grid.notes:
        print(f"note: {note}", file=sys.stderr)
    with run.progress_bar(len(grid.configs), show=True) as advance:
        for row in benchmark.measure(grid.configs.values()):
            rows.append(row)
            advance(1)
    table = benchmark.tabulate(rows)
    printing.costs(table)
    _write_csv(table, folder / "bench.csv")
    _save(bench_figure.draw(table), folder, "bench")


def _train_on_slurm(plan: planning.Plan, store: Store, options: Namespace) -> None:
    most = _MAX_JOBS if options.max_jobs is None else options.max_jobs
    if jobs := slurm.submit(plan, store, most, dict(options.slurm_option), options.memory):
        array = jobs[0].job_id.partition("_")[0]
        print(
            f"Submitted job {array} with {len(jobs)} tasks. It outlives this command; to end it:",
            file=sys.stderr,
        )
        print(f"  scancel {array}", file=sys.stderr, flush=True)
        with run.progress_bar(len(jobs), show=True) as advance:
            slurm.wait(jobs, advance)


def _report(results: pd.DataFrame, folder: Path, options: Namespace) -> None:
    summary = reports.summarize(results, options.metric)
    printing.summary(summary)
    printing.differences(reports.compare(results, metric=options.metric), summary)
    for table, path in (summary, options.csv), (results, options.rows_csv):
        if path is not None:
            _write_csv(table, Path(path).expanduser())
    for name, figure in report_figures.draw(results, summary):
        _save(figure, folder / "figures", name)


def _write_csv(table: pd.DataFrame, path: Path) -> None:
    # A spreadsheet would take the name "=1.json" for a formula; "./" names the same file.
    names = table.columns.intersection(["problem", "data", "features", "rule"])
    safe = {name: table[name].str.replace(r"^(?=[=+\-@\t\r])", "./", regex=True) for name in names}
    if "ranges" in table:  # and "-1:1" too
        safe["ranges"] = " " + table["ranges"]
    path.parent.mkdir(parents=True, exist_ok=True)
    table.assign(**safe).to_csv(path, index=False)
    print(f"Table: {path}")


def _save(figure: Figure, folder: Path, name: str) -> None:
    folder.mkdir(exist_ok=True)
    for suffix in "png", "pdf":
        figure.savefig(folder / f"{name}.{suffix}", dpi=200)
    print(f"Figure: {folder / name}.png and .pdf", flush=True)
