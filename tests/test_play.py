"""`mqjax play` rebuilds the run that was stored, and runs no code that only results name."""

import json
import sys

import jax
import numpy as np
import pytest
from PIL import Image

import mqjax as mq
from mqjax.cli import main, play

TWO_STATE = {
    "problem": "two-state",
    "depth": [1, 8],
    "steps": 5000,
    "learning_rate": 0.1,
    "seeds": 2,
    "log_points": 2,
}
SHORT = {"steps": 200, "seeds": 1, "log_points": 2}
OWN = """
from pathlib import Path
import jax
import mqjax as mq

def make():
    Path("ran").touch()
    return mq.envs.FiniteMDP(transitions=[[[0, 1]], [[0, 1]]], rewards=[[1], [2]], time_limit=3)

def phi(observation):
    return jax.nn.one_hot(observation, 2)

class Rule(mq.QLearning):
    pass
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Depth 1 diverges."""
    out = tmp_path_factory.mktemp("two-state")
    return out, mq.sweep(TWO_STATE, out)


@pytest.fixture
def command(capsys):
    def run(*arguments):
        capsys.readouterr()
        return main(["play", *map(str, arguments)]), "".join(capsys.readouterr())

    return run


@pytest.fixture
def calls(monkeypatch):
    """The arguments of each rollout."""
    seen = []
    monkeypatch.setattr(play, "rollout", lambda *a, **k: seen.append((a, k)) or mq.rollout(*a, **k))
    return seen


def test_the_best_run_is_played(folder, command, calls):
    out, results = folder
    best = results[results["step"] == TWO_STATE["steps"]].sort_values("q_error").iloc[0]
    status, printed = command(out, "--time-limit", 5)
    assert status == 0 and f"config {best['config_id']}, seed {best['seed']}" in printed
    assert "depth = 8" in printed and "return 0 in 5 steps, cut at the time limit" in printed
    weights = mq.load_weights(out)[best["config_id"], best["seed"]]
    np.testing.assert_array_equal(calls[0][0][2].weights, weights)
    (figure,) = out.glob("figures/play-*.png")
    assert str(figure) in printed


def test_refusals(folder, command):
    out, results = folder
    lost = results.loc[results["depth"] == 1, "config_id"].iloc[0]
    for flags, message in {
        (): "--time-limit 100",
        ("--config-id", lost): f"every seed of config {lost} diverged",
        ("--config-id", lost, "--seed", 1): "--seed 1 of config",
        ("--config-id", "c0"): lost,
        ("--seed", 7): "from 0 to 1",
        ("--episode-seed", -1): "--episode-seed=-1",
        ("--time-limit", 0): "time_limit=0",
        ("--time-limit", 5, "--depth", -1): "depth=-1",
        ("--problem", "bias"): "problem='bias'",
    }.items():
        status, printed = command(out, *flags)
        assert status == 2 and message in printed, flags


@pytest.mark.slow
def test_own_code_must_be_named_again(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (source := tmp_path / "played.py").write_text(OWN)
    mq.sweep(SHORT | {"problem": "played:make"}, "out")
    (tmp_path / "ran").unlink()
    status, printed = command("out")
    assert status == 2 and "--problem 'played:make'" in printed and not (tmp_path / "ran").exists()
    for name in "played:make", f"{source}:make":
        status, printed = command("out", "--problem", name)
        assert status == 0 and "in 3 steps" in printed
    source.write_text(OWN.replace("[2]]", "[20]]"))
    status, printed = command("out", "--problem", "played:make")
    assert status == 2 and "have changed" in printed


@pytest.mark.slow
def test_own_features_and_rules_too(tmp_path, monkeypatch, command):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (source := tmp_path / "played_parts.py").write_text(OWN)
    features, rule = f"{source}:phi", f"{source}:Rule"
    mq.sweep(SHORT | {"problem": "two-state", "features": features, "rule": rule}, tmp_path)
    status, printed = command(tmp_path, "--features", features)
    assert status == 2 and f"name it again: --rule '{rule}'" in printed
    assert command(tmp_path, "--features", features, "--rule", rule, "--time-limit", 2)[0] == 0


@pytest.mark.slow
def test_a_grid_becomes_a_gif_and_a_tree_can_act(tmp_path, command, calls):
    mq.sweep(SHORT | {"problem": "Catch-bsuite"}, tmp_path)
    status, printed = command(tmp_path, "--depth", 2, "--episode-seed", 4)
    assert status == 0 and "in 9 steps, terminated" in printed
    assert calls[0][0][0] == jax.random.key(4) and calls[0][1]["depth"] == 2
    with Image.open(next(tmp_path.glob("figures/*-episode4-depth2.gif"))) as gif:
        assert gif.n_frames == 10


@pytest.mark.slow
def test_a_bound_and_float64_are_kept(tmp_path, command, calls):
    rule = {"rule": "truncated-target", "clip": 0.25, "dtype": "float64"}
    mq.sweep(SHORT | rule | {"problem": "FrozenLake-v1"}, tmp_path)
    assert command(tmp_path)[0] == 0
    q = calls[0][0][2]
    assert q.bound == 0.25 and q.weights.dtype == np.float64


@pytest.mark.slow
def test_several_problems_and_an_edited_file(tmp_path, command):
    file, mdp = tmp_path / "mdp.json", {"transitions": [[[0, 1]], [[0, 1]]], "discount": 0.9}
    file.write_text(json.dumps(mdp | {"rewards": [[1], [2]]}))
    mq.sweep(SHORT | {"problem": [file, "bias"]}, tmp_path)
    for problem in file, "bias":
        status, printed = command(tmp_path, "--time-limit", 3, "--problem", problem)
        assert status == 0 and f"problem = {problem}" in printed
    file.write_text(json.dumps(mdp | {"rewards": [[1], [3]]}))
    status, printed = command(tmp_path, "--time-limit", 3, "--problem", file)
    assert status == 2 and "have changed" in printed


@pytest.mark.slow
def test_logs_have_nothing_to_play_in(tmp_path, command):
    seen = np.arange(40) % 4
    logs = {"observations": seen, "next_observations": (seen + 1) % 4, "actions": seen % 2}
    np.savez(file := tmp_path / "logs.npz", **logs, rewards=seen / 4, terminals=seen == 3)
    mq.sweep(SHORT | {"problem": file}, tmp_path)
    status, printed = command(tmp_path)
    assert status == 2 and "no simulator" in printed
