"""Illegal actions take no part in anything, whatever their steps return."""

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mqjax as mq
from mqjax._xla import layout
from mqjax.features import Tabular
from mqjax.sources import Buffer, Logged

KEY = jax.random.key(0)
STATES, ACTIONS, DISCOUNT = 9, 4, 0.9


class Maze(eqx.Module):
    """A deterministic MDP whose illegal steps return nonsense."""

    successors: jax.Array
    rewards: jax.Array
    legal: jax.Array
    num_actions, num_observations, deterministic, time_limit = ACTIONS, STATES, True, 6

    def reset(self, key):
        return jnp.float32(jax.random.randint(key, (), 0, STATES))

    def step(self, key, state, action):
        pair = self.observe(state), action
        after, reward = jnp.float32(self.successors[pair]), self.rewards[pair]
        return *(jnp.where(self.legal[pair], x, jnp.nan) for x in (after, reward)), False

    def observe(self, state):
        return state.astype(jnp.int32)

    def legal_actions(self, state):
        return self.legal[self.observe(state)]


def drawn(seed):
    """A maze, whose last state has no legal action, and a q that is NaN or huge where illegal."""
    rng = np.random.default_rng(seed)
    legal = rng.random((STATES, ACTIONS)) < 0.6
    legal[:-1, seed % ACTIONS] |= ~legal[:-1].any(1)
    legal[-1] = False
    maze = Maze(rng.integers(STATES, size=legal.shape), rng.normal(size=legal.shape), legal)
    return maze, np.where(
        legal, rng.normal(size=legal.shape), rng.choice([np.nan, 1e9], legal.shape)
    )


def best(maze, q):
    return np.where(maze.legal.any(1), np.where(maze.legal, q, -np.inf).max(1), 0)


def programme(maze, q, depth):
    for _ in range(depth):
        q = np.where(maze.legal, maze.rewards + DISCOUNT * best(maze, q)[maze.successors], -np.inf)
    return q


def beam_search(maze, q, state, action, depth, width):
    level, ended = [(maze.rewards[state, action], maze.successors[state, action])], []
    for taken in range(1, depth + 1):
        worth = [gain + DISCOUNT**taken * best(maze, q)[at] for gain, at in level]
        ended += [gain for gain, at in level if not maze.legal[at].any()]
        ranked = [level[i] for i in np.argsort(worth)[::-1] if maze.legal[level[i][1]].any()]
        level = [
            (gain + DISCOUNT**taken * maze.rewards[at, a], maze.successors[at, a])
            for gain, at in ranked[:width]
            for a in np.flatnonzero(maze.legal[at])
        ]
    return max(worth + ended)


def all_targets(env, q, states, **tree):
    pairs = np.indices((len(q) - 1, ACTIONS)).reshape(2, -1)
    table = jnp.asarray(q, jnp.float32)
    found = mq.build_targets(
        KEY, env, lambda seen: table[seen], states(pairs[0]), pairs[1], discount=DISCOUNT, **tree
    )
    return found.reshape(-1, ACTIONS)


@pytest.mark.parametrize(("depth", "max_leaves"), [(1, None), (2, None), (4, None), (4, 16)])
def test_targets_equal_a_dynamic_programme(depth, max_leaves, monkeypatch):
    if max_leaves:
        monkeypatch.setattr(layout, "_CPU_LEAVES", max_leaves)
    for seed in range(10):
        maze, q = drawn(seed)
        ours = all_targets(maze, q, np.float32, depth=depth)
        np.testing.assert_allclose(ours, programme(maze, q, depth)[:-1], atol=1e-5)


@pytest.mark.parametrize("width", [1, 3, 40])
def test_a_beam_keeps_the_best_legal_paths(width):
    for seed in range(10):
        maze, q = drawn(seed)
        ours = all_targets(maze, q, np.float32, depth=5, beam=width)
        for state, action in np.ndindex(ours.shape):
            legal = maze.legal[state, action]
            expected = beam_search(maze, q, state, action, 5, width) if legal else -np.inf
            assert ours[state, action].item() == pytest.approx(expected, abs=1e-5)


def twinned(maze):
    """A random MDP with the maze's values: each step leads to either of two copies of a state."""
    moves = np.tile(np.eye(STATES)[maze.successors], (2, 1, 2)) / 2
    rewards, legal = np.tile(maze.rewards, (2, 1)), np.tile(maze.legal, (2, 1))
    moves[~legal], rewards[~legal] = np.nan, np.nan
    return mq.envs.FiniteMDP(moves, rewards, legal=legal, time_limit=6)


@pytest.mark.parametrize(
    "tree",
    [
        {"breadth": 2},
        {"estimator": "double", "sampling": "common"},
        {"breadth": 2, "sampling": "stratified"},
        {"beam": 2},
    ],
)
def test_random_trees_equal_a_dynamic_programme(tree):
    for seed in range(5):
        maze, q = drawn(seed)
        expected = q
        # A beam in a random environment tries the legal actions that q ranks highest.
        ranks = np.argsort(np.argsort(-np.where(maze.legal, q, -np.inf)))
        tried = ranks < tree.get("beam", ACTIONS)
        for _ in range(3):
            expected = programme(maze, np.where(tried, expected, -np.inf), 1)
        ours = all_targets(twinned(maze), np.tile(q, (2, 1)), np.int32, depth=3, **tree)
        np.testing.assert_allclose(ours[: STATES - 1], expected[:-1], atol=1e-5)


@pytest.mark.parametrize("depth", [0, 2])
def test_acting_maximises_the_legal_action_values(depth):
    maze, q = drawn(1)
    options, table = {"depth": depth, "discount": DISCOUNT}, jnp.asarray(q, jnp.float32)
    for state in range(STATES - 1):
        arguments = KEY, maze, lambda seen: table[seen], float(state)
        expected = np.where(maze.legal, programme(maze, q, depth), -np.inf)[state]
        np.testing.assert_allclose(mq.action_values(*arguments, **options), expected, atol=1e-5)
        assert mq.act(*arguments, **options) == expected.argmax()
    assert np.isfinite(mq.evaluate(KEY, *arguments[1:3], **options)).all()


def optimal(maze):
    return programme(maze, np.zeros(maze.legal.shape), 300)


def logs_of(maze):
    states, actions = np.nonzero(maze.legal)
    after = maze.successors[states, actions]
    columns = states, actions, maze.rewards[states, actions], after, 0 * after
    return Logged(*columns, next_legal_actions=maze.legal[after])


@pytest.mark.parametrize("how", ["replay", "counts", "logs", "gradient"])
@pytest.mark.slow_after(2)
def test_training_finds_q_star_of_the_legal_pairs(how):
    maze, _ = drawn(2)
    logs, replay = logs_of(maze), mq.sources.Replay(2000, epsilon=1.0)
    parts = {
        "replay": {},
        "counts": {"model": mq.models.Counts(maze)},
        "logs": {"source": logs, "model": mq.models.Counts(maze, logs)},
        "gradient": {"rule": mq.rules.GreedyGQ(0.5, second_rate=0.5)},
    }[how]
    usual = {"env": maze, "source": replay, "rule": mq.QLearning(0.5), "lookahead": mq.Lookahead(3)}
    start = mq.LinearQ(Tabular(STATES), np.where(maze.legal.T, 0, 1e4))
    run = mq.train(KEY, mq.Experiment(**usual | parts, q=start, discount=DISCOUNT, steps=40_000))
    trained = np.asarray(run.q.weights).T
    np.testing.assert_allclose(trained[maze.legal], optimal(maze)[maze.legal], atol=2e-3)
    assert (trained[:-1][~maze.legal[:-1]] == 1e4).all() and not run.metrics["diverged"].any()


def test_a_file_with_masks_is_measured_on_its_legal_pairs(tmp_path):
    maze, _ = drawn(3)
    arrays = {"transitions": np.eye(STATES)[maze.successors], "discount": DISCOUNT}
    rewards = np.where(maze.legal, maze.rewards, np.nan)
    np.savez(tmp_path / "maze.npz", **arrays, rewards=rewards, legal=maze.legal)
    settings = {"problem": tmp_path / "maze.npz", "initial_weights": 50, "learning_rate": 0.5}
    last = mq.sweep(settings | {"depth": 2, "steps": 10_000, "seeds": 1}).iloc[-1]
    assert last["q_error"] < 1e-3 and abs(last["q_bias"]) < 1e-3 and not last["diverged"]


def test_a_file_of_logs_keeps_an_action_that_is_never_legal_out_of_the_max(tmp_path):
    columns = {"observations": [0, 1], "actions": [0, 2], "rewards": [0, -1], "terminals": [0, 1]}
    legal = [[0, 0, 1], [0, 0, 0]]
    np.savez(tmp_path / "logs.npz", **columns, next_observations=[1, 1], next_legal_actions=legal)
    settings = {"problem": tmp_path / "logs.npz", "discount": 1, "steps": 1000}
    q = mq.train(KEY, mq.experiment(settings)).q
    assert q(0)[0] == pytest.approx(-1, abs=1e-4)


class Stairs(eqx.Module):
    """Action 1 pays 1, but is legal only below the top. Nothing else pays."""

    num_actions, low, high, time_limit = 2, (0.0,), (1.0,), 5

    def reset(self, key):
        return jax.random.uniform(key, (1,))

    def step(self, key, state, action):
        return state, 1.0 * action, False

    def observe(self, state):
        return state

    def legal_actions(self, state):
        return jnp.array([True, state[0] < 0.5])


@pytest.mark.optimised
@pytest.mark.slow
def test_a_network_model_learns_which_actions_are_legal():
    settings = {"problem": Stairs, "model": "learned", "depth": 3, "discount": 0.5, "tilings": 1}
    settings |= {"bins": 4, "steps": 20_000, "model_units": 16, "epsilon_end": 1}
    q = mq.train(KEY, mq.experiment(settings)).q
    np.testing.assert_allclose([*q([0.1]), q([0.9])[0]], [1, 2, 0], atol=0.05)


def test_exploration_is_uniform_over_the_legal_actions():
    maze, _ = drawn(4)
    pairs = Buffer.from_random_play(KEY, maze, 20_000)
    counts = np.zeros(maze.legal.shape)
    np.add.at(counts, (np.int32(pairs.states), pairs.actions), 1)
    shares = counts[:-1] / counts[:-1].sum(1, keepdims=True)
    chex.assert_trees_all_close(
        shares, maze.legal[:-1] / maze.legal[:-1].sum(1)[:, None], atol=0.05
    )
    assert not counts[:-1][~maze.legal[:-1]].any()


class Crowded(eqx.Module):
    num_actions, deterministic = 50, True

    def reset(self, key):
        return jnp.int32(0)

    def step(self, key, state, action):
        return action, action / 10, False

    def observe(self, state):
        return state

    def legal_actions(self, state):
        return jnp.arange(50) % 7 == state % 5


def test_many_actions():
    values = mq.action_values(KEY, Crowded(), lambda _: jnp.zeros(50), 3, depth=2, discount=1)
    onward = [max(b for b in range(50) if b % 7 == a % 5) for a in range(50)]
    expected = np.where(np.arange(50) % 7 == 3, (np.arange(50) + onward) / 10, -np.inf)
    np.testing.assert_allclose(values, expected, rtol=1e-6)
    keys = jax.random.split(KEY, 200)
    chosen = jax.vmap(lambda key: mq.act(key, Crowded(), lambda _: jnp.zeros(50), 3))(keys)
    assert set(chosen.tolist()) == set(range(3, 50, 7))


def test_data_that_ignores_the_masks_is_refused():
    maze, _ = drawn(0)
    state, action = np.argwhere(~maze.legal)[0]
    parts = {"env": maze, "q": mq.LinearQ.zeros(Tabular(STATES), ACTIONS), "discount": 0.5}
    parts |= {"rule": mq.QLearning(0.1), "steps": 1}
    with pytest.raises(ValueError, match=rf"actions\[0\] is {action}, which is illegal"):
        mq.Experiment(source=Buffer(np.float32([state]), [action]), **parts)
    with pytest.raises(ValueError, match="the logs have no next_legal_actions"):
        mq.Experiment(source=Logged([0], [0], [0], [0], [0]), **parts)
    with pytest.raises(ValueError, match="that action is illegal"):
        mq.sources.Distribution(np.full((18, 4), 1 / 72)).check_fits(twinned(maze))


def test_check_env_plays_only_legal_actions():
    maze, _ = drawn(0)
    mq.check_env(eqx.tree_at(lambda m: m.legal, maze, maze.legal | (np.arange(ACTIONS) == 0)))
