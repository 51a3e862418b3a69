from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from oracles import REFERENCE, Gymnasium, bellman, gaussian_features, random_mdp

import mqjax as mq
from mqjax._xla import layout
from mqjax.sources import Buffer, Distribution, Exploration, Replay

KEY = jax.random.key(0)


def seeds(count):
    return jax.vmap(jax.random.key)(jnp.arange(count))


def one_pair(features, reward, weights, rule, **settings):
    """State 0 leads to state 1, and only action 0 in state 0 is ever trained on."""
    actions = len(features[0])
    env = mq.envs.FiniteMDP(
        np.tile([0, 1], (2, actions, 1)),
        np.full((2, actions), reward),
        settings.pop("terminal", None),
    )
    q = mq.LinearQ(mq.features.Table(features), weights)
    return mq.Experiment(env=env, q=q, source=Buffer([0], [0]), rule=rule, discount=0.9, **settings)


GIVEN = REFERENCE["one_step"]["given"]
FEATURES = np.array([[GIVEN["features"]] * 3, GIVEN["next_features"]])


@pytest.mark.parametrize("ending", ["continuing", "terminal"])
@pytest.mark.parametrize(("name", "eta"), [("q_learning", 0), ("regularized_q", GIVEN["eta"])])
def test_one_update_is_the_reference_one(name, eta, ending):
    rule, terminal = mq.QLearning(GIVEN["alpha"], eta), [False, ending == "terminal"]
    experiment = one_pair(
        FEATURES, GIVEN["reward"], GIVEN["w"], rule, steps=1, terminal=terminal, dtype="float64"
    )
    weights = mq.train(KEY, experiment).q.weights
    assert weights.dtype == np.float64
    np.testing.assert_allclose(weights, REFERENCE["one_step"][ending][name]["w"], rtol=1e-12)


@pytest.mark.parametrize(
    ("schedule", "optimizer"),
    [
        (mq.Decaying(0.3, 5), None),
        (optax.cosine_decay_schedule(0.3, 40), None),
        (optax.linear_schedule(0.1, 0.01, 30), optax.adam),
    ],
)
def test_schedules_and_optimisers_match_a_hand_written_optax_loop(schedule, optimizer):
    rule = mq.QLearning(schedule, 0.2, optimizer)
    experiment = one_pair(FEATURES, 0.7, GIVEN["w"], rule, steps=37, batch_size=3, log_points=5)
    chain = optax.chain(optax.add_decayed_weights(0.2), (optimizer or optax.sgd)(schedule))
    weights = jnp.array(GIVEN["w"], float)
    state = chain.init(weights)
    for _ in range(37):
        error = 0.7 + 0.9 * (FEATURES[1] @ weights).max() - FEATURES[0, 0] @ weights
        change, state = chain.update(-error * FEATURES[0, 0], state, weights)
        weights += change
    run = mq.train(seeds(3), experiment)
    np.testing.assert_allclose(run.q.weights, np.tile(weights, (3, 1)), atol=1e-5)
    np.testing.assert_array_equal(run.metrics["step"][0], [7, 14, 22, 29, 37])
    np.testing.assert_allclose(
        run.metrics["weight_norm"][:, -1], np.linalg.norm(weights), rtol=1e-5
    )


@pytest.mark.parametrize(("name", "bins"), [("CartPole-v1", 2), ("Acrobot-v1", 3)])
def test_updates_on_control_match_numpy_over_gymnasium(name, bins):
    env, source, root = mq.envs.make(name), Gymnasium(name), np.array([0.3, -0.5, 0.1, 0.4])
    phi = gaussian_features(env.low, env.high, bins, bins / 4)
    weights = np.random.default_rng(0).normal(size=(env.num_actions, bins ** len(env.high)))
    experiment = mq.Experiment(
        env=env,
        q=mq.LinearQ(mq.features.Gaussian(env.low, env.high, bins), weights.copy()),
        source=Buffer(type(env.reset(KEY))(*root[:, None]), [1]),
        rule=mq.QLearning(0.2, eta=0.1),
        lookahead=mq.Lookahead(depth=3),
        discount=0.9,
        steps=40,
    )
    at_root = phi(np.asarray(env.observe(type(env.reset(KEY))(*jnp.asarray(root)))))
    for _ in range(40):
        error = source.target(lambda o: weights @ phi(o), root, 1, 3, 0.9) - weights[1] @ at_root  # noqa: B023
        weights = 0.98 * weights + 0.2 * error * np.outer(np.arange(env.num_actions) == 1, at_root)
    np.testing.assert_allclose(mq.train(KEY, experiment).q.weights, weights, atol=1e-4)


@pytest.mark.parametrize(("states", "source"), [(5, "distribution"), (5, "replay"), (20, "buffer")])
@pytest.mark.slow_after(1)
def test_tabular_learning_reaches_optimal_q(states, source):
    transitions, rewards, terminal = mdp = random_mdp(np.random.default_rng(states), states, 2)
    sources = {
        "distribution": Distribution(np.outer(~terminal, [1, 1]) / (2 * states - 2)),
        "replay": Replay(1000, epsilon=1.0),
        "buffer": Buffer(*np.indices((states - 1, 2)).reshape(2, -1)),
    }
    experiment = mq.Experiment(
        env=mq.envs.FiniteMDP(transitions, rewards, terminal),
        q=mq.LinearQ(mq.features.Tabular(states), np.full((2, states), 5.0)),
        source=sources[source],
        rule=mq.QLearning(mq.Decaying(0.2, 100 * states)),
        discount=0.6,
        steps=600_000,
    )
    run = mq.train(KEY, experiment)
    gaps = (np.asarray(run.q.weights).T - bellman(*mdp, 0.6, 0 * rewards, depth=200))[~terminal]
    assert abs(gaps).max() < 0.06
    assert run.metrics["q_error"][-1] == pytest.approx(abs(gaps).max(), abs=1e-5)
    assert run.metrics["q_bias"][-1] == pytest.approx(gaps.mean(), abs=1e-5)


@pytest.mark.parametrize(("depth", "learned"), [(1, False), (3, False), (3, True)])
def test_a_time_limit_ends_episodes_but_not_values(depth, learned):
    experiment = mq.Experiment(
        env=(env := mq.envs.FiniteMDP([[[1]]], [[1]], time_limit=5)),
        model=mq.models.Counts(env) if learned else None,
        q=mq.LinearQ.zeros(mq.features.Tabular(1), 1),
        source=Replay(3, epsilon=0.1),
        rule=mq.QLearning(0.5),
        lookahead=mq.Lookahead(depth),
        discount=0.9,
        steps=500,
        log_points=500,
    )
    run = mq.train(KEY, experiment)
    assert run.q(0) == pytest.approx(10, abs=1e-3)
    np.testing.assert_array_equal(run.metrics["episode_return"], ([np.nan] * 4 + [5]) * 100)


def test_exploration_follows_its_schedule_and_ties_are_broken_at_random():
    # One-step episodes that pay the action's number. Actions 1 and 3 tie, and nothing is learned.
    experiment = mq.Experiment(
        env=mq.envs.FiniteMDP(np.tile([0, 1], (2, 4, 1)), np.tile(np.arange(4), (2, 1)), [0, 1]),
        q=mq.LinearQ(mq.features.Tabular(2), np.tile([[0], [1], [0], [1]], 2)),
        source=Replay(100, Exploration(start=1, end=0.2, steps=4000)),
        rule=mq.QLearning(0),
        discount=0.5,
        steps=8000,
        log_points=4,
    )
    epsilon = np.array([0.8, 0.4, 0.2, 0.2])
    returns = mq.train(seeds(64), experiment).metrics["episode_return"].mean(0)
    np.testing.assert_allclose(returns, 1.5 * epsilon + 2 * (1 - epsilon), atol=0.015)


class Clock(NamedTuple):
    """The state is the number of steps played, and each step pays 1."""

    num_actions: int = 1

    def reset(self, key):
        return 0

    def step(self, key, state, action):
        return state + 1, 1.0, False

    def observe(self, state):
        return state


@pytest.mark.parametrize(
    ("capacity", "oldest"), [(3, [5, 13, 21]), (12, [0, 4, 12]), (99, [0, 0, 0])]
)
@pytest.mark.slow_after(1)
def test_replay_draws_from_the_buffer_as_it_stood_at_the_block_start(capacity, oldest):
    # With no discount and a tiny step, a weight counts how often its state was drawn.
    experiment = mq.Experiment(
        env=Clock(),
        q=mq.LinearQ.zeros(mq.features.Tabular(40), 1),
        source=Replay(capacity, epsilon=0.0),
        rule=mq.QLearning(1e-6),
        discount=0,
        steps=29,
        block=8,
        batch_size=4000,
        log_points=7,
    )
    expected = 8.0 * np.eye(40)[0]  # the first block has only start states
    for first, end, updates in zip(oldest, [8, 16, 24], [8, 8, 5], strict=True):
        expected[first:end] += updates / (end - first)
    drawn = mq.train(KEY, experiment).q.weights[0] / 1e-6
    np.testing.assert_allclose(drawn, expected, atol=0.08)
    assert not drawn[expected == 0].any()


NOISY = {
    "problem": "bias",
    "source": "replay",
    "depth": 3,
    "breadth": 2,
    "steps": 203,
    "time_limit": 7,
}
CONTROL = {"problem": "cartpole", "depth": 2, "steps": 500, "epsilon_end": 1, "log_points": 10}


@pytest.mark.parametrize("settings", [NOISY, CONTROL], ids=["bias", "cartpole"])
@pytest.mark.slow_after(1)
def test_seed_three_is_the_same_alone_among_many_and_in_any_chunking(settings, monkeypatch):
    experiment = mq.experiment(settings)
    alone = mq.train(jax.random.key(3), experiment)
    runs = [mq.train(seeds(64), experiment)]
    # Three runs at a time, depth-first, and one step to a call.
    monkeypatch.setattr(layout, "for_runs", lambda *_, **__: layout.Layout(lanes=3, max_leaves=5))
    monkeypatch.setattr("mqjax.training.runner._PIECE_SECONDS", 0)
    runs.append(mq.train(seeds(5), experiment))
    for run in runs:
        third = jax.tree.map(lambda x: x[3], run)
        np.testing.assert_array_equal(
            third.metrics["episode_return"], alone.metrics["episode_return"]
        )
        np.testing.assert_allclose(third.q.weights, alone.q.weights, rtol=1e-4)
        assert not np.allclose(run.q.weights[2], alone.q.weights, rtol=1e-3)


@pytest.mark.slow_after(0)
def test_log_points_and_dtype_change_no_draw():
    weights = mq.train(KEY, mq.experiment(NOISY)).q.weights
    for change in ({"log_points": 3}, {"dtype": "float64"}):
        np.testing.assert_allclose(
            mq.train(KEY, mq.experiment(NOISY | change)).q.weights, weights, rtol=1e-5
        )


@pytest.mark.slow_after(0)
def test_train_works_inside_jit_vmap_and_scan():
    experiment = mq.experiment(NOISY)
    direct = mq.train(seeds(3), experiment)
    assert direct.q(1).shape == (3, 2)
    for run in (
        jax.jit(mq.train)(seeds(3), experiment),
        jax.vmap(lambda key: mq.train(key, experiment))(seeds(3)),
        jax.lax.map(lambda key: mq.train(key, experiment), seeds(3)),
    ):
        np.testing.assert_allclose(run.q.weights, direct.q.weights, rtol=1e-5)
        for name, rows in direct.metrics.items():
            np.testing.assert_allclose(run.metrics[name], rows, rtol=1e-5, atol=1e-5)


def test_an_experiment_can_be_built_from_traced_numbers():
    base = mq.experiment({"problem": "no-solution"})

    def error(rate, discount):
        rule = mq.QLearning(rate, eta=0.5)
        experiment = mq.Experiment(
            env=base.env, q=base.q, source=base.source, rule=rule, discount=discount, steps=100
        )
        return mq.train(KEY, experiment).metrics["q_error"]

    mapped = jax.vmap(error)(jnp.array([0.1, 0.2]), jnp.array([0.9, 0.5]))
    np.testing.assert_allclose(mapped, [error(0.1, 0.9), error(0.2, 0.5)], rtol=1e-5)


@pytest.mark.slow_after(0)
def test_the_dtype_holds_whatever_mode_jax_is_in():
    with jax.enable_x64(True):
        experiment = mq.experiment(CONTROL | {"steps": 40})
        direct, traced = mq.train(KEY, experiment), jax.jit(mq.train)(KEY, experiment)
    assert direct.q.weights.dtype == traced.q.weights.dtype == np.float32
    np.testing.assert_allclose(direct.q.weights, traced.q.weights, rtol=1e-4)
    # Worker threads do not inherit the mode: two chunks must both resolve what float32 cannot.
    fine = one_pair(np.ones((2, 1, 1)), 1.0, [1.0], mq.QLearning(1e-12), steps=10, dtype="float64")
    np.testing.assert_allclose(
        np.asarray(mq.train(seeds(200), fine).q.weights) - 1, 9e-12, rtol=1e-3
    )


def test_divergence_is_sticky_and_relative_to_the_scale():
    def run(reward, start, rate):
        rule = mq.QLearning(mq.Decaying(rate, 10))
        return mq.train(
            KEY, one_pair(np.array([[[1]], [[0]]]), reward, [start], rule, steps=400, log_points=2)
        ).metrics

    # Steps above 2 overshoot ever further, until they have decayed.
    recovered = run(0, 1, rate=6)
    assert recovered["weight_norm"].max() < 1e-3 and recovered["diverged"].all()
    assert not run(1e9, 0, rate=0.5)["diverged"].any()
    assert not run(0, 1e9, rate=0.5)["diverged"].any()


def test_a_diverged_player_keeps_playing():
    metrics = mq.train(
        KEY, mq.experiment(CONTROL | {"learning_rate": 1e6, "epsilon_end": 0})
    ).metrics
    assert metrics["diverged"][-1] and metrics["weight_norm"][-1] == np.inf
    assert metrics["episodes"][-3:].sum() > 0


def test_random_play_fills_a_buffer_with_consecutive_states():
    env, source = mq.envs.make("CartPole-v1"), Gymnasium("CartPole-v1")
    buffer = Buffer.from_random_play(KEY, env, 200)
    states = np.array(buffer.states).T
    for state, action, following in zip(states, buffer.actions, states[1:], strict=False):
        after, _, _, terminated = source.step(state, action)
        assert (
            abs(following).max() <= 0.05 if terminated else np.allclose(following, after, atol=1e-5)
        )
    assert 0.35 < buffer.actions.mean() < 0.65


def test_the_pairs_of_a_batch_draw_independently():
    """One step of size 1 leaves the mean of 16 rewards, each 0 or 1 at even odds."""
    experiment = mq.Experiment(
        env=mq.envs.FiniteMDP(np.full((2, 1, 2), 0.5), np.tile([0, 1], (2, 1, 1))),
        q=mq.LinearQ.zeros(mq.features.Tabular(2), 1),
        source=Buffer([0], [0]),
        rule=mq.QLearning(1.0),
        discount=0,
        steps=1,
        batch_size=16,
    )
    means = mq.train(seeds(1024), experiment).q.weights[:, 0, 0]
    assert np.var(means) == pytest.approx(0.25 / 16, rel=0.15)
