"""`mqjax analyze`: the exact analysis of a finite problem."""

import json
from argparse import Namespace
from typing import Any

from mqjax import exact
from mqjax.cli import printing
from mqjax.config.settings import Settings, parse


def main(options: Namespace) -> None:
    axes = {
        f"{name}s": _values(options.problem, name, texts)
        for name in ("depth", "eta", "breadth", "sampling")
        if (texts := getattr(options, name))
    }
    problem = {
        name: getattr(options, name) for name in ("problem", "env_params", "discount", "features")
    }
    analysis = exact.analyze(problem, **axes)
    if options.json:
        print(json.dumps(analysis))
    else:
        printing.analysis(options.problem, analysis)


def _values(problem: str, name: str, texts: list[str]) -> list[Any]:
    each = (parse(Settings, {"problem": problem, name: text}) for text in texts)
    return list(dict.fromkeys(getattr(settings, name) for settings in each))
