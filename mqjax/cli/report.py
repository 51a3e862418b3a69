"""`mqjax report`: tables and figures from stored results."""

from argparse import Namespace
from pathlib import Path

import pandas as pd

from mqjax import reports
from mqjax.cli import printing
from mqjax.cli.output import save, write_csv
from mqjax.plots import report as report_figures
from mqjax.sweeps.store import Store, load


def main(options: Namespace) -> None:
    report_on(load(options.out), Store(options.out).folder, options)


def report_on(results: pd.DataFrame, folder: Path, options: Namespace) -> None:
    summary = reports.summarize(results, options.metric)
    printing.summary(summary)
    printing.differences(reports.compare(results, metric=options.metric), summary)
    for table, path in (summary, options.csv), (results, options.rows_csv):
        if path is not None:
            write_csv(table, Path(path).expanduser())
    for name, figure in report_figures.draw(results, summary):
        save(figure, folder / "figures", name)
