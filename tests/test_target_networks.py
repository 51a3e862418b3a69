"""The three rules that keep a target network, each as its source describes it."""

import jax
import numpy as np
import pytest

import mqjax as mq
from mqjax import rules

KEY = jax.random.key(0)
PHI = np.array([[[0.2, 0.1], [0.5, -0.3]], [[0.9, 0.4], [-0.2, 0.6]]])  # [S, A, K]


def one_pair(rule, steps):
    """Only action 0 of state 0 is trained. It pays 1 and leads to state 1, where φ is larger."""
    return mq.Experiment(
        env=mq.envs.FiniteMDP(np.eye(2)[[[1, 1], [1, 1]]], np.ones((2, 2))),
        q=mq.LinearQ(mq.features.Table(PHI), [1.0, -1.0]),
        source=mq.sources.Buffer(np.array([0]), [0]),
        rule=rule,
        discount=0.9,
        steps=steps,
    )


def algorithm_1(periods, period, clip):
    """Of Chen, Clarke and Maguluri, with the step size 8 / (1 + t / 3) in each inner loop."""
    target, fitted = np.array([1.0, -1.0]), np.array([1.0, -1.0])
    for _ in range(periods):
        for step in range(period):
            error = 1 + 0.9 * np.clip(PHI[1] @ target, -clip, clip).max() - PHI[0, 0] @ fitted
            fitted = fitted + 8 / (1 + step / 3) * error * PHI[0, 0]
        target, fitted = fitted, np.zeros(2)
    return target


@pytest.fixture(scope="module")
def truncated():
    rule = rules.TruncatedTarget(mq.Decaying(8, 3), target_period=5, clip=4)
    return mq.train(KEY, one_pair(rule, 23)).q  # the last three steps end no period


def test_the_truncated_target_restarts_at_each_copy(truncated):
    np.testing.assert_allclose(truncated.weights, algorithm_1(4, 5, clip=4), rtol=1e-5)


def test_the_estimate_is_truncated_also_once_saved(truncated, tmp_path):
    untruncated = PHI[1] @ algorithm_1(4, 5, clip=4)
    assert untruncated.max() > 4
    mq.save_q(tmp_path / "q", truncated)
    like = mq.LinearQ.zeros(mq.features.Table(PHI), 2)
    for q in truncated, mq.load_q(tmp_path / "q"), mq.load_q(tmp_path / "q", like):
        np.testing.assert_allclose(q(1), np.clip(untruncated, -4, 4), rtol=1e-5)


def test_the_plain_target_network_neither_restarts_nor_truncates():
    weights = np.array([1.0, -1.0])
    for step in range(60):
        if step % 5 == 0:
            target = weights
        weights = (
            weights + 8 * (1 + 0.9 * (PHI[1] @ target).max() - PHI[0, 0] @ weights) * PHI[0, 0]
        )
    assert (PHI[1] @ weights).max() > 1000
    q = mq.train(KEY, one_pair(rules.TargetNetwork(8, target_period=5), 60)).q
    np.testing.assert_allclose(q(1), PHI[1] @ weights, rtol=1e-4)


def test_defaults():
    def rule(name, **others):
        return mq.experiment({"problem": "star", "rule": name} | others).rule

    assert rule("target-network").clip is None
    truncated = rule("truncated-target", steps=10_000)
    assert (truncated.clip, truncated.target_period) == (pytest.approx(50), 40)
    assert rule("regularized-target").eta == 2
    with pytest.raises(ValueError, match="needs clip"):
        rule("truncated-target", problem="MountainCar-v0")


def test_the_regularized_target_learns_where_a_moving_average_diverges():
    settings = {"problem": "no-solution", "rule": "regularized-target", "seeds": 2}
    assert not mq.sweep(settings)["diverged"].any()
    assert "The published rule needs eta above 0" in repr(mq.plan(settings | {"eta": 0}))
    assert mq.sweep(settings | {"eta": 0, "steps": 100_000})["diverged"].any()


def test_the_outer_ball_is_the_larger():
    with pytest.raises(ValueError, match=r"outer_radius=1\.0 is not above inner_radius=2\.0"):
        rules.RegularizedTarget(0.1, second_rate=0.01, inner_radius=2, outer_radius=1)
