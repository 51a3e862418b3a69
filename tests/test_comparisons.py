"""Named arms, budgets, and tuning on other seeds."""

import time

import jax
import numpy as np
import pandas as pd
import pytest

import mqjax as mq
from mqjax.cli import main
from mqjax.comparisons import arms, budgets, tuning
from mqjax.sweeps.store import Store

# Steps of 1e-4 get nowhere, and at depth 1 any larger ones diverge sooner.
FILE = """
problem = "two-state"
learning_rate = [0.0001, 0.1, 0.01]
tune = ["learning_rate"]
tuning_seeds = 2
budget_calls = 4_000
seeds = 3
log_points = 10

[[variants]]
name = "=Q-learning"

[[variants]]
name = "depth 4"
depth = 4
"""
BIAS = {"problem": "bias", "seeds": 2, "log_points": 2}


def steps_of(settings, out=None):
    return [config.settings.steps for config in mq.plan(settings, out).grid.configs.values()]


def test_a_file_is_tuned_trained_reported_and_resumed(tmp_path, capsys, compilations):
    (file := tmp_path / "arms.toml").write_text(FILE)
    settings, out = mq.read_settings(file), tmp_path / "out"
    assert mq.plan(settings).runs == 2 * 3 + 2 * 3 * 2
    assert main(["sweep", str(file), f"--out={out}", f"--csv={tmp_path / 'arms.csv'}"]) == 0
    printed = capsys.readouterr().out
    assert "=Q-learning chose learning_rate = 0.0001, at the edge" in printed
    assert (out / "figures/arms.pdf").exists()
    assert pd.read_csv(tmp_path / "arms.csv")["name"].tolist() == [" =Q-learning", "depth 4"]

    compilations.clear()
    results, trials = mq.sweep(settings, out), mq.load(out / "tuning")
    assert not compilations and not mq.plan(settings, out).tasks
    pd.testing.assert_frame_equal(results, mq.load(out))
    ends = results.groupby("name", sort=False)[["learning_rate", "step", "simulator_calls"]].last()
    assert ends.to_numpy().tolist() == [[1e-4, 4000, 4000], [0.1, 1000, 4000]]
    assert set(results["seed"]) == {0, 1, 2} and set(trials["seed"]) == {10**6, 10**6 + 1}
    assert main(["report", str(out)]) == 0 and capsys.readouterr().out == printed.replace(
        f"Table: {tmp_path / 'arms.csv'}\n", ""
    )

    settings["variants"][1]["name"] = "deep"  # a name is no part of an id
    assert not mq.plan(settings, out).tasks
    assert mq.sweep(settings, out)["name"].iloc[-1] == mq.load(out)["name"].iloc[-1] == "deep"


@pytest.mark.parametrize(
    "settings",
    [
        {"problem": "bias", "depth": 3, "breadth": 2, "batch_size": 3},
        {"problem": "cartpole", "depth": 2, "act_depth": 1},
        {"problem": "cartpole", "model": "learned", "depth": 2},
        {"problem": "FrozenLake-v1", "preset": "lookahead", "depth": 2, "actors": 3},
    ],
)
def test_a_budget_of_calls_buys_the_most_steps_that_fit(settings):
    (steps,) = steps_of(settings | {"budget_calls": 100_003})
    experiment = mq.experiment(settings | {"steps": steps})
    more = steps + (experiment.source.size if "preset" in settings else 1)
    assert experiment.simulator_calls(steps) <= 100_003 < experiment.simulator_calls(more)


def test_schedules_span_each_arms_own_run():
    plan = mq.plan({"problem": "cartpole", "budget_calls": 40_000, "depth": [1, 2]})
    falls = [float(task.group.experiment.source.exploration.steps[0]) for task in plan.tasks]
    assert sorted(set(falls)) == [5000, 10_000]


def test_a_pace_is_measured_once_and_stored(tmp_path, monkeypatch):
    monkeypatch.setattr(budgets, "_MEASURING_SECONDS", 0.05)
    settings = BIAS | {"budget_seconds": 0.01, "learning_rate": [0.1, 0.2]}
    assert "1 pace to measure" in repr(mq.plan(settings, tmp_path))
    assert not list(tmp_path.iterdir())
    results = mq.sweep(settings, tmp_path)
    (entry,) = Store(tmp_path).paces.entries()
    pace = entry.about["seconds_per_step"]
    assert set(results["steps"]) == {int(0.01 / pace)}
    assert set(results["name"]) == {"learning_rate = 0.1", "learning_rate = 0.2"}

    monkeypatch.setattr(budgets, "_timed", None)
    pd.testing.assert_frame_equal(mq.sweep(settings, tmp_path), results)
    assert steps_of(settings | {"budget_seconds": 3, "seeds": 9}, tmp_path) == [int(3 / pace)] * 2


def test_seconds_leave_evaluation_out(monkeypatch):
    """On a clock by which an update takes 1 ms, and an evaluation an hour."""
    from mqjax.training import runner

    now, advance = [0.0], runner.Training._advance

    def slowly(self, until):
        now[0] += (until - self.step) / 1000 + 3600 * (until // 500 - self.step // 500)
        advance(self, until)

    monkeypatch.setattr(runner.Training, "_advance", slowly)
    monkeypatch.setattr(runner, "time", type(time)("clock"))
    runner.time.perf_counter = lambda: now[0]
    settings = BIAS | {"seeds": 1, "steps": 1000, "eval_episodes": 1, "time_limit": 2}
    np.testing.assert_allclose(mq.sweep(settings)["seconds"], [0.5, 1])


@pytest.mark.slow_after(0)
def test_an_arm_chooses_on_some_problems_for_all():
    """Alone, two-state would choose the step size at which it diverges more slowly."""
    settings = BIAS | {"problem": ["bias", "two-state"], "steps": 300, "tune_on": "bias"}
    results = mq.sweep(settings | {"learning_rate": [1e-4, 0.3], "tune": "learning_rate"})
    assert results.groupby("problem")["learning_rate"].first().tolist() == [0.3, 0.3]


def test_tuning_seeds_are_never_those_of_the_result():
    settings = BIAS | {"eta": [0, 1], "tune": "eta", "first_seed": 999_999, "seeds": 5}
    plan = mq.plan(settings)
    assert len(plan.trials.grid.seeds) == 4 and not {*plan.trials.grid.seeds} & {*plan.grid.seeds}


def test_an_edge_is_one_that_has_values_beyond_it():
    axes = {"depth": [1, 2, 4], "eta": ["0", "0.1"], "learning_rate": [1.0, 2.0, 3.0]}
    (arm,) = arms.read(BIAS | axes | {"tune": list(axes)})
    assert tuning.at_edge(arm, {"depth": 1, "eta": "0", "learning_rate": 1.0}) == ["learning_rate"]
    assert tuning.at_edge(arm, {"depth": 4, "eta": "0.1", "learning_rate": 2.0}) == ["depth", "eta"]


def test_an_inner_length_takes_the_place_of_an_outer_one(tmp_path, capsys):
    variants = [{"name": "a"}, {"name": "b", "steps": 7}]
    assert steps_of(BIAS | {"budget_calls": 50, "variants": variants}) == [50, 7]
    (file := tmp_path / "arms.toml").write_text(FILE)
    assert main(["sweep", str(file), "--steps=100", "--dry-run"]) == 0
    assert "simulator calls  4,500\n" in capsys.readouterr().out  # (3 + 6) × 100 × (1 + 4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"budget_calls": 10, "steps": 10}, "each set the length of a run"),
        ({"budget_calls": 3, "depth": 3}, "budget_calls=3 does not pay for one step"),
        ({"budget_calls": 1e15}, "past the limit"),
        ({"budget_seconds": 0}, "budget_seconds=0"),
        ({"budget_seconds": [1, 2]}, "budget_seconds=.* is not a finite number"),
        ({"tune": "learning_rat"}, "Did you mean 'learning_rate'"),
        ({"tune": "learning_rate"}, "no arm has values of it"),
        ({"tune": "problem"}, "tune='problem' is unknown"),
        ({"tune_on": "star"}, "no use without tune"),
        ({"tune": "eta", "eta": [0, 1], "metric": "weight_norm"}, "no measure of quality"),
        ({"tune": "eta", "eta": [0, 1], "tuning_seeds": 0}, "tuning_seeds=0"),
        ({"variants": [{"name": "a"}, {"name": "a", "eta": 1}]}, "that of 2 arms"),
        ({"variants": [{"tuning_seeds": 2}]}, "inside a variant"),
        ({"name": 4}, "name=4 is not text"),
    ],
)
def test_mistakes_are_refused_in_the_plan(settings, message):
    with pytest.raises(ValueError, match=message):
        mq.plan(BIAS | settings)


def test_one_experiment_takes_no_budget():
    with pytest.raises(ValueError, match="budget_calls=100 is for sweeps"):
        mq.experiment({"problem": "bias", "budget_calls": 100})


def arm(name, curve, seconds):
    """Two seeds, 1 below and 1 above the curve."""
    steps = np.arange(1, len(curve) + 1)
    rows = {"name": name, "config_id": name, "problem": "p", "problem_id": "p", "diverged": False}
    rows |= {"step": steps, "simulator_calls": 10 * steps, "seconds": seconds * steps}
    each = (rows | {"seed": s, "eval_return": np.add(curve, 2.0 * s - 1)} for s in (0, 1))
    return pd.concat(map(pd.DataFrame, each))


def test_arms_are_compared_with_the_first():
    curves = {"base": [1, 2, 3, 6], "fast": [4, 8, 5, 9], "poor": [0, 0, 5, 5]}
    results = pd.concat([arm(name, curve, 2) for name, curve in curves.items()], ignore_index=True)
    table = mq.compare_arms(results)
    assert table["final_gain"].tolist() == table["final_gain_low"].tolist() == [0, 3, -1]
    np.testing.assert_array_equal(table["seconds_to_baseline"], [8, 3, np.nan])
    np.testing.assert_array_equal(table["simulator_calls_to_baseline"], [40, 15, np.nan])
    np.testing.assert_array_equal(table["speedup"], [1, 8 / 3, np.nan])
    assert mq.compare_arms(results, "POOR")["final_gain"].tolist() == [1, 4, 0]

    figure = mq.plots.arms(results, x="seconds")
    assert [text.get_text() for text in figure.legends[0].texts][:3] == list(curves)
    assert figure.axes[0].lines[1].get_xydata().tolist() == [[2, 4], [4, 8], [6, 5], [8, 9]]


def test_the_inventory_is_the_shop_that_its_description_gives():
    env, rng = mq.experiment({"problem": "inventory"}).env, np.random.default_rng(0)
    keys = jax.random.split(jax.random.key(0), 20_000)
    left, rewards, _ = jax.vmap(jax.tree.map(jax.numpy.asarray, env).step, (0, None, None))(
        keys, 3, 1
    )
    sold = np.minimum(rng.poisson(5, 200_000), 7)
    assert abs(left.mean() - (7 - sold).mean()) < 0.05
    assert abs(rewards.mean() - (3 * sold - 8 - 0.2 * (7 - sold)).mean()) < 0.15
