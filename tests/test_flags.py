"""Flags that are given twice, and output that is not UTF-8."""

import io
import json
import sys

import pytest
from matplotlib.figure import Figure

from mqjax.cli import main
from mqjax.cli.arguments import parser
from mqjax.config.settings import Settings


def test_every_axis_of_a_sweep_takes_the_values_of_each_repeat():
    for name in Settings.model_fields:
        options = parser().parse_args(["sweep", f"--{name}=1", f"--{name.upper()}", "2"])
        assert getattr(options, name) == ["1", "2"]


def test_a_repeated_axis_is_swept_in_full(capsys):
    flags = "--problem bias --depth 1,2 --depth 3,4 --depth 2 --steps 10 --seeds 1 --dry-run"
    assert main(["sweep", *flags.split()]) == 0
    assert f"simulator calls  {10 * (1 + 3 + 7 + 15)}\n" in capsys.readouterr().out


def test_repeats_in_bench_replace_its_defaults():
    flags = "--out o --depth 7 --problem bias --depth 8,9"
    options = parser().parse_args(["bench", *flags.split()])
    assert (options.problem, options.depth) == (["bias"], ["7", "8", "9"])
    assert options.breadth == ["1", "2", "4"]


def test_analyze_takes_each_repeated_value_once(capsys):
    flags = "--depth 1 --depth 2 --eta 0.5 --eta 2 --breadth 1 --breadth 1.0,2 --json"
    assert main(["analyze", "two-state", *flags.split()]) == 0
    found = json.loads(capsys.readouterr().out)
    assert [point["eta"] for point in found["rpbe"]] == [0.5, 2]
    trees = [(limit["depth"], limit["breadth"]) for limit in found["sampled_limits"]]
    assert trees == [(1, 1), (1, 2), (2, 1), (2, 2)]


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        ("sweep", "out memory metric csv rows-csv seeds first-seed max-jobs"),
        ("report out", "metric csv rows-csv"),
        ("reproduce", "out seeds"),
        ("analyze star", "env-params discount features"),
        ("check star", "env-params"),
        ("bench", "out"),
    ],
)
def test_a_flag_that_is_no_axis_has_one_value(command, flags, capsys):
    for flag in flags.split():
        with pytest.raises(SystemExit, match="2"):
            main([*command.split(), f"--{flag}=1", f"--{flag}=2"])
        (line,) = capsys.readouterr().err.splitlines()
        assert f"--{flag} is given twice" in line
    assert parser().parse_args(["sweep", "--seeds=3", "--seeds=3"]).seeds == "3"


@pytest.fixture(params=["cp1252", "ascii"])
def printed(request, monkeypatch):
    """Runs a command, and returns its status and what a reader of that encoding sees."""

    def run(*arguments):
        out, errors = (io.TextIOWrapper(io.BytesIO(), request.param) for _ in range(2))
        with monkeypatch.context() as patch:
            patch.setattr(sys, "stdout", out)
            patch.setattr(sys, "stderr", errors)
            try:
                status = main(list(map(str, arguments)))
            except SystemExit as exit:
                status = exit.code
        out.flush(), errors.flush()
        return status, (out.buffer.getvalue() + errors.buffer.getvalue()).decode(request.param)

    return run


def test_help_and_analysis_spell_out_what_the_encoding_lacks(printed):
    for command in "sweep", "report", "reproduce", "analyze", "check", "bench":
        status, text = printed(command, "--help")
        assert status == 0 and "\\u" not in text
    assert "alpha, the step size" in printed("sweep", "--help")[1]
    status, text = printed("analyze", "two-state", "--depth=1", "--eta=1")
    assert status == 0 and "(kappa = " in text and "(lambda = " in text and "\\u" not in text
    status, text = printed("sweep", "--problem=star", "--eta=much")
    assert status == 2 and "for eta, the weight decay" in text


def test_a_name_that_the_encoding_lacks_ends_no_command(printed, tmp_path, monkeypatch):
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: None)
    sweep = "sweep", "--problem=bias", "--steps=10", "--seeds=1", "--out"
    for command in sweep, ("report",):
        status, text = printed(*command, tmp_path / "結果")
        assert status == 0 and r"\u7d50\u679c" in text
