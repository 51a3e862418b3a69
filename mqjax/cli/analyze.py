"""`mqjax analyze`: the exact analysis of a finite problem."""

import json
from argparse import Namespace

from mqjax import exact
from mqjax.cli import printing
from mqjax.settings import Settings, parse


def main(options: Namespace) -> None:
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
