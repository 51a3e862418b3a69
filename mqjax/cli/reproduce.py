"""`mqjax reproduce`: the papers' experiments, and our studies."""

import shutil
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from mqjax import reports
from mqjax._util.refusal import Refusal
from mqjax._util.spelling import choice
from mqjax.cli import printing
from mqjax.cli.output import save, write_csv
from mqjax.cli.sweep import train
from mqjax.comparisons.stages import Stages
from mqjax.reproduce import paper_figures, papers, studies, study_figures
from mqjax.sweeps.store import make_folder


def main(options: Namespace) -> None:
    known = [*papers.SWEEPS, *studies.names()]
    names = dict.fromkeys(choice("experiment", name, known) for name in options.names)
    names = names or dict.fromkeys(papers.SWEEPS)
    if options.short and (others := names.keys() & papers.SWEEPS):
        raise Refusal(f"--short is for our studies, and {min(others)} is a paper's. Leave it out.")
    seeds = {} if options.seeds is None else {"seeds": options.seeds}
    for name in names:
        folder = Path(options.out).expanduser() / name
        if name in papers.SWEEPS:
            results = Stages(papers.SWEEPS[name] | seeds, folder, None).results(train)
            printing.summary(reports.summarize(results, "q_bias" if name == "bias" else None))
            figure = paper_figures.draw(name, results)
        else:
            figure = _study(name, folder, seeds, options.short)
        print(f"Results: {folder}")
        save(figure, folder.parent, name)


def _study(name: str, folder: Path, seeds: dict[str, Any], short: bool) -> Figure:
    comparisons, each, tables = studies.comparisons(name, short), [], []
    for one in comparisons:
        stages = Stages(one.settings | seeds, folder, None)
        print(f"{one.title}\n{stages.plan}", file=sys.stderr, flush=True)
        if not (copy := make_folder(folder) / one.file.name).exists():  # the user may edit it
            shutil.copyfile(one.file, copy)
        each.append(results := stages.results(train))
        tables.append(reports.compare_arms(results, metric=one.metric))
        printing.arms(tables[-1])
    write_csv(pd.concat(tables), folder.with_suffix(".csv"))
    return study_figures.draw(comparisons, each)
