"""Beams and the double estimator."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import Gymnasium, gaussian_features, random_mdp

import mqjax as mq
from mqjax._xla import layout

KEY = jax.random.key(0)


def beam_search(step, q, actions, state, action, depth, width, discount):
    """Over Python lists. `step` returns the state, the observation, the reward and the end."""
    frontier, ended = [(0.0, state, [action])], []
    for level in range(depth):
        scored = []
        for gain, state, tried in frontier:
            for after, seen, reward, terminated in (step(state, a) for a in tried):
                total = gain + discount**level * reward
                if terminated:
                    ended.append(total)
                else:
                    scored.append((total + discount ** (level + 1) * q(seen).max(), total, after))
        scored.sort(key=lambda node: -node[0])
        frontier = [(total, after, range(actions)) for _, total, after in scored[:width]]
    return max(ended + [node[0] for node in scored])


@pytest.mark.parametrize(("depth", "beam"), [(3, 1), (7, 2), (9, 4), (8, 50), (4, 9)])
def test_a_beam_matches_a_search_over_lists(depth, beam):
    rng = np.random.default_rng(depth)
    successors, rewards = rng.integers(400, size=(400, 3)), rng.normal(size=(400, 3))
    terminal, table = rng.random(400) < 0.25, rng.normal(size=(400, 3))
    env = mq.envs.FiniteMDP(np.eye(400)[successors], rewards, terminal)
    states = np.flatnonzero(~terminal)[:64]
    actions = rng.integers(3, size=64)

    def step(state, action):
        after = successors[state, action]
        return after, after, rewards[state, action], terminal[after]

    expected = [
        beam_search(step, table.__getitem__, 3, state, action, depth, beam, 0.9)
        for state, action in zip(states, actions, strict=True)
    ]
    # Past the end, q is NaN: an ended path must neither spoil the ranking nor take a slot.
    q = mq.LinearQ(mq.features.Tabular(400), jnp.where(terminal, jnp.nan, table.T))
    targets = mq.build_targets(KEY, env, q, states, actions, depth=depth, beam=beam, discount=0.9)
    np.testing.assert_allclose(targets, expected, atol=1e-5)
    if (depth, beam) == (4, 9):  # as wide as the tree
        full = mq.build_targets(KEY, env, q, states, actions, depth=depth, discount=0.9)
        np.testing.assert_array_equal(targets, full)


def test_training_with_a_beam_matches_numpy_over_gymnasium():
    env, source = mq.envs.make("CartPole-v1"), Gymnasium("CartPole-v1")
    root, phi = np.array([0.3, -0.5, 0.1, 0.4]), gaussian_features(env.low, env.high, 2, 0.5)
    weights = np.random.default_rng(0).normal(size=(2, 16))
    experiment = mq.Experiment(
        env=env,
        q=mq.LinearQ(mq.features.Gaussian(env.low, env.high, 2), weights.copy()),
        source=mq.sources.Buffer(mq.envs.CartPoleState(*root[:, None]), [1]),
        rule=mq.QLearning(0.1),
        lookahead=mq.Lookahead(depth=20, beam=3),
        discount=0.9,
        steps=10,
    )
    for _ in range(10):
        target = beam_search(source.step, lambda o: weights @ phi(o), 2, root, 1, 20, 3, 0.9)
        weights[1] += 0.1 * (target - weights[1] @ phi(root)) * phi(root)
    np.testing.assert_allclose(mq.train(KEY, experiment).q.weights, weights, atol=1e-4)
    assert experiment.simulator_calls(1) == 1 + 2 + 18 * 3 * 2


def distribution_of_target(mdp, table, state, action, depth, tried, double):
    """Every outcome of a tree of breadth 1 with its probability, at a discount of 0.9."""
    transitions, rewards, terminal = mdp
    outcomes = {}
    for after in np.flatnonzero(transitions[state, action]):
        values = {0.0 if terminal[after] else table[after].max(): 1.0}
        if depth > 1 and not terminal[after]:
            values, best = {}, np.argsort(-table[after])[:tried]
            each = [
                distribution_of_target(mdp, table, after, a, depth - 1, tried, double) for a in best
            ]
            for draws in itertools.product(*(one.items() for one in each)):
                firsts, chances = zip(*draws, strict=True)
                worth = each[np.argmax(firsts)] if double else {max(firsts): 1.0}
                for value, chance in worth.items():
                    values[value] = values.get(value, 0) + chance * np.prod(chances)
        for value, chance in values.items():
            total = rewards[state, action] + 0.9 * value
            outcomes[total] = outcomes.get(total, 0) + chance * transitions[state, action, after]
    return outcomes


@pytest.mark.parametrize(
    ("beam", "estimator"), [(1, "mean"), (2, "mean"), (None, "double"), (2, "double")]
)
@pytest.mark.slow_after(2)
def test_random_trees_have_the_mean_and_variance_of_an_enumeration(beam, estimator):
    rng = np.random.default_rng(1)
    mdp, table, draws = random_mdp(rng, 4, 3), rng.normal(size=(4, 3)), 100_000
    exact = distribution_of_target(mdp, table, 0, 1, 3, beam, estimator == "double")
    values, chances = np.array(list(exact.items())).T
    mean = chances @ values
    variance = chances @ (values - mean) ** 2
    q, roots = mq.LinearQ(mq.features.Tabular(4), table.T), np.zeros(draws, int)
    tree = {"depth": 3, "beam": beam, "estimator": estimator, "discount": 0.9}
    targets = np.asarray(
        mq.build_targets(KEY, mq.envs.FiniteMDP(*mdp), q, roots, roots + 1, **tree)
    )
    assert abs(targets.mean() - mean) < 4 * np.sqrt(variance / draws)
    assert targets.var() == pytest.approx(variance, rel=0.03)


def test_going_depth_first_changes_no_pruned_or_double_target(monkeypatch):
    env, table = mq.envs.random_mdp(6, 3), np.random.default_rng(0).normal(size=(3, 6))
    arguments = KEY, env, mq.LinearQ(mq.features.Tabular(6), table), np.arange(6), np.ones(6, int)
    tree = {"depth": 4, "breadth": 2, "beam": 2, "estimator": "double", "discount": 0.9}
    whole = mq.build_targets(*arguments, **tree)
    monkeypatch.setattr(layout, "_CPU_LEAVES", 8)
    np.testing.assert_allclose(mq.build_targets(*arguments, **tree), whole, atol=1e-5)


class Undeclared(mq.envs.CartPole):
    deterministic = False


def test_without_noise_the_double_estimator_is_exact():
    env = Undeclared()
    weights = np.random.default_rng(0).normal(size=(2, 16))
    q = mq.LinearQ(mq.features.Gaussian(env.low, env.high, 2), weights)
    arguments = q, jax.vmap(env.reset)(jax.random.split(KEY, 32)), np.arange(32) % 2
    tree = {"depth": 3, "discount": 0.9}
    np.testing.assert_allclose(
        mq.build_targets(KEY, env, *arguments, breadth=2, estimator="double", **tree),
        mq.build_targets(KEY, mq.envs.CartPole(), *arguments, **tree),
        atol=1e-5,
    )


@pytest.mark.slow
def test_the_double_estimator_removes_the_bias():
    settings = {"problem": "bias", "depth": 4, "breadth": 2, "estimator": ["mean", "double"]}
    results = mq.sweep(settings | {"schedule": "decaying", "steps": 200_000, "seeds": 4})
    last = results[results["step"] == 200_000].groupby("estimator")
    assert last["q_bias"].mean()["mean"] == pytest.approx(1.392, abs=0.06)
    assert last["q_error"].max()["double"] < 0.1 and abs(last["q_bias"].mean()["double"]) < 0.05
    assert last["simulator_calls"].max()["double"] == 200_000 * (1 + 8 + 64 + 512)


def test_options_that_change_nothing_collapse():
    settings = {
        "problem": "cartpole",
        "depth": 4,
        "beam": [4, 100],
        "estimator": ["mean", "double"],
    }
    plan = mq.plan(settings | {"seeds": 1})
    assert plan.runs == 1 and "beam has no effect" in repr(plan)


def test_the_double_estimator_underestimates_a_close_call():
    """At depth 2 and breadth 1, action 1 wins its draw unless only action 0 reaches state 1."""
    settings = {"problem": "close-call", "depth": 2, "estimator": "double", "schedule": "decaying"}
    results = mq.sweep(settings | {"learning_rate": 0.3, "steps": 200_000, "log_points": 1})
    assert results["q_bias"].mean() == pytest.approx(-0.9 * 0.3 / 4 / (1 - 0.9**2), abs=0.02)
