"""pgx's single-player games, against pgx's own steps."""

import pickle
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pgx
import pytest
from extras import (
    KEY,
    assert_agree,
    assert_keeps_the_contract,
    assert_steps_alike_in_64_bits,
    cases,
    pick,
    run_python,
    some,
    targets,
)
from pgx.minatar.breakout import MinAtarBreakout
from pgx.play2048 import Play2048

import mqjax as mq
from mqjax._xla.compiled import jit_quickly
from mqjax.config import problems
from mqjax.envs import Pgx, make
from mqjax.envs.base import has_masks, is_deterministic


def side_by_side(env, source, steps=400):
    """Each plays its own states with the same keys and actions; its results at every step."""

    def advance(carry, key):
        key, choice, fresh = jax.random.split(key, 3)
        starts = env.reset(fresh), source.init(fresh)
        ours, theirs = jax.tree.map(lambda *x: jnp.where(carry[1], *x), starts, carry[0])
        action = pick(choice, theirs.legal_action_mask)
        before = (
            (env.observe(ours), env.legal_actions(ours)),
            (theirs.observation, theirs.legal_action_mask),
        )
        (ours, reward, ended), theirs = (
            env.step(key, ours, action),
            source.step(theirs, action, key),
        )
        got = reward, ended, env.observe(ours), before[0]
        expected = theirs.rewards[0], theirs.terminated, theirs.observation, before[1]
        return ((ours, theirs), theirs.terminated), (got, expected)

    def play():
        blank = jax.eval_shape(lambda: (env.reset(KEY), source.init(KEY)))
        start = jax.tree.map(jnp.zeros_like, blank), True
        return jax.lax.scan(advance, start, jax.random.split(KEY, steps))[1]

    return jit_quickly(play)()


@pytest.mark.parametrize("name", cases("pgx", "minatar-breakout"))
def test_steps_agree_with_pgx(name):
    env, source = make(f"pgx/{name}"), pgx.make(name)
    got, expected = side_by_side(env, source)
    assert_agree(got, expected)
    assert expected[1].any() == (name != "minatar-freeway")
    assert has_masks(env) == (name == "2048") == (not expected[3][1].all())
    assert not env.deterministic


@pytest.mark.parametrize("name", some("pgx", "2048", "minatar-freeway"))
def test_every_game_keeps_the_contract(name):
    assert_keeps_the_contract(f"pgx/{name}")


@pytest.mark.parametrize("name", some("pgx", "2048", "minatar-asterix"))
def test_steps_are_the_same_in_64_bit_mode(name):
    assert_steps_alike_in_64_bits(f"pgx/{name}")


def test_every_game_is_offered_or_refused_for_its_players():
    for name in pgx.available_envs():
        if f"pgx/{name}" not in mq.envs.ids():
            players = "three" if name == "sparrow_mahjong" else "two"
            with pytest.raises(ValueError, match=f"'pgx/{name}' is a {players}-player game"):
                make(f"pgx/{name}")


def position(env, cells):
    """A state of 2048 whose board starts with these exponents, with every action allowed."""
    blank = jax.tree.map(jnp.ones_like, jax.eval_shape(env.reset, KEY))
    return blank.replace(_board=jnp.zeros(16, jnp.int32).at[: len(cells)].set(jnp.array(cells)))


def test_a_tree_draws_its_own_tiles():
    """The real episode gets one tile. Trees get a 4 one time in ten, as the rules say."""
    env = make("pgx/2048")
    fours = targets(
        env, lambda seen: jnp.full(4, 1.0) * seen[..., 2].sum(), position(env, [0, 5]), 0, 2000
    )
    assert set(fours) == {0, 1}
    assert fours.mean() == pytest.approx(0.1, abs=0.025)


def test_an_ended_game_has_no_legal_action():
    env = make("pgx/2048")
    state = position(env, [0, 5, 6, 7, 8, 9, 10, 11, 4, 5, 6, 7, 8, 9, 10, 11])
    after, reward, ended = env.step(KEY, state, 0)
    assert (ended, reward) == (True, 0)
    assert not env.legal_actions(after).any()
    np.testing.assert_array_equal(env.render(after)[0, :3], [5, 6, 7])


@pytest.mark.slow
def test_freeways_clock_is_a_time_limit():
    env, source = make("pgx/minatar-freeway"), pgx.make("minatar-freeway")
    got, expected = side_by_side(env, source, steps=2600)
    assert np.flatnonzero(expected[1]).tolist() == [env.time_limit - 1]
    assert not got[1].any()
    assert_agree([got[0], got[2]], [expected[0], expected[2]])


@pytest.mark.slow
def test_a_blank_state_can_be_stepped():
    env = make("pgx/minatar-space_invaders")
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(env.reset, KEY))
    assert env.step(KEY, blank, 0)[1] == 0


@pytest.mark.slow
@pytest.mark.parametrize("name", ["breakout", "space_invaders", "asterix"])
def test_without_sticky_actions_two_games_are_deterministic(name):
    env = make(f"pgx/minatar-{name}", sticky_action_prob=0)
    assert env.deterministic == (name != "asterix")
    assert mq.check_env(env) is None  # which plays each step with two keys


def test_parameters_and_equality():
    plain = make("pgx/minatar-breakout", Sticky_Action_Prob=0, time_limit=50)
    assert plain == Pgx(MinAtarBreakout(sticky_action_prob=0.0), time_limit=50)
    assert plain != make("pgx/minatar-breakout", time_limit=50)
    assert (plain.time_limit, plain.num_actions, is_deterministic(plain)) == (50, 3, True)
    assert make("pgx/minatar-breakout", use_minimal_action_set="false").num_actions == 6
    assert make("pgx/2048").time_limit == 20_000


@pytest.mark.slow
def test_a_subclass_keeps_its_own_rules():
    class Hurried(Play2048):
        def _step(self, state, action, key):
            after = super()._step(state, action, key)
            return after.replace(rewards=state.rewards + state._step_count)

        def _observe(self, state, player_id):
            return state._board + state._step_count

    assert_agree(*side_by_side(Pgx(Hurried()), Hurried()))


def test_a_problem_is_known_by_its_id_and_parameters():
    name, parameters, problem = problems.find("PGX/minatar-breakout", "sticky_action_prob = 0.25")
    assert (name, parameters) == ("pgx/minatar-breakout", "sticky_action_prob = 0.25")
    assert problem.identity == repr((name, {"sticky_action_prob": 0.25}))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "dtype"), [("2048", "float32"), ("minatar-breakout", "float64")])
def test_a_sweep_runs(name, dtype):
    settings = {"problem": f"pgx/{name}", "env_params": "time_limit = 50", "dtype": dtype}
    results = mq.sweep(settings | {"depth": 2, "steps": 2000, "seeds": 1, "eval_episodes": 2})
    assert np.isfinite(mq.summarize(results)["final"]).all()


REFUSALS = {
    "Did you mean 'pgx/2048'": lambda: make("pgx/2049"),
    "problem='pgx/chess' is a two-player game": lambda: problems.find("pgx/chess"),
    "TicTacToe has 2 players": lambda: Pgx(pgx.make("tic_tac_toe")),
    "env='2048' is not a": lambda: Pgx("2048"),
    "time_limit=0 is not": lambda: make("pgx/2048", time_limit=0),
    "sticky_action_prob=2 is not": lambda: make("pgx/minatar-breakout", sticky_action_prob=2),
    "Did you mean 'sticky_action_prob'": lambda: make("pgx/minatar-breakout", sticky_action=0),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(message):
    with pytest.raises(ValueError, match=message):
        REFUSALS[message]()


@pytest.mark.parametrize("name", ["pgx/2048", "jumanji/Snake-v1"])
def test_a_missing_extra_is_named(name, monkeypatch):
    library = name.partition("/")[0]
    monkeypatch.setitem(sys.modules, library, None)
    assert name not in mq.envs.ids()
    for find in make, problems.find:
        with pytest.raises(ValueError, match=rf'pip install "mqjax\[{library}\]"'):
            find(name)


@pytest.mark.slow
def test_libraries_are_imported_on_demand():
    run_python("""
import sys, mqjax.envs as envs
from mqjax.config import problems
problems.find("pgx/2048")
assert not {"gymnax", "gymnasium", "jumanji"} & set(sys.modules)
""")
    run_python("""
import sys, mqjax.envs as envs
envs.ids(), envs.make("MountainCar-v0")
assert not {"pgx", "jumanji"} & set(sys.modules)
""")


@pytest.mark.slow
def test_another_process_reads_back_an_equal_environment(tmp_path):
    names = "pgx/minatar-breakout", "jumanji/Tetris-v0"
    (tmp_path / "envs").write_bytes(pickle.dumps({name: make(name) for name in names}))
    code = """
import pickle, sys, jax, mqjax as mq
jax.config.update("jax_enable_x64", True)
for name, env in pickle.load(open(sys.argv[1], "rb")).items():
    assert env == mq.envs.make(name) and hash(env) == hash(mq.envs.make(name)), name
    assert env.step(jax.random.key(1), env.reset(jax.random.key(0)), 0)[1].dtype == "float64"
"""
    run_python(code, tmp_path / "envs")
