import json
import re
import subprocess
import sys

import matplotlib.image
import numpy as np
import pandas as pd
import pytest
from oracles import REFERENCE

import mqjax as mq
from mqjax.cli import main


def test_importing_starts_nothing():
    program = """
import sys, jax
flags = dict(jax.config.values)
import mqjax as mq
mq.train, mq.build_targets, mq.sweep, mq.features, mq.envs.make("Acrobot-v1")
from jax._src import xla_bridge
assert not xla_bridge.backends_are_initialized()
assert flags.items() <= jax.config.values.items()
assert not {"matplotlib", "gymnax"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_help_imports_no_jax():
    command = [sys.executable, "-X", "importtime", "-m", "mqjax", "reproduce", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "two-state" in done.stdout and " jax" not in done.stderr


def test_reproduce_stores_results_and_draws_the_figure(tmp_path, capsys):
    out = tmp_path / "my [red] $results.v1"
    assert main(["reproduce", "Two-State", "--out", str(out), "--seeds", "3"]) == 0
    printed = capsys.readouterr()
    assert "3 of 3" in printed.out and str(out) in printed.out and "100%" in printed.err
    assert len(mq.load(out / "two-state")) == 3 * 3 * 100
    assert matplotlib.image.imread(out / "two-state.png").std() > 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["star", "strar"], "Did you mean 'star'"),
        (["--seeds", "0"], "seeds=0"),
        (["--seeds", "2.5"], "seeds='2.5'"),
    ],
)
def test_bad_input_exits_with_one_message_and_writes_nothing(arguments, message, tmp_path, capsys):
    assert main(["reproduce", *arguments, "--out", str(tmp_path / "out")]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and not (tmp_path / "out").exists()


def run(capsys, *arguments):
    try:
        status = main(list(map(str, arguments)))
    except SystemExit as exit:
        status = exit.code
    return status, *capsys.readouterr()


SWEEP = """
problem = "bias"
steps = 1_007
seeds = 4
log_points = 10
bins = [2, 4]
learning_rate = [0.05, 0.5]

[[variants]]
depth = 1

[[variants]]
depth = 2
breadth = [1, 2]
"""


@pytest.fixture
def file(tmp_path):
    (tmp_path / "sweep.toml").write_text(SWEEP)
    return tmp_path / "sweep.toml"


def test_a_sweep_from_a_file_ends_in_tables_and_figures(file, tmp_path, capsys):
    out, summary, rows = tmp_path / "out", tmp_path / "summary.csv", tmp_path / "new/rows.csv"
    status, printed, progress = run(capsys, "sweep", file, "--out", out)
    assert status == 0 and "24 to train" in progress and "paired by seed" in printed
    for kind in "curves", "learning_rate", "depth", "breadth", "depth-breadth":
        assert matplotlib.image.imread(out / f"figures/bias-{kind}.png").std() > 0
        assert (out / f"figures/bias-{kind}.pdf").read_bytes().startswith(b"%PDF")

    status, again, _ = run(capsys, "report", out, "--csv", summary, "--rows-csv", rows)
    assert status == 0 and sorted(again.splitlines()[:10]) == sorted(printed.splitlines()[:10])
    stored = mq.load(out)
    np.testing.assert_allclose(pd.read_csv(rows)["q_error"], stored["q_error"])
    finals = stored[stored["step"] == 1007].groupby("config_id")["q_error"].mean()
    np.testing.assert_allclose(
        pd.read_csv(summary, index_col="config_id")["final"].sort_index(), finals
    )


def test_a_dry_run_prints_the_plan_and_does_nothing(file, tmp_path, capsys, compilations):
    status, plan, _ = run(capsys, "sweep", file, "--out", tmp_path / "out", "--dry-run")
    assert status == 0 and not compilations and not (tmp_path / "out").exists()
    calls = 1007 * 4 * 2 * (1 + 3 + 5)
    for pattern in (
        "runs +24 ",
        "compilations +3\n",
        f"simulator calls +{calls:,}\n",
        "peak memory +[0-9.]+ .iB",
        "estimated time +roughly",
        "bins has no effect here",
    ):
        assert re.search(pattern, plan)


def test_flags_override_a_file_and_its_variants(file, capsys):
    _, plan, _ = run(
        capsys,
        "sweep",
        file,
        "--dry-run",
        "--DEPTH=3",
        "--learning_rate",
        "1e-3,0.001",
        "--seeds",
        "1e1",
    )
    assert "20 (2 settings × 10 seeds)" in plan and f"{1007 * 10 * (7 + 21):,}" in plan


def test_a_file_as_people_save_it_is_the_same_sweep(file):
    clean = mq.plan(mq.read_settings(file)).grid
    typed = SWEEP.replace('problem = "bias"', 'Problem = "BIAS"').replace("1_007", "1.007e3")
    typed = typed.replace("0.05", '"5e-2"').replace(
        "[[variants]]\ndepth = 1", "[[variants]]\nDepth = 1.0\neta = 0"
    )
    file.write_bytes(b"\xef\xbb\xbf" + typed.replace("\n", "\r\n").encode())
    assert mq.plan(mq.read_settings(file)).grid[:2] == clean[:2]


@pytest.mark.parametrize(
    ("contents", "flags", "message"),
    [
        (b'problem = "star"\ndepht = 2', [], "'depht' is unknown. Did you mean 'depth'"),
        (b'problem = "star"', ["--learning-rat3", "1"], "Did you mean '--learning-rate'"),
        (b"problem = star", [], "line 1"),
        ('problem = "star"'.encode("utf-16"), [], "not UTF-8"),
        (b'problem = "star"\n[variants]\ndepth = 2', [], "[[variants]]"),
        (b'problem = "star"', ["--steps", "10,007"], "commas inside a number"),
        (b'problem = "star"', ["--breadth", "2.5"], "breadth='2.5' is not a whole number"),
        (b'problem = "cartpole"', ["--depth", "40"], "Lower the depth"),
        (b'problem = "acrobot"', ["--memory", "0.001"], "Lower buffer_size"),
        (b'problem = "star"', ["--metric", "regret"], "metric='regret'"),
        (b'problem = "star"', ["--metric", "episode_return"], "does not apply to star"),
        (b'problem = "star"', ["--max-jobs", "2"], "without --slurm"),
        (b'problem = "nowhere.json"', [], "cannot be read"),
    ],
)
def test_a_bad_sweep_is_refused_in_one_line(contents, flags, message, file, capsys, compilations):
    file.write_bytes(contents)
    status, printed, errors = run(capsys, "sweep", file, *flags, "--out", file.parent / "out")
    (line,) = errors.splitlines()
    assert status == 2 and message in line and not printed
    assert not compilations and not (file.parent / "out").exists()


def test_a_files_name_stays_text(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = r"=$\\oops$ [red]a,b.json"
    (tmp_path / name).write_text(json.dumps(REFERENCE["problems"]["bias"]))
    flags = "--steps", 50, "--seeds", 1, "--out", "out", "--csv", "out.csv"
    status, printed, _ = run(capsys, "sweep", f"--problem={name}", *flags)
    assert status == 0 and name in printed and len(list(tmp_path.glob("out/figures/*.png"))) == 1
    assert list(pd.read_csv("out.csv")["problem"]) == [f"./{name}"]


def test_analyze_prints_json_or_a_table_that_ends_in_advice(capsys):
    status, printed, _ = run(
        capsys, "analyze", "no-solution", "--depth", "1,2", "--eta", "0.5", "--json"
    )
    found = json.loads(printed)
    assert status == 0 and found.keys() >= REFERENCE["analysis"]["no-solution"].keys()
    assert [point["q"] is None for point in found["fixed_points"]] == [True, False]
    assert [(point["depth"], point["eta"]) for point in found["combined"]] == [(2, 0.5)]
    np.testing.assert_allclose(found["rpbe"][0]["q"], [[5, 10]])

    lines = run(capsys, "analyze", "three-cycle", "--breadth", "2")[1].splitlines()
    assert "unstable (locally)" in next(line for line in lines if line.split()[:2] == ["0", "2"])
    assert "not proved" in lines[-3] and "depth 1 is stable, but not 2 or 5" in lines[-1]
    assert "error 0" in run(capsys, "analyze", "two-state", "--discount", "0.5")[1].splitlines()[-1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["cartpole"], "Use a finite problem"),
        (["star", "--discount", "1"], "discount=1.0"),
        (["star", "--depth", "0"], "depth=0"),
        (["star", "--eta=-1"], "eta=-1.0"),
    ],
)
def test_analyze_refuses_in_one_line(arguments, message, capsys):
    status, printed, errors = run(capsys, "analyze", *arguments)
    assert status == 2 and not printed and message in errors and errors.count("\n") == 1


@pytest.mark.slow_after(0)
def test_bench_writes_a_table_and_a_plot(tmp_path, capsys):
    status, printed, notes = run(
        capsys, "bench", "--depth", "1,3", "--breadth", "1,2", "--out", tmp_path
    )
    table = pd.read_csv(tmp_path / "bench.csv")
    assert status == 0 and "predicted" in printed and "breadth has no effect" in notes
    assert list(table["simulator_calls"]) == [1, 7, 1, 7, 21]
    assert list(table["deterministic"]) == [True, True, False, False, False]
    assert (table[["seconds", "compile_seconds", "peak_bytes"]] > 0).all(axis=None)
    predicted = table["predicted_seconds"].to_numpy()
    np.testing.assert_allclose(predicted[2:] / predicted[2], [1, 2**2, 4**2])
    assert matplotlib.image.imread(tmp_path / "bench.png").std() > 0
