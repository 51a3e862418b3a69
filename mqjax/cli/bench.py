"""`mqjax bench`: the cost and the accuracy of a target."""

import sys
from argparse import Namespace
from pathlib import Path

from mqjax.cli import printing
from mqjax.cli.output import save, write_csv
from mqjax.plots import bench as bench_figure
from mqjax.reports import bench as benchmark
from mqjax.sweeps import run
from mqjax.sweeps.store import make_folder


def main(options: Namespace) -> None:
    names = "problem", "depth", "breadth", "sampling", "discount", "env_params"
    grid, rows = benchmark.grid(**{name: getattr(options, name) for name in names}), []
    folder = make_folder(Path(options.out).expanduser())
    for note in grid.notes:
        print(f"note: {note}", file=sys.stderr)
    with run.progress_bar(len(grid.configs), show=True) as advance:
        for row in benchmark.measure(grid.configs.values()):
            rows.append(row)
            advance(1)
    table = benchmark.tabulate(rows)
    printing.costs(table)
    write_csv(table, folder / "bench.csv")
    save(bench_figure.draw(table), folder, "bench")
