"""Learned models, and training from logs."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import bellman, random_mdp

import mqjax as mq
from mqjax._xla.draws import Stream
from mqjax.sources import Logged
from mqjax.training.runner import Training

KEY = jax.random.key(0)


def finite_logs(rng, mdp, rows):
    transitions, rewards, terminal = mdp
    states, actions = rng.integers(len(terminal) - 1, size=rows), rng.integers(2, size=rows)
    after = (transitions[states, actions].cumsum(1) < rng.random((rows, 1))).sum(1)
    noisy = rewards[states, actions] + rng.normal(size=rows)
    return states, actions, noisy, after, terminal[after]


def test_counts_draw_the_logged_frequencies_and_each_outcomes_mean_reward():
    rng = np.random.default_rng(0)
    states, actions, rewards, after, ended = columns = finite_logs(rng, random_mdp(rng, 5, 2), 300)
    logs, draws = Logged(*columns), 40_000
    model = mq.models.Counts(env := logs.environment(), logs)

    @jax.jit
    def outcomes(state, action):
        known = model.start(env, Stream.from_keys(KEY[None]), jnp.float32)
        known = model.update(known, logs.rows(np.arange(300)[:, None]))
        streams = Stream.from_keys(KEY).fork(jnp.arange(draws)[:, None, None])
        return model.step(known, streams, state[None, None], action[None, None, None])

    for state, action in np.ndindex(4, 2):
        seen = (states == state) & (actions == action)
        ours = outcomes(jnp.int32(state), jnp.int32(action))
        drawn = np.where(ours.terminated, 4, ours.states).ravel()
        expected = np.bincount(np.where(ended, 4, after)[seen], minlength=5) / seen.sum()
        np.testing.assert_allclose(np.bincount(drawn, minlength=5) / draws, expected, atol=0.01)
        for outcome in np.flatnonzero(expected):
            paid = rewards[seen & (np.where(ended, 4, after) == outcome)].mean()
            np.testing.assert_allclose(ours.reward.ravel()[drawn == outcome], paid, atol=1e-5)


@pytest.mark.parametrize(("depth", "beam"), [(2, None), (4, None), (5, 1)])
def test_a_pair_never_seen_is_a_leaf(depth, beam):
    """The logs hold 0 → 1 with reward 1, and steps that end: from 1 by action 0, and from 2."""
    logs = Logged([0, 1, 2], [0, 0, 1], [1.0, 2.0, 0.0], [1, 2, 2], [False, True, True])
    table = np.array([[0, 0], [100, 7], [np.nan, np.nan]])
    experiment = mq.Experiment(
        env=(env := logs.environment()),
        q=mq.LinearQ(mq.features.Tabular(3), jnp.array(table.T)),
        source=Logged([0, 2], [0, 1], [1.0, 0.0], [1, 2], [False, True]),
        model=mq.models.Counts(env, logs),
        rule=mq.QLearning(1.0),
        lookahead=mq.Lookahead(depth, beam=beam),
        discount=0.5,
        steps=20,
    )
    # Action 0 is worth its logged 2 and not q's 100; action 1 is worth q's 7, discounted once.
    assert mq.train(KEY, experiment).q.weights[0, 0] == 1 + 0.5 * 7


def test_a_networks_chance_of_ending_discounts_what_lies_beyond():
    """One state and reward 1. Its logs end one step in four, but the root's step goes on."""
    here, ones = np.zeros((2000, 1)), np.ones(2000)
    logs = Logged(here, 0 * ones, ones, here, np.arange(2000) % 4 == 0)
    experiment = mq.Experiment(
        env=(env := logs.environment()),
        q=mq.LinearQ(mq.features.Function(jnp.cos, env), [[10.0]]),
        source=Logged(here[:1], [0], [1.0], here[:1], [False]),
        model=mq.models.Network(env, 2, 0.03, 1000).with_logs(env, logs),
        rule=mq.QLearning(1.0),
        lookahead=mq.Lookahead(3),
        discount=0.8,
        steps=1,
    )
    expected = 1 + 0.8 * (1 + 0.6 * (1 + 0.6 * 10))
    assert mq.train(KEY, experiment).q.weights[0, 0] == pytest.approx(expected, abs=0.2)


@pytest.mark.slow
def test_logs_alone_reach_the_optimum_of_their_empirical_problem(tmp_path):
    rng = np.random.default_rng(0)
    mdp = random_mdp(rng, 5, 2)
    states, actions, rewards, after, ended = finite_logs(rng, mdp, 2000)
    np.savez(
        tmp_path / "logs.npz",
        observations=states,
        actions=actions[:, None],
        rewards=rewards,
        next_observations=after,
        terminals=ended * 1.0,
        timeouts=0 * ended,
    )
    settings = {"problem": tmp_path / "logs.npz", "depth": 2, "breadth": 64, "discount": 0.6}
    settings |= {"schedule": "decaying", "decay_steps": 2000, "steps": 300_000, "seeds": 1}
    results = mq.sweep(settings, tmp_path / "out")
    counts, paid = np.zeros((5, 2, 5)), np.zeros((5, 2))
    np.add.at(counts, (states, actions, after), 1)
    np.add.at(paid, (states, actions), rewards)
    visits = np.maximum(counts.sum(-1), 1)
    expected = bellman(counts / visits[..., None], paid / visits, mdp[2], 0.6, 0 * paid, 100)
    (weights,) = mq.load_weights(tmp_path / "out").values()
    np.testing.assert_allclose(weights.T, expected[:4], atol=0.08)
    assert (results["simulator_calls"] == 0).all()
    # The mean absolute value of the rewards' standard normal noise.
    assert results["model_reward_error"].iloc[-1] == pytest.approx(0.8, abs=0.15)


@pytest.mark.slow
def test_with_a_learned_model_depth_4_converges_on_star():
    results = mq.sweep({"problem": "star", "model": "learned", "depth": [1, 4], "seeds": 3})
    shallow, deep = (rows[rows["step"] == 200_000] for _, rows in results.groupby("depth"))
    assert shallow["diverged"].all() and deep["q_error"].max() < 1e-3
    assert (deep["simulator_calls"] == 200_000).all()
    # Six pairs in seven take the action with six equally likely outcomes.
    assert deep["model_error"].mean() == pytest.approx(6 / 7 * 5 / 6, abs=0.01)


@pytest.mark.slow
def test_with_a_learned_model_cartpole_reaches_400():
    results = mq.sweep({"problem": "cartpole", "model": "learned", "depth": 4, "seeds": 3})
    assert mq.summarize(results)["final"].item() >= 400
    last = results[results["step"] == 200_000]
    assert (last["simulator_calls"] == 200_032).all() and (last["model_error"] < 0.05).all()


@pytest.mark.slow
def test_a_policy_learned_from_gymnasiums_logs_alone_plays_well_there(tmp_path):
    env, rng, rows = gymnasium.make("CartPole-v1"), np.random.default_rng(0), []
    observation = env.reset(seed=0)[0]
    for action in rng.integers(2, size=20_000):
        after, reward, terminated, _, _ = env.step(action)
        after = env.reset()[0] if terminated else after  # as vector environments log it
        rows.append((observation, action, reward, observation := after, terminated))
    keys = "observations", "actions", "rewards", "next_observations", "terminals"
    np.savez(tmp_path / "logs.npz", **dict(zip(keys, zip(*rows, strict=True), strict=True)))
    settings = {"problem": tmp_path / "logs.npz", "features": "gaussian", "bins": 2, "depth": 4}
    run = mq.train(KEY, mq.experiment(settings | {"model_updates": 3000, "steps": 50_000}))
    assert (
        run.metrics["model_error"][-1] < 0.03 and run.metrics["model_termination_error"][-1] < 0.02
    )
    assert mq.evaluate(KEY, mq.envs.make("CartPole-v1"), run.q).mean() > 150  # random play gets 22


@pytest.mark.parametrize(
    "settings",
    [{"problem": "star"}, {"problem": "cartpole", "features": "network", "hidden_layers": 0}],
    ids=lambda settings: settings["problem"],
)
def test_stopping_and_resuming_anywhere_alters_no_model(settings):
    settings = settings | {"model": "learned", "model_units": 4, "depth": 2, "batch_size": 2}
    (task,) = mq.plan(settings | {"steps": 200, "log_points": 7, "seeds": 1}).tasks
    ends = []
    for stops in [200], [5, 32, 33, 127, 200]:
        saved = None
        for stop in stops:
            training = Training(task.group, task.chunk, saved)
            training._advance(stop)
            saved = training.snapshot()
        ends.append(training.results())
    np.testing.assert_equal(*ends)
