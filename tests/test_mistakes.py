"""Mistakes that are easy to make are named, and inputs that are easy to misread are read right."""

import datetime
import json
import re
import subprocess
import sys
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mqjax as mq
from mqjax.cli import main

KEY = jax.random.key(0)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


class Numbered(eqx.Module):
    """It counts from `first`, as if that were allowed."""

    first: int = 1
    num_actions, num_observations, time_limit = 2, 4, 10

    def reset(self, key):
        return jnp.int32(1)

    def step(self, key, state, action):
        return (state + action) % 4, 1.0, False

    def observe(self, state):
        return state + self.first


@pytest.mark.parametrize("first", [1, -1])
def test_check_env_names_the_range_of_observations(first):
    with pytest.raises(ValueError, match=rf"returned {4 if first > 0 else -1}.*from 0 to 3"):
        mq.check_env(Numbered(first))


@pytest.mark.parametrize("settings", [{}, {"model": "learned"}, {"features": "network"}])
@pytest.mark.slow_after(1)
def test_training_names_the_range_of_observations(settings):
    with pytest.raises(ValueError, match=r"returned 4.*from 0 to 3"):
        mq.sweep({"problem": Numbered, "steps": 200, "seeds": 1} | settings, "out")
    assert not list(Path("out").glob("runs/*"))


def test_an_observation_without_a_row_has_no_value():
    table = mq.features.Table(np.ones((20, 2, 1)))
    for q in (
        mq.LinearQ.zeros(mq.features.Tabular(4), 2),
        mq.LinearQ.zeros(table, 2),
        mq.NetworkQ.mlp(Numbered()),
    ):
        assert np.isnan([q(20), q(-1)]).all() and np.isfinite(q(3)).all()


class Coin(eqx.Module):
    """Guess the toss. With `cheats`, it comes from a key in the state."""

    cheats: bool = True
    num_actions, num_observations, time_limit = 2, 1, 100

    def reset(self, key):
        return key

    def step(self, key, state, action):
        after, toss = jax.random.split(state if self.cheats else key)
        return after, 1.0 * (jax.random.bernoulli(toss) == action), False

    def observe(self, state):
        return jnp.int32(0)


def test_draws_from_the_state_are_refused_wherever_a_tree_would_see_them():
    q = mq.LinearQ.zeros(mq.features.Tabular(1), 2)
    for call in (
        lambda: mq.check_env(Coin()),
        lambda: mq.evaluate(KEY, Coin(), q, depth=1, discount=0.9),
        lambda: mq.build_target(KEY, Coin(), q, KEY, 0, depth=2, discount=0.9),
        lambda: mq.plan({"problem": Coin, "depth": 2}),
    ):
        with pytest.raises(ValueError, match="from its state and not from its key"):
            call()
    assert "from its state and not from its key" in repr(mq.plan({"problem": Coin}))


def test_a_key_that_is_only_kept_in_the_state_is_fine():
    mq.check_env(fair := Coin(cheats=False))
    scores = mq.evaluate(KEY, fair, lambda _: jnp.zeros(2), depth=1, discount=0.9)
    assert scores.mean() == pytest.approx(50, abs=2)


class Overconfident(Coin):
    cheats: bool = False
    deterministic = True


class Impure(Numbered):
    first: int = 0

    def step(self, key, state, action):
        return state, np.random.default_rng().normal(), False


@pytest.mark.parametrize(
    ("problem", "message"), [(Overconfident, "deterministic is true"), (Impure, "impure")]
)
def test_sweeps_refuse_an_environment_whose_noise_would_be_lost(problem, message):
    with pytest.raises(ValueError, match=message):
        mq.plan({"problem": problem})


class Wrapping(Numbered):
    first: int = 0
    num_observations = None

    def reset(self, key):
        return jnp.uint8(1)

    def step(self, key, state, action):
        return jnp.int32(state) + 100, 0.0, False


def test_check_env_finds_an_integer_that_outgrows_its_field():
    with pytest.raises(ValueError, match="does not fit the dtype"):
        mq.check_env(Wrapping())


CARDS = """
import equinox as eqx, jax, jax.numpy as jnp, mqjax as mq

class Cards(eqx.Module):
    num_actions, time_limit, low, high = 2, 5, (0.0,), (3.0,)

    def reset(self, key):
        return jnp.zeros(3, bool)

    def step(self, key, used, action):
        def draw(now):
            key, toss = jax.random.split(now[0])
            return key, jax.random.randint(toss, (), 0, 3)

        _, card = jax.lax.while_loop(lambda now: used[now[1]], draw, draw((key, 0)))
        return used | (jnp.arange(3) == card), 1.0, used.sum() == 2

    def observe(self, used):
        return used.sum(keepdims=True) * 1.0

key, env = jax.random.key(0), Cards()
print(mq.build_target(key, env, lambda _: jnp.zeros(2), env.reset(key), 0, depth=5, discount=1))
settings = {"problem": Cards, "depth": 2, "steps": 2000, "discount": 0.5, "seeds": 1}
print(mq.sweep(settings)["episode_return"].iloc[-1])
"""


@pytest.mark.slow
def test_a_tree_never_steps_a_state_that_has_ended():
    """In a process of its own, since compiled code that hangs cannot be interrupted."""
    printed = subprocess.check_output([sys.executable, "-c", CARDS], text=True, timeout=300)
    assert printed.split() == ["3.0", "3.0"]


def logs(**changes):
    arrays = {"observations": [0, 0, 1, 1], "next_observations": [1, 0, 1, 0]}
    arrays |= {"actions": [0, 1, 0, 1], "rewards": -np.ones(4), "terminals": np.zeros(4)}
    np.savez("logs.npz", **arrays | changes)
    return {"problem": "logs.npz"}


def test_data_that_lacks_an_action_is_refused():
    with pytest.raises(ValueError, match="actions never holds 0"):
        mq.experiment(logs(actions=[1, 2, 1, 2]))
    np.savez("pairs.npz", states=np.zeros((2, 4)), actions=[0, 0])
    with pytest.raises(ValueError, match="actions never holds 1"):
        mq.experiment({"problem": "cartpole", "data": "pairs.npz"})


def test_the_plan_counts_the_pairs_that_logs_lack():
    assert "note" not in repr(mq.plan(logs()))
    assert "lack 1 of the 4 pairs" in repr(mq.plan(logs(actions=[0, 1, 0, 0])))


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


def test_an_unused_array_of_objects_is_never_read():
    expected = mq.plan(logs()).grid.configs.keys()
    assert mq.plan(logs(infos=np.array([Trap()] * 4))).grid.configs.keys() == expected
    with pytest.raises(ValueError, match="rewards cannot be read"):
        mq.plan(logs(rewards=np.array([Trap()] * 4)))
    assert not Path("unpickled").exists()


def test_a_buffer_of_one_is_online_q_learning():
    settings = {"problem": "CliffWalking-v1", "source": "replay", "buffer_size": 1}
    results = mq.sweep(settings | {"time_limit": 200, "eval_episodes": 1, "log_points": 1})
    assert (results["eval_return"] == -13).all() and (results["block"] == 1).all()
    parts = mq.experiment({"problem": "bias"})
    source = mq.sources.Replay(5, 0.1)
    built = mq.Experiment(
        env=parts.env, q=parts.q, source=source, rule=parts.rule, discount=0, steps=9
    )
    assert built.block == 5


def sized(size: int = 2, fee=1.0, closed=False, label="", opened=None):
    assert (type(size), type(closed), type(label)) == (int, bool, str)
    return mq.envs.FiniteMDP(np.full((size, 1, size), 1 / size), np.full((size, 1), fee * closed))


@pytest.mark.parametrize(
    ("problem", "clean", "written"),
    [
        ("FrozenLake-v1", "is_slippery = false", 'is_slippery = "false"'),
        ("FrozenLake-v1", "is_slippery = false", {"is_slippery": " False"}),
        ("FrozenLake-v1", "max_episode_steps = 1000", "max_episode_steps = 1e3"),
        ("random", "states = 100", "states=1e2"),
        ("random", "states = 100", '{states = "1e2"}'),
        ("MountainCar-v0", "gravity = 0.002", {"gravity": "2e-3"}),
        ("DeepSea-bsuite", "deterministic = false, size = 4", 'size=4.0, deterministic="FALSE"'),
        (sized, "size = 3, closed = true, fee = 0.5", 'size = 3e0, closed = "true", fee = ".5"'),
        (sized, 'label = "1e6"', {"label": "1e6"}),
        (sized, "opened = 2026-01-02", {"opened": datetime.date(2026, 1, 2)}),
        (sized, 'opened = {"on day" = inf}', {"opened": {"on day": np.inf}}),
    ],
)
def test_env_params_are_read_as_other_settings_are(problem, clean, written):
    plan = mq.plan({"problem": problem, "env_params": [clean, written]})
    assert len(plan.grid.configs) == 1 and not any("env_params" in x for x in plan.grid.notes)


@pytest.mark.parametrize(
    ("problem", "parameters", "message"),
    [
        ("FrozenLake-v1", 'is_slippery = "no"', "is_slippery='no' is not true or false"),
        ("FrozenLake-v1", "is_slippery = 2026-01-02", "is_slippery=.* is not true or false"),
        ("FrozenLake-v1", "map_name = 2026-01-02", "does not run with"),
        ("FrozenLake-v1", {"desc": None}, "desc=None, which TOML cannot hold"),
        ("random", "states = 2026-01-02", "states=.* is not a number"),
        ("random", "states = 2.5", "states=2.5 is not an integer"),
        ("random", "states = 1e6", "states=1000000 and actions=4 need a table"),
        ("random", "states = 3, STATES = 4", "a parameter twice"),
    ],
)
def test_bad_env_params_are_named(problem, parameters, message):
    with pytest.raises(ValueError, match=message):
        mq.plan({"problem": problem, "env_params": parameters})


def test_an_experiment_takes_the_settings_of_a_sweep_of_one_config():
    Path("one.toml").write_text('problem = "star"\ndepth = [3]\nseeds = 8\nfirst_seed = 2')
    assert mq.experiment(mq.read_settings("one.toml")).lookahead.depth == 3
    with pytest.raises(ValueError, match=r"variants=.* asks for several runs"):
        mq.experiment({"problem": "star", "variants": [{}, {"depth": 2}]})


def test_an_experiment_says_which_settings_have_no_effect(caplog):
    mq.experiment({"problem": "cartpole", "features": "network", "eta": 0.1})
    assert "eta has no effect" in caplog.text


class Branching(Numbered):
    first: int = 0

    def step(self, key, state, action):
        return state, 1.0 if action else 0.0, False


def branching_features(observation):
    return jnp.ones(1) if observation else jnp.zeros(1)


class BranchingRule(mq.rules.Rule):
    def propose(self, weights, second, batch, step):
        return mq.rules.Proposal(batch.value(weights) if step else batch.target(weights))


@pytest.mark.parametrize(
    "flag", ["problem=:Branching", "features=:branching_features", "rule=:BranchingRule"]
)
def test_a_python_if_on_a_traced_value_gets_one_line(flag, capsys):
    flags = [f"--{flag.replace(':', __name__ + ':')}"] + ["--problem=bias"] * (
        "problem" not in flag
    )
    assert main(["sweep", *flags, "--out=out"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert f"fails under jax.jit or jax.vmap at {__file__}, line" in line and "jnp.where" in line
    if "problem" in flag:
        assert main(["check", f"{__name__}:Branching"]) == 2
        assert line.removeprefix("mqjax: ") in capsys.readouterr().err


class Failing(Numbered):
    def step(self, key, state, action):
        raise ValueError("my own")


def failing():
    return int("not a number")


def reading():
    return Path("absent.json").read_text()


@pytest.mark.parametrize("name", ["Failing", "failing", "reading"])
def test_an_error_in_the_users_code_keeps_its_traceback(name):
    with pytest.raises((ValueError, OSError)) as raised:
        main(["sweep", f"--problem={__name__}:{name}", "--out=out"])
    assert any(entry.name in (name, "step") for entry in raised.traceback)


THIRDS = np.full((3, 2, 3), 0.3333)


@pytest.mark.parametrize(
    ("arrays", "note"),
    [
        ({"transitions": THIRDS}, "transitions has probabilities that sum to 0.9999"),
        ({"start": [0.3333] * 3}, "start has probabilities that sum to 0.9999"),
        ({"distribution": np.full((3, 2), 0.1667)}, "distribution has .* sum to 1.0002"),
        ({"terminal": [0, 0, 1]}, "the rewards of terminal states are ignored"),
        ({"transitions": np.full((2, 2, 2), 0.5), "rewards": np.eye(2)}, r"taken as \[S, A, S\]"),
        ({}, None),
    ],
)
def test_the_plan_and_the_analysis_say_what_was_assumed(arrays, note, capsys):
    usual = {"transitions": np.full((3, 2, 3), 1 / 3), "rewards": np.ones((3, 2)), "discount": 0.5}
    contents = {name: np.asarray(value).tolist() for name, value in (usual | arrays).items()}
    Path("mdp.json").write_text(json.dumps(contents))
    for command in ["sweep", "--dry-run", "--problem"], ["analyze", "--depth=1", "--eta=1"]:
        assert main([*command, "mdp.json"]) == 0
        notes = [line for line in capsys.readouterr().out.splitlines() if "note:" in line]
        assert [bool(re.search(note, line)) for line in notes] == [True] * (note is not None)
