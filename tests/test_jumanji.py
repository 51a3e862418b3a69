"""Jumanji's single-agent tasks, against Jumanji's own steps."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import jumanji
import numpy as np
import pytest
from extras import (
    KEY,
    assert_agree,
    assert_keeps_the_contract,
    assert_steps_alike_in_64_bits,
    cases,
    one_step,
    pick,
    some,
    targets,
)
from jumanji import specs
from jumanji.environments import Cleaner, Snake
from jumanji.types import truncation
from jumanji.wrappers import AutoResetWrapper

import mqjax as mq
from mqjax._xla.compiled import jit_quickly
from mqjax.config import problems
from mqjax.envs import Jumanji, make
from mqjax.envs.base import has_masks

# BinPack's generator puts floats in an array of integers.
pytestmark = pytest.mark.filterwarnings("ignore:scatter inputs have incompatible types")

RANDOM = "Game2048-v1", "PacMan-v1", "Snake-v1", "Tetris-v0"


def side_by_side(env, source, steps=150):
    """Each plays its own states with the same keys and actions; its results at every step."""
    sizes = np.ravel(source.action_spec.num_values).tolist()
    joint = np.array(list(itertools.product(*map(range, sizes))), np.int32)
    joint = jnp.asarray(joint.reshape(-1, *source.action_spec.shape))
    assert env.num_actions == len(joint)

    def advance(carry, key):
        key, choice, fresh = jax.random.split(key, 3)
        state, timestep = source.reset(fresh)
        starts = env.reset(fresh), state.replace(key=key), timestep.observation, 0
        ours, theirs, seen, age = jax.tree.map(partial(jnp.where, carry[1]), starts, carry[0])
        legal = jnp.ones(len(joint), bool)
        if hasattr(seen, "action_mask"):
            legal = seen.action_mask[*joint.reshape(len(joint), -1).T]
        action, before = pick(choice, legal), (env.observe(ours), env.legal_actions(ours))
        ours, reward, ended = env.step(key, ours, action)
        theirs, timestep = source.step(theirs.replace(key=key), joint[action])
        got = reward, env.observe(ours), before
        expected = timestep.reward, timestep.observation, (seen, legal)
        carry = (ours, theirs, timestep.observation, age + 1), timestep.last()
        return carry, (got, expected, ended, timestep.last(), age + 1)

    def play():
        ours, (theirs, timestep) = jax.eval_shape(lambda: (env.reset(KEY), source.reset(KEY)))
        blank = jax.tree.map(jnp.zeros_like, (ours, theirs.replace(key=0), timestep.observation, 0))
        start = (blank[0], blank[1].replace(key=KEY), *blank[2:]), True
        return jax.lax.scan(advance, start, jax.random.split(KEY, steps))[1]

    return jit_quickly(play)()


@pytest.mark.parametrize("name", cases("jumanji", "Tetris-v0"))
def test_steps_agree_with_jumanji(name):
    env, source = make(f"jumanji/{name}"), jumanji.make(name)
    got, expected, ended, last, age = side_by_side(env, source, 600)
    assert_agree(got, expected)
    late = age == getattr(source, "time_limit", 0)
    np.testing.assert_array_equal(ended, last & ~late)
    assert last.any() and age.max() <= env.time_limit == getattr(
        source, "time_limit", env.time_limit
    )
    assert has_masks(env) == (not name.startswith("RubiksCube"))
    assert env.deterministic == (name not in RANDOM)


@pytest.mark.parametrize("name", some("jumanji", "Snake-v1", "Tetris-v0", "TSP-v1"))
def test_every_task_keeps_the_contract(name):
    assert_keeps_the_contract(f"jumanji/{name}")


@pytest.mark.parametrize("name", some("jumanji", "Knapsack-v1", "Snake-v1"))
def test_steps_are_the_same_in_64_bit_mode(name):
    assert_steps_alike_in_64_bits(f"jumanji/{name}")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Tetris-v0", "Snake-v1", "SlidingTilePuzzle-v0"])
def test_an_instance_can_be_made_in_64_bit_mode(name):
    expected = jit_quickly(partial(one_step, make(f"jumanji/{name}")))(KEY)
    with jax.enable_x64(True):
        assert_agree(jit_quickly(partial(one_step, Jumanji(jumanji.make(name))))(KEY), expected)


def test_every_task_is_offered_or_refused_with_its_reason():
    for name in jumanji.registered_environments():
        if f"jumanji/{name}" not in mq.envs.ids():
            reasons = {"Sokoban-v0": "downloads", "JobShop-v0": "picks .* joint actions"}
            reason = reasons.get(name, "has several agents")
            with pytest.raises(ValueError, match=f"'jumanji/{name}' {reason}"):
                make(f"jumanji/{name}")


def test_a_tree_draws_its_own_pieces():
    """With the key that Jumanji keeps in a state, every tree would get the real next piece."""
    env = make("jumanji/Tetris-v0")

    def q(seen):  # a number for each of the seven pieces
        return jnp.full(env.num_actions, 1.0) * (seen.tetromino.ravel() @ 2 ** jnp.arange(16))

    state = jit_quickly(env.reset)(KEY)
    assert state.key is None
    _, counts = np.unique(targets(env, q, state, 0, 1400), return_counts=True)
    np.testing.assert_allclose(counts, np.full(7, 200), atol=50)


@pytest.mark.parametrize("name", [pytest.param(x, marks=pytest.mark.slow) for x in RANDOM])
def test_the_future_follows_from_the_keys_of_steps_and_not_from_the_start(name):
    env = make(f"jumanji/{name}", **({"num_rows": 3, "num_cols": 3} if "Snake" in name else {}))

    def future(key):
        def advance(state, keys):
            action = pick(keys[0], env.legal_actions(state))
            return env.step(keys[1], state, action)[0], env.observe(state)

        keys = jax.random.split(KEY, 60), jax.random.split(key, 60)
        seen = jax.lax.scan(advance, env.reset(KEY), keys)[1]
        return jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(seen)])

    futures = jit_quickly(jax.vmap(future))(jax.random.split(KEY, 8))
    assert len(np.unique(futures, axis=0)) > 1


def test_a_tree_grows_past_the_time_limit():
    """Jumanji would end the episode at the first step, and the leaves would be worth nothing."""
    env = Jumanji(Snake(num_rows=5, num_cols=5, time_limit=1))
    state = jit_quickly(env.reset)(KEY)
    action = env.legal_actions(state).argmax()
    assert env.time_limit == 1
    assert (targets(env, lambda seen: jnp.full(4, 100.0), state, action, 4, depth=2) >= 100).all()


@pytest.mark.slow
def test_a_true_ending_at_the_time_limit_is_a_termination():
    env = make("jumanji/RubiksCube-v0", num_scrambles_on_reset=1, time_limit=1)
    _, rewards, ended = jax.vmap(partial(env.step, KEY, env.reset(KEY)))(jnp.arange(18))
    assert ended.sum() == 1
    np.testing.assert_array_equal(rewards, ended)


class Brief(Snake):
    """It truncates at every step, and shows its head alone."""

    def step(self, state, action):
        state, timestep = super().step(state, action)
        return state, truncation(timestep.reward, timestep.observation)

    def _state_to_observation(self, state):
        return jnp.stack(state.head_position)


@pytest.mark.slow
def test_a_subclass_keeps_its_own_rules():
    env = Jumanji(Brief())
    got, expected, ended, last, _ = side_by_side(env, Brief())
    assert_agree(got, expected)
    assert last.all() and not ended.any() and not has_masks(env)


def test_parameters_reach_the_task_and_its_generator():
    mines = make("jumanji/Minesweeper-v0", num_rows=3, Num_Cols="4", num_mines=2)
    assert (mines.num_actions, mines.time_limit) == (12, 12)
    assert jax.eval_shape(mines.reset, KEY).flat_mine_locations.shape == (2,)
    snake = make("jumanji/Snake-v1", num_rows=5, num_cols=5, time_limit=9, observation="grid")
    assert snake == Jumanji(Snake(5, 5, 9), observation="Grid")
    assert snake != Jumanji(Snake(5, 5, 9))
    assert jax.eval_shape(one_step, snake, KEY)[-1].shape == (5, 5, 5)
    tour = make("jumanji/TSP-v1", num_cities=5, observation=["position", "action_mask"])
    assert set(jax.eval_shape(one_step, tour, KEY)[-1]) == {"position", "action_mask"}
    assert not hasattr(tour, "render")


def test_equal_arguments_share_a_compilation_and_others_do_not():
    traces = []
    start = jax.jit(lambda env: traces.append(env) or 0)
    for budget in 2, 2.0, 3:
        start(make("jumanji/Knapsack-v1", total_budget=budget))
    assert len(traces) == 2


@pytest.mark.slow
def test_a_maze_is_rendered():
    env = make("jumanji/Maze-v0", num_rows=5, num_cols=7)
    state = env.reset(KEY)
    picture = env.render(state)
    np.testing.assert_array_equal(picture == 1, state.walls)
    assert (picture[*state.target_position], picture[*state.agent_position]) == (2, 3)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "dtype"), [("Snake-v1", "float32"), ("TSP-v1", "float64")])
def test_a_sweep_runs(name, dtype):
    settings = {"problem": f"jumanji/{name}", "env_params": "time_limit = 50", "dtype": dtype}
    results = mq.sweep(settings | {"depth": 2, "steps": 2000, "seeds": 1, "eval_episodes": 2})
    assert np.isfinite(mq.summarize(results)["final"]).all()


def test_a_function_may_return_an_instance(tmp_path):
    (tmp_path / "tour.py").write_text("import jumanji\nmake = lambda: jumanji.make('TSP-v1')\n")
    assert problems.find(f"{tmp_path / 'tour.py'}:make")[2].env == make("jumanji/TSP-v1")


def with_actions(spec):
    env = Snake()
    env.action_spec = spec
    return env


REFUSALS = {
    "Did you mean 'jumanji/Snake-v1'": lambda: make("jumanji/Snake-v0"),
    "Did you mean 'num_cities'": lambda: make("jumanji/TSP-v1", cities=5),
    "num_cities=0 is not": lambda: make("jumanji/TSP-v1", num_cities=0),
    "does not run with {'num_rows': 2}": lambda: make("jumanji/Tetris-v0", num_rows=2),
    "observation='cities' is unknown": lambda: make("jumanji/TSP-v1", observation="cities"),
    "problem='jumanji/Sokoban-v0' downloads": lambda: problems.find("jumanji/Sokoban-v0"),
    "Cleaner has several agents": lambda: Jumanji(Cleaner.__new__(Cleaner)),
    "is a wrapper": lambda: Jumanji(AutoResetWrapper(Snake())),
    "env='Snake-v1' is not a": lambda: Jumanji("Snake-v1"),
    "continuous": lambda: Jumanji(with_actions(specs.BoundedArray((), float, 0, 1))),
    "1,000,000 joint": lambda: Jumanji(with_actions(specs.MultiDiscreteArray(jnp.full(3, 100)))),
    r"action_mask of shape \[4\]": lambda: Jumanji(with_actions(specs.DiscreteArray(5))),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(message):
    with pytest.raises(ValueError, match=message):
        REFUSALS[message]()
