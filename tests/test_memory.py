"""Memory is set by a budget, and not by the steps or the size of the tree. XLA is the witness."""

import gc
from functools import lru_cache

import jax
import numpy as np
import pytest
from jax.extend.backend import get_backend

import mqjax as mq
from mqjax._xla import backend, devices
from mqjax._xla.compiled import Compiled
from mqjax.lookahead.targets import Request
from mqjax.training import loop, programs


def measured_bytes(task):
    lanes = task.group.lanes(task.chunk)
    progress = Compiled(loop.init)(lanes)
    return Compiled(loop.advance, whole=False).peak_bytes(progress, lanes, np.int32(0))


@pytest.mark.slow
def test_ten_times_the_steps_take_no_more_memory():
    settings = {"problem": "star", "source": "replay", "buffer_size": 100, "depth": 2}
    short, long = (mq.plan(settings | {"steps": steps}).tasks[0] for steps in (10_000, 100_000))
    assert measured_bytes(short) == measured_bytes(long)


@pytest.mark.parametrize(
    "settings",
    [
        {"problem": "cartpole", "seeds": 500},
        {"problem": "acrobot", "depth": 9, "buffer_size": 1000},
        {"problem": "bias", "depth": 8, "breadth": 4},
    ],
    ids=lambda settings: settings["problem"],
)
@pytest.mark.slow_after(1)
def test_chunks_keep_within_the_budget_and_the_plans_estimate(settings):
    plan = mq.plan(settings, memory=0.01 * len(devices.slots()))
    task = plan.tasks[0]
    assert measured_bytes(task) <= task.group.peak_bytes(len(task.chunk)) <= 0.01 * 2**30


def test_finished_programs_are_let_go_and_none_is_compiled_twice(monkeypatch, compilations):
    def alive():
        gc.collect()
        return len(get_backend().live_executables())

    monkeypatch.setattr(programs, "KEPT", 2)
    monkeypatch.setattr(programs, "kept", lru_cache(2)(programs.kept.__wrapped__))
    settings = {"problem": "two-state", "log_points": 1, "seeds": 200}  # in several chunks
    before = alive()
    mq.sweep(settings | {"steps": [41, 42, 43, 44]})
    assert len(compilations) == 4 * 2 and alive() - before <= 2 * 2  # a start, and the steps
    mq.sweep(settings | {"steps": 41})  # the cheapest, which came last
    assert len(compilations) == 4 * 2


def test_training_again_compiles_nothing(compilations):
    keys, settings = jax.random.split(jax.random.key(0), 3), {"problem": "bias", "steps": 45}
    mq.train(keys, mq.experiment(settings))
    compilations.clear()
    gc.collect()
    mq.train(keys, mq.experiment(settings | {"learning_rate": 0.2}))
    assert not compilations


def test_the_plan_counts_the_programs_that_are_kept():
    plan = mq.plan({"problem": "two-state", "steps": [1, 2, 3]})
    assert "72 MiB for programs" in repr(plan)


def test_a_small_budget_changes_no_result():
    settings = {
        "problem": "star",
        "depth": 4,
        "breadth": 3,
        "steps": 60,
        "log_points": 3,
        "batch_size": 2,
    }
    small = 4e-5 * len(devices.slots())
    assert mq.plan(settings, memory=small).tasks[0].group.layout.max_leaves < 6**3
    np.testing.assert_allclose(
        mq.sweep(settings, memory=small)["q_error"], mq.sweep(settings)["q_error"], rtol=1e-5
    )


@pytest.mark.slow
def test_a_tree_of_thirty_million_leaves_needs_no_room_for_them():
    # Only one path of actions pays, so the target is right only if every branch is searched.
    depth, states = 26, np.arange(28)
    wanted = np.random.default_rng(0).integers(2, size=28)
    after = np.where(np.arange(2) == wanted[:, None], np.minimum(states + 1, 27)[:, None], 27)
    env = mq.envs.FiniteMDP(np.eye(28)[after], np.zeros((28, 2)))
    q = mq.LinearQ(mq.features.Tabular(28), np.tile(states == depth, (2, 1)))
    root = jax.random.key(0), env, q, np.int32(0), np.int32(wanted[0])
    assert mq.build_target(*root, depth=depth, discount=0.9) == pytest.approx(0.9**depth, rel=1e-5)
    if backend.on_cpu():
        assert Request(*root, mq.Lookahead(depth), np.float32(0.9)).peak_bytes() < 2**20
