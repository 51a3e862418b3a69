"""`mqjax reproduce`: the papers' experiments, and our studies."""

from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from mqjax import reports
from mqjax._util.spelling import choice
from mqjax.cli import printing
from mqjax.cli.output import save
from mqjax.reproduce import paper_figures, papers, study_figures, tuning
from mqjax.reproduce.studies import STUDIES
from mqjax.sweeps import planning, run
from mqjax.sweeps.grid import expand
from mqjax.sweeps.store import Store


def main(options: Namespace) -> None:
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
                printing.summary(summary, also=["learning_rate"])
            figure = study_figures.draw(comparisons, each)
        else:
            results = sweep(papers.SWEEPS[name] | seeds, folder)
            printing.summary(reports.summarize(results, "q_bias" if name == "bias" else None))
            figure = paper_figures.draw(name, results)
        print(f"Results: {folder}")
        save(figure, folder.parent, name)
