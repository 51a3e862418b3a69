"""The command line. The flags of a sweep come from the declaration of its settings."""

import argparse
import re
from pathlib import Path
from typing import Any, NoReturn

from mqjax._util.spelling import choice
from mqjax.config.settings import CHOICES, OfArm, Settings, WholeSweep, is_mdp_file
from mqjax.reproduce import papers, studies


class _Store(argparse.Action):
    """Drops no value of a repeated flag: an axis grows, and any other flag must agree."""

    def __call__(self, parser: Any, options: Any, value: Any, flag: str | None = None) -> None:
        if flag is not None and (earlier := getattr(options, self.dest)) is not self.default:
            if isinstance(value, list):
                value = earlier + value
            elif value != earlier:
                parser.error(f"{flag} is given twice: {earlier!r} and {value!r}. Keep one.")
        setattr(options, self.dest, value)


class _Parser(argparse.ArgumentParser):
    """Reports a mistake in one line, and reads flags in any letter case."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.register("action", None, _Store)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        if args is not None and self.prog != "mqjax":
            args = list(map(self._respelt, args))
        return super().parse_known_args(args, namespace)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"mqjax: {message} (see `{self.prog} --help`)\n")

    def _respelt(self, argument: str) -> str:
        if not re.match(r"--[A-Za-z]", argument):
            return argument
        flag, equals, value = argument.partition("=")
        known = [name for name in self._option_string_actions if name.startswith("--")]
        try:
            return choice("flag", flag.replace("_", "-"), known) + equals + value
        except ValueError as error:
            self.error(str(error).partition(" Use one of")[0])


def parser() -> argparse.ArgumentParser:
    top = _Parser(
        prog="mqjax", description="Q-learning that converges with function approximation."
    )
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, about: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=about, description=about.capitalize() + ".")

    sweep = command("sweep", "train or resume a sweep, then report on it")
    sweep.add_argument("file", nargs="?", metavar="FILE.toml", help="settings; flags override them")
    sweep.add_argument("--out", metavar="DIR", help="the folder for results and figures")
    sweep.add_argument("--dry-run", action="store_true", help="print the plan and stop")
    sweep.add_argument(
        "--memory", type=float, metavar="GIB", help="the most that training may hold"
    )
    _add_report_flags(sweep)
    about_axes = "Commas make an axis, as in --depth 1,2,4, and so does repeating a flag."
    _add_settings(sweep.add_argument_group("settings", about_axes), Settings)
    _add_settings(sweep.add_argument_group("seeds and comparisons"), WholeSweep, OfArm)
    cluster = sweep.add_argument_group("Slurm")
    cluster.add_argument(
        "--slurm", action="store_true", help="train in an array job, and wait for it"
    )
    cluster.add_argument("--max-jobs", type=int, metavar="N", help="the most array tasks (16)")
    cluster.add_argument(
        "--slurm-option",
        action="append",
        default=[],
        type=_slurm_option,
        metavar="KEY=VALUE",
        help="a parameter of submitit: slurm_partition, timeout_min, cpus_per_task, gpus_per_node…",
    )

    report = command("report", "summarize a folder of results and draw its figures")
    report.add_argument("out", metavar="DIR")
    _add_report_flags(report)

    play = command("play", "draw an episode of a folder's best run, into its figures")
    play.add_argument("out", metavar="DIR")
    play.add_argument("--config-id", metavar="ID", help="instead of the best-ranked config")
    play.add_argument("--seed", type=int, metavar="N", help="instead of that config's best run")
    play.add_argument(
        "--episode-seed", type=int, default=0, metavar="N", help="of the episode's draws (0)"
    )
    play.add_argument(
        "--depth",
        type=int,
        metavar="N",
        help="act by a tree this deep; 0 by q alone (as in its evaluation)",
    )
    play.add_argument("--time-limit", type=int, metavar="N", help="instead of the run's")
    about_code = "Stored results never name code to run, so name the run's own again."
    code = play.add_argument_group("your own code", about_code)
    for name in "problem", "features", "rule":
        code.add_argument(f"--{name}", metavar="MODULE:NAME", help="as given to the sweep")

    reproduce = command("reproduce", "run the experiments of the two papers, or our studies")
    reproduce.add_argument(
        "names",
        nargs="*",
        metavar="NAME",
        help=f"{', '.join(papers.SWEEPS)} (all of those by default); {', '.join(studies.names())}",
    )
    reproduce.add_argument(
        "--out", required=True, metavar="DIR", help="for DIR/NAME and DIR/NAME.png"
    )
    reproduce.add_argument(
        "--seeds", metavar="N", help="runs of each setting (5; 32 on cartpole; a study's own)"
    )
    reproduce.add_argument(
        "--short", action="store_true", help="a study in short runs on few seeds, to try it"
    )

    analyze = command("analyze", "say whether a finite problem converges, and to what")
    analyze.add_argument("problem", metavar="PROBLEM", help="a name, a toy-text id or an MDP file")
    analyze.add_argument("--depth", type=_axis, help="(1 to 8)")
    analyze.add_argument("--eta", type=_axis, help="(0.01,0.1,0.5,2,6)")
    analyze.add_argument("--breadth", type=_axis, help="also find the biased limits at these")
    analyze.add_argument(
        "--sampling", type=_axis, help="of those limits: independent (default), common, stratified"
    )
    analyze.add_argument("--env-params", metavar="X", help="such as 'is_slippery = false'")
    analyze.add_argument("--discount", help="instead of the problem's")
    analyze.add_argument("--features", help="tabular, instead of the problem's")
    analyze.add_argument("--json", action="store_true", help="print everything, as JSON")

    check = command("check", "say what is wrong with an environment")
    check.add_argument("problem", metavar="PROBLEM", help="such as my_module:make")
    check.add_argument("--env-params", metavar="X", help="such as 'capacity = 20'")

    bench = command("bench", "measure a target's cost, and on a finite problem, its bias and error")
    for name, default in {
        "problem": "cartpole,star",
        "depth": "1,2,3,4,5,6",
        "breadth": "1,2,4",
        "sampling": "independent",
    }.items():
        bench.add_argument(f"--{name}", type=_axis, default=default, help=f"({default})")
    bench.add_argument("--env-params", metavar="X", help="such as 'states = 50'")
    bench.add_argument("--discount", help="instead of the problem's")
    bench.add_argument("--out", required=True, metavar="DIR", help="for bench.csv and bench.png")
    return top


def _add_report_flags(command: argparse.ArgumentParser) -> None:
    command.add_argument("--metric", help="a column of the results, such as q_bias or eval_return")
    command.add_argument("--csv", metavar="FILE", help="write the summary, a line per setting")
    command.add_argument("--rows-csv", metavar="FILE", help="write every logged step of every run")


def _add_settings(group: Any, *models: Any) -> None:
    fields = {name: field for model in models for name, field in model.model_fields.items()}
    fields.pop("metric", None)  # which is a flag of every report
    for name, field in fields.items():
        about = str(field.description) + (
            f": {', '.join(CHOICES[name])}" if name in CHOICES else ""
        )
        about += "" if field.is_required() or field.default in (None, ()) else f" ({field.default})"
        is_list = name in (*Settings.model_fields, "tune", "tune_on")
        flag, kind = f"--{name.replace('_', '-')}", _axis if is_list else str
        if name == "env_params":  # its commas belong to the table
            group.add_argument(
                flag, action="append", metavar="X", help=f"{about}; repeat for an axis"
            )
        else:
            group.add_argument(flag, type=kind, metavar="X", help=about)


def _axis(text: str) -> list[str]:
    """Values between commas. The name of a file that exists may have commas of its own."""
    if is_mdp_file(text) and Path(text).exists():
        return [text]
    if re.search(r"\d,0\d", text):
        raise argparse.ArgumentTypeError(
            f"{text!r} has commas inside a number, but commas separate values. "
            "Write 10_000, 1e4 or 0.01."
        )
    return [value.strip() for value in text.strip("[] ").split(",") if value.strip()]


def _slurm_option(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise argparse.ArgumentTypeError(f"{text!r} is not KEY=VALUE, such as timeout_min=30.")
    return key, value
