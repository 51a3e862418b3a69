from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import REFERENCE, Gymnasium, gaussian_features

import mqjax as mq
from mqjax import rules
from mqjax._xla import layout
from mqjax.config import catalog
from mqjax.rules.base import RuleState

KEY = jax.random.key(0)
GIVEN = {name: np.array(value, float) for name, value in REFERENCE["one_step"]["given"].items()}
ALPHA, BETA = GIVEN["alpha"], {"second_rate": GIVEN["beta"]}
RADII = {name: GIVEN[name] for name in ("inner_radius", "outer_radius")}
RULES = {
    "q_learning": rules.QLearning(ALPHA),
    "regularized_q": rules.QLearning(ALPHA, GIVEN["eta"]),
    "target_truncation": rules.TargetNetwork(ALPHA, target_period=3, clip=GIVEN["clip"]),
    "regularized_target": rules.RegularizedTarget(ALPHA, GIVEN["eta"], **BETA),
    "regularized_target_with_balls": rules.RegularizedTarget(ALPHA, GIVEN["eta"], **BETA, **RADII),
    "coupled_q": rules.Coupled(ALPHA, **BETA),
    "greedy_gq": rules.GreedyGQ(ALPHA, **BETA),
}


class GivenTransition(NamedTuple):
    continues: bool
    size: int = 1

    def value(self, weights):
        return GIVEN["features"][None] @ weights

    def target(self, weights, clip=np.inf):
        best = jnp.clip(GIVEN["next_features"] @ weights, -clip, clip).max(0, keepdims=True)
        return GIVEN["reward"] + self.continues * GIVEN["discount"] * best

    def add(self, weights, amounts):
        return weights + GIVEN["features"] * amounts


@pytest.mark.parametrize("ending", ["continuing", "terminal"])
@pytest.mark.parametrize("name", RULES)
def test_one_step_is_the_reference_one(name, ending):
    expected = REFERENCE["one_step"][ending][name]
    (second_name,) = expected.keys() - {"w"} or {None}
    with jax.enable_x64(True):
        weights, second = (key and jnp.array(GIVEN[key]) for key in ("w", second_name))
        batch = GivenTransition(ending == "continuing")
        weights, (second, *_) = RULES[name].update(weights, RuleState(second), batch, jnp.int32(1))
    np.testing.assert_allclose(np.ravel(weights), expected["w"], rtol=1e-8)
    if second_name:
        np.testing.assert_allclose(np.ravel(second), expected[second_name], rtol=1e-8)


def by_hand(name, w, phi, target, steps):
    """The rules as their papers write them. `target` gives τ and its gradient."""
    alpha, beta, eta = 0.1, 0.03, 0.5
    u = 0 * w if name == "greedy_gq" else w
    for step in range(steps):
        value = (phi * w).sum()
        if name == "target_truncation":
            u = w if step % 3 == 0 else u
            w = w + alpha * phi * (target(u, 2.5)[0] - value)
        elif name == "regularized_target_with_balls":
            followed = u + beta * (w * min(1, 2 / np.linalg.norm(w)) - u)
            w = w + alpha * ((target(u)[0] - value) * phi - eta * w)
            u = followed * min(1, 3 / np.linalg.norm(followed))
        elif name == "coupled_q":
            w, u = w + alpha * (target(u)[0] - value) * phi, u + beta * (phi * value - u)
        else:
            (tau, gradient), guess = target(w), (phi * u).sum()
            w = w + alpha * ((tau - value) * phi - guess * gradient)
            u = u + beta * (tau - value - guess) * phi
    return w


RIVALS = ["target_truncation", "regularized_target_with_balls", "coupled_q", "greedy_gq"]


@pytest.mark.parametrize(
    ("name", "bins", "max_leaves"),
    [(name, 2, None) for name in RIVALS]
    + [("greedy_gq", 5, None), ("greedy_gq", 2, 2), ("target_truncation", 2, 2)],
)
@pytest.mark.slow_after(4)
def test_rivals_at_depth_three_match_numpy_over_gymnasium(name, bins, max_leaves, monkeypatch):
    if max_leaves:
        monkeypatch.setattr(layout, "for_runs", lambda *_, **__: layout.Layout(1, max_leaves))
    env, source = mq.envs.make("CartPole-v1"), Gymnasium("CartPole-v1")
    root = np.array([0.3, -0.5, 0.15, 0.75])  # some of its branches fall, and some do not
    features = gaussian_features(env.low, env.high, bins, min(1, bins / 4))
    weights = 3 * np.random.default_rng(0).normal(size=(2, bins**4)) + 2

    def target(w, clip=np.inf, state=root, action=0, depth=3):
        state, observation, reward, terminated = source.step(state, action)
        if terminated:
            return reward, 0 * w
        if depth == 1:
            options = [
                (
                    np.clip(w[a] @ features(observation), -clip, clip),
                    np.outer(np.eye(2)[a], features(observation)),
                )
                for a in (0, 1)
            ]
        else:
            options = [target(w, clip, state, a, depth - 1) for a in (0, 1)]
        value, gradient = max(options, key=lambda option: option[0])
        return reward + 0.9 * value, 0.9 * gradient

    assert abs(target(weights)[1]).max() > 0
    experiment = mq.Experiment(
        env=env,
        q=mq.LinearQ(mq.features.Gaussian(env.low, env.high, bins), weights),
        source=mq.sources.Buffer(mq.envs.CartPoleState(*root[:, None]), [0]),
        rule=RULES[name],
        lookahead=mq.Lookahead(3),
        discount=0.9,
        steps=20,
        batch_size=2,
    )
    expected = by_hand(name, weights, np.outer([1, 0], features(root)), target, steps=20)
    np.testing.assert_allclose(mq.train(KEY, experiment).q.weights, expected, atol=2e-4)


class FallsIntoNaN(NamedTuple):
    num_actions: int = 2

    def reset(self, key):
        return jnp.zeros(1)

    def step(self, key, state, action):
        return jnp.where(action == 0, jnp.nan, state + 0.1), 1.0, action == 0

    def observe(self, state):
        return state


def test_nan_past_the_end_does_not_reach_the_gradient():
    experiment = mq.Experiment(
        env=FallsIntoNaN(),
        q=mq.LinearQ.zeros(mq.features.Gaussian([0], [1], 3), 2),
        source=mq.sources.Replay(50, epsilon=0.5),
        rule=RULES["greedy_gq"],
        lookahead=mq.Lookahead(3),
        discount=0.5,
        steps=200,
    )
    weights = mq.train(KEY, experiment).q.weights
    assert np.isfinite(weights).all() and weights.max() > 0.5


@pytest.mark.parametrize("source", ["distribution", "buffer", "replay"])
@pytest.mark.slow
def test_every_rule_learns_from_every_source(source, tmp_path):
    # A corridor: action 1 moves on towards a paying end, and action 0 stays.
    moves = np.eye(4)[[[0, 1], [1, 2], [2, 3], [3, 3]]]
    np.savez(
        tmp_path / "mdp.npz",
        transitions=moves,
        rewards=moves[..., 3],
        terminal=np.eye(4)[3],
        discount=0.5,
    )
    settings = {
        "problem": tmp_path / "mdp.npz",
        "rule": list(catalog.RULES),
        "source": source,
        "depth": 2,
    }
    settings["eta"] = 0  # or the regularized target would settle short of q*
    results = mq.sweep(
        settings | {"epsilon_end": 1, "steps": 40_000, "learning_rate": 0.05, "seeds": 1}
    )
    errors = mq.summarize(results, "q_error").set_index("rule")["final"]
    assert errors.drop("coupled").max() < 1e-3
    # Coupled Q-learning bootstraps from u = Cw, a sixth of w here, and so falls short of q*.
    assert 0.05 < errors["coupled"] < 0.3


@pytest.mark.slow_after(0)
def test_the_gradient_of_a_broad_tree_is_the_same_in_any_layout(monkeypatch):
    settings = {"problem": "star", "rule": "greedy-gq", "depth": 3, "breadth": 2, "steps": 100}
    keys, weights = jax.random.split(KEY, 20), np.random.default_rng(0).normal(size=16)
    experiment = eqx.tree_at(lambda e: e.q.weights, mq.experiment(settings), weights)
    together = mq.train(keys, experiment).q.weights
    monkeypatch.setattr(layout, "for_runs", lambda *_, **__: layout.Layout(1, 4))
    np.testing.assert_allclose(mq.train(keys, experiment).q.weights, together, atol=1e-4)
