"""`diverged` marks the runs that did, and no others."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mqjax as mq
from mqjax._xla import layout

KEYS = jax.random.split(jax.random.key(0), 8)


@pytest.mark.parametrize(
    ("rule", "beam", "max_leaves"),
    [
        (mq.QLearning(0.5), 4, None),
        (mq.QLearning(0.5), None, 4),
        (mq.rules.TargetNetwork(0.5), 4, None),
        (mq.rules.GreedyGQ(0.5, second_rate=0.5), 4, None),
    ],
    ids=["beam", "depth-first", "second weights", "gradient"],
)
@pytest.mark.slow_after(2)
def test_a_huge_prize_deep_in_the_tree_is_no_divergence(rule, beam, max_leaves, monkeypatch):
    if max_leaves:
        monkeypatch.setattr(layout, "for_runs", lambda *_, **__: layout.Layout(8, 8 * max_leaves))
    moves = np.eye(7)[[[max(s - 1, 0), min(s + 1, 6)] for s in range(7)]]
    experiment = mq.Experiment(
        env=mq.envs.FiniteMDP(moves, 1e8 * moves[..., 6], terminal=np.eye(7)[6]),
        q=mq.LinearQ.zeros(mq.features.Tabular(7), 2),
        source=mq.sources.Distribution(np.full((7, 2), 1 / 14)),
        rule=rule,
        lookahead=mq.Lookahead(6, beam=beam),
        discount=0.9,
        steps=100,
    )
    metrics = mq.train(KEYS, experiment).metrics
    assert not metrics["diverged"].any() and (metrics["weight_norm"][:, -1] > 1e8).all()


class Masking(eqx.Module):
    """Action 1 is illegal."""

    weights: jax.Array
    mask: float = eqx.field(static=True)
    adds: bool = eqx.field(static=True)

    def __call__(self, observation):
        q, legal = self.weights * (1 + jnp.sum(observation)), jnp.array([True, False])
        return q + jnp.where(legal, 0, self.mask) if self.adds else jnp.where(legal, q, self.mask)


class Still(eqx.Module):
    num_actions, time_limit = 2, 5

    def reset(self, key):
        return jnp.zeros(1)

    def step(self, key, state, action):
        return state, -1.0, False

    def observe(self, state):
        return state


FINITE = mq.envs.FiniteMDP(np.ones((1, 2, 1)), -np.ones((1, 2)), time_limit=5)


def masked_run(env, mask, adds, rate):
    experiment = mq.Experiment(
        env=env,
        q=mq.NetworkQ(Masking(jnp.zeros(2), mask, adds)),
        source=mq.sources.Replay(100, epsilon=0.5),
        rule=mq.QLearning(rate),
        discount=0.5,
        steps=300,
        eval_episodes=2,
    )
    return mq.train(KEYS[0], experiment)


@pytest.mark.parametrize(
    ("env", "mask", "adds"),
    [
        (Still(), -np.inf, False),
        (Still(), -1e9, True),
        (FINITE, -1e9, False),
        (FINITE, -np.inf, True),
    ],
)
@pytest.mark.slow_after(2)
def test_a_network_may_mask_illegal_actions(env, mask, adds):
    run = masked_run(env, mask, adds, rate=0.5)
    assert not run.metrics["diverged"].any()
    np.testing.assert_allclose(run.q.weights, [-2, 0], atol=1e-4)


@pytest.mark.parametrize("env", [Still(), FINITE])
def test_a_masking_network_that_diverges_is_still_marked(env):
    run = masked_run(env, -np.inf, False, rate=4.2)
    assert run.metrics["diverged"][-1] and np.isfinite(run.q.weights).all()


def test_weights_that_are_not_finite_earn_no_return():
    settings = {"problem": "cartpole", "learning_rate": 1e4, "steps": 400, "eval_episodes": 2}
    experiment = mq.experiment(settings | {"log_points": 400})
    run = mq.train(KEYS[0], experiment)
    finite = np.isfinite(run.metrics["weight_norm"])
    assert finite[0] and not finite[-1]
    assert np.isfinite(run.metrics["eval_return"][0])
    assert np.isnan(run.metrics["eval_return"][-1])
    assert np.isnan(mq.evaluate(KEYS[0], experiment.env, run.q, episodes=2)).all()
    with pytest.raises(ValueError, match="q is NaN"):
        mq.act(KEYS[0], experiment.env, run.q, experiment.env.reset(KEYS[0]))


def test_a_function_that_gives_nan_earns_no_return():
    assert np.isnan(mq.evaluate(KEYS[0], Still(), lambda _: [np.nan, 0], episodes=1))
