"""Sweeps that are stopped, extended and shared. The kills are real ones, on real processes."""

import contextlib
import json
import os
import signal
import sys

import jax
import numpy as np
import pandas as pd
import pytest
import safetensors
from processes import assert_same_results, ending, sweeping, wait_until

import mqjax as mq
from mqjax.config.problems.data import LOGS
from mqjax.config.settings import Settings
from mqjax.sweeps.grid import expand
from mqjax.sweeps.store import Store

# Chaotic, so that one wrong bit after a resume would show.
LONG = {"problem": "cartpole", "depth": 2, "steps": 1_500_007, "buffer_size": 5000, "seeds": 3}
SHORT = {"problem": "bias", "steps": 500, "log_points": 5, "seeds": 3}
OFTEN = "import mqjax.sweeps.run as run; run.CHECKPOINT_SECONDS = 0"


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    mq.sweep(LONG, out)
    return out


@pytest.mark.parametrize(
    "kill", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda s: s.name
)
@pytest.mark.slow
def test_a_killed_sweep_resumes_from_its_checkpoint_to_the_same_bits(kill, unbroken, tmp_path):
    with sweeping(LONG, tmp_path, setup=OFTEN) as process:
        wait_until(lambda: any(tmp_path.glob("checkpoints/*.safetensors")), process)
        process.send_signal(kill)
        assert ending(process)[0] == (-kill if kill == signal.SIGKILL else 128 + kill)
    assert 0 < mq.plan(LONG, tmp_path).simulator_calls < mq.plan(LONG).simulator_calls
    mq.sweep(LONG, tmp_path)
    assert_same_results(tmp_path, unbroken)
    assert not any(tmp_path.glob("checkpoints/*.safetensors"))


@pytest.mark.slow
def test_a_stop_between_checkpoints_writes_one_that_a_larger_sweep_can_use(tmp_path, monkeypatch):
    def interrupted(total, show):
        return contextlib.nullcontext(lambda work: os.kill(os.getpid(), signal.SIGUSR1))

    settings = SHORT | {"steps": 30_000_000, "seeds": 1}
    earlier = signal.signal(
        signal.SIGUSR1, lambda *_: (signal.signal(signal.SIGUSR1, signal.SIG_IGN), sys.exit())
    )
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr("mqjax.sweeps.run.progress_bar", interrupted)
        mq.sweep(settings, tmp_path)
    signal.signal(signal.SIGUSR1, earlier)
    (checkpoint,) = Store(tmp_path).checkpoints.entries()
    larger = mq.plan(settings | {"seeds": 40, "eta": [0, 0.1]}, tmp_path)
    assert larger.simulator_calls == 80 * 30_000_000 - checkpoint.about["step"] < 80 * 30_000_000


@pytest.mark.slow
def test_a_full_disk_loses_nothing(unbroken, tmp_path):
    # No file may pass 50 kB, which is less than a checkpoint.
    full = f"{OFTEN}; import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))"
    with sweeping(LONG, tmp_path, setup=full) as process:
        status, message = ending(process)
    assert status == 1 and "make room" in message and not any(tmp_path.glob("*/.*.partial"))
    mq.sweep(LONG, tmp_path)
    assert_same_results(tmp_path, unbroken)


@pytest.mark.slow
def test_two_processes_share_a_folder_and_the_work(unbroken, tmp_path):
    trained = tmp_path / "trained"
    setup = f"""{OFTEN}
finished = run._finished
def noted(grid, task, training):
    with open({str(trained)!r}, "a") as file:
        file.write("".join(str(seed) for _, seed in task.ids))
    return finished(grid, task, training)
run._finished = noted"""
    with sweeping(LONG, tmp_path, setup=setup) as one, sweeping(LONG, tmp_path, setup=setup) as two:
        assert ending(one)[0] == ending(two)[0] == 0
    assert sorted(trained.read_text()) == ["0", "1", "2"]
    assert_same_results(tmp_path, unbroken)


def test_only_what_is_new_is_trained(tmp_path):
    first = mq.sweep(SHORT, tmp_path)
    files = {path: path.stat().st_mtime_ns for path in tmp_path.glob("runs/*")}
    assert mq.plan(SHORT | {"steps": "5e2", "eta": 0}, tmp_path).new_runs == 0
    wider = SHORT | {"seeds": 5, "learning_rate": [0.1, 0.2]}
    assert mq.plan(wider, tmp_path).new_runs == 2 + 5
    results = mq.sweep(wider, tmp_path)
    assert sum(len(entry.ids) for entry in Store(tmp_path).results.entries()) == 10
    assert files == {path: path.stat().st_mtime_ns for path in files}
    np.testing.assert_allclose(results["q_error"], mq.sweep(wider)["q_error"], rtol=1e-5)
    pd.testing.assert_frame_equal(mq.sweep(SHORT, tmp_path), first)


def test_every_changed_setting_gets_new_results(tmp_path):
    base = {"problem": "cartpole", "schedule": "decaying"}
    changes = {
        "problem": "acrobot",
        "depth": 2,
        "eta": 1e-9,
        "learning_rate": 0.031,
        "schedule": "constant",
        "decay_steps": 301,
        "optimizer": "adam",
        "discount": 0.98,
        "steps": 200_001,
        "batch_size": 2,
        "bins": 3,
        "width": 0.6,
        "initial_weights": 1,
        "source": "buffer",
        "buffer_size": 7,
        "epsilon_start": 0.9,
        "epsilon_end": 0,
        "epsilon_fraction": 1,
        "block": 8,
        "time_limit": 9,
        "log_points": 3,
        "eval_episodes": 2,
        "norm": "sum",
        "ranges": "-1:1 -1:1 -1:1 -1:1",
        "env_params": {"gravity": 9},
        "model": "learned",
        "dtype": "float64",
        "act_depth": 1,
        "learn_from": "all",
        "store": "transitions",
        "gradient_clip": 1,
    }
    finite = [
        {"problem": "star", "depth": 2} | one
        for one in (
            {},
            {"breadth": 2},
            {"features": "tabular"},
            {"beam": 1},
            {"estimator": "double"},
            {"sampling": "common"},
        )
    ]
    rules = [
        {"rule": "coupled"},
        {"rule": "coupled", "second_rate": 0.5},
        *({"rule": "target-network", name: 7} for name in ("target_period", "clip")),
        *({"rule": "regularized-target", name: 7} for name in ("inner_radius", "outer_radius")),
        {"problem": "star", "feature_scale": "unit"},
    ]
    np.savez(
        tmp_path / "logs",
        **dict.fromkeys(LOGS, np.ones(2)) | dict.fromkeys(LOGS[::3], np.eye(2, 4)),
    )
    learned = {"data": tmp_path / "logs.npz"}
    parts = [
        learned,
        *(learned | {name: 7} for name in ("model_units", "model_rate", "model_updates")),
        *({"features": name} for name in ("tile", "fourier", "network")),
        {"features": "tile", "tilings": 3},
        {"features": "fourier", "order": 2},
        *({"features": "network", name: 3} for name in ("hidden_units", "hidden_layers")),
    ]
    mq.save_q(tmp_path / "q", mq.experiment(base).q)
    parts += [
        {"initial_q": tmp_path / "q"},
        {"preset": "pqn"},
        {"eval_episodes": 2, "eval_depth": 1},
        {"features": "network", "layer_norm": True},
        *({"problem": "Catch-bsuite", "network": kind} for kind in ("mlp", "cnn")),
        {"source": "rollouts"},
        *({"source": "rollouts", name: 2} for name in ("actors", "horizon", "epochs", "n_step")),
        {"source": "rollouts", "trace": 0.5},
    ]
    variants = [{}, *rules, *parts, *({name: value} for name, value in changes.items()), *finite]
    assert {name for variant in variants for name in variant} == Settings.model_fields.keys()
    assert len(expand(base | {"variants": variants}).configs) == len(variants)


def test_ids_do_not_change_between_versions():
    assert list(expand({"problem": ["star", "cartpole"], "depth": 4}).configs) == [
        "ce0b08ffbbdf405a",
        "c1f0e9d724c30140",
    ]


def test_files_carry_their_format_and_the_library_versions(tmp_path):
    mq.sweep(SHORT, tmp_path)
    with safetensors.safe_open(next(tmp_path.glob("runs/*")), "numpy") as file:
        about = json.loads(file.metadata()["mqjax"])
    assert about["format"] == 2 and about["versions"]["jax"] == jax.__version__


@pytest.mark.slow
def test_every_local_device_is_used(tmp_path):
    settings = SHORT | {"seeds": 16}
    four = os.environ | {"JAX_NUM_CPU_DEVICES": "4", "JAX_DEFAULT_DEVICE": "cpu"}
    with sweeping(settings, tmp_path, env=four) as process:
        assert ending(process)[0] == 0
    assert len({entry.about["device"] for entry in Store(tmp_path).results.entries()}) == 4
    np.testing.assert_allclose(
        mq.load(tmp_path)["q_error"], mq.sweep(settings)["q_error"], rtol=1e-5
    )
