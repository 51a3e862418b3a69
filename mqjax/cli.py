"""The `mqjax` command: argument parsing and printing. Heavy imports wait until they are needed."""

import argparse
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mqjax import papers

if TYPE_CHECKING:
    import pandas as pd


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        options.command(options)
    except (ValueError, OSError) as error:
        print(f"mqjax: {error}", file=sys.stderr)
        return 2 if isinstance(error, ValueError) else 1
    except KeyboardInterrupt:
        print("mqjax: interrupted", file=sys.stderr)
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="mqjax", description="Q-learning that converges with function approximation."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    about = "run the experiments of multi Q-learning's paper and draw its figures"
    reproduce = commands.add_parser("reproduce", help=about, description=about)
    reproduce.add_argument(
        "names", nargs="*", metavar="NAME", help=f"{', '.join(papers.SWEEPS)}; all by default"
    )
    reproduce.add_argument(
        "--out", required=True, metavar="DIR", help="results go in DIR/NAME, figures beside it"
    )
    reproduce.add_argument(
        "--seeds", metavar="N", help="runs of each setting; by default 5, or 32 on cartpole"
    )
    reproduce.set_defaults(command=_reproduce)
    return parser


def _reproduce(options: argparse.Namespace) -> None:
    from mqjax import checks, paper_figures
    from mqjax.sweeps.run import sweep

    names = [checks.choice("experiment", name, papers.SWEEPS) for name in options.names]
    seeds = {} if options.seeds is None else {"seeds": options.seeds}
    for name in dict.fromkeys(names or papers.SWEEPS):
        folder = Path(options.out).expanduser() / name
        results = sweep(papers.SWEEPS[name] | seeds, folder, progress=True)
        _print_summary(name, results, "q_bias" if name == "bias" else None)
        figure = paper_figures.draw(name, results)
        for suffix in (".png", ".pdf"):
            figure.savefig(folder.with_suffix(suffix), dpi=200)
        print(f"Results: {folder}\nFigure:  {folder}.png and .pdf\n", flush=True)


def _print_summary(title: str, results: "pd.DataFrame", metric: str | None) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    from mqjax import reports

    metric, varied = metric or reports.default_metric(results), reports.varied_settings(results)
    headers = *varied, "diverged", "final", "mean over the run"
    table = Table(
        *(Column(header, justify="right") for header in headers),
        title=f"{title}: {metric}, mean ± standard error",
        box=box.SIMPLE,
    )
    for row in reports.summarize(results, metric).to_dict("records"):
        estimates = (_estimate(row[name], row[f"{name}_se"]) for name in ("final", "run_mean"))
        table.add_row(
            *(str(row[name]) for name in varied), f"{row['diverged']} of {row['seeds']}", *estimates
        )
    Console(markup=False, highlight=False).print(table)


def _estimate(mean: Any, error: Any) -> str:
    return f"{mean:.4g} ± {error:.2g}" if math.isfinite(error) else f"{mean:.4g}"
