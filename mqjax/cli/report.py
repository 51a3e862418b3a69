"""`mqjax report`: tables and figures from stored results."""

from argparse import Namespace
from pathlib import Path

import pandas as pd

from mqjax import plots, reports
from mqjax.cli import printing
from mqjax.cli.output import save, write_csv
from mqjax.plots import report as report_figures
from mqjax.sweeps.store import Store, load


def main(options: Namespace) -> None:
    report_on(load(options.out), Store(options.out).folder, options, options.metric)


def report_on(results: pd.DataFrame, folder: Path, options: Namespace, metric: str | None) -> None:
    """Named arms have a table and a figure of their own, and all other runs the usual ones."""
    is_named = results.reindex(columns=["name"])["name"].notna()
    named, others, tables = results[is_named], results[~is_named], []
    if len(others):
        tables.append(summary := reports.summarize(others, metric))
        printing.summary(summary)
        printing.differences(reports.compare(others, metric=metric), summary)
    if len(named):
        tables.append(reports.compare_arms(named, metric=metric))
        printing.arms(tables[-1])
    for table, path in (pd.concat(tables), options.csv), (results, options.rows_csv):
        if path is not None:
            write_csv(table, Path(path).expanduser())
    for name, figure in report_figures.draw(others, summary) if len(others) else ():
        save(figure, folder / "figures", name)
    if len(named):
        save(plots.arms(named, metric), folder / "figures", "arms")
