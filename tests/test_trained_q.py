"""Saving, evaluating, acting with and plotting a q."""

import gymnasium
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest
from oracles import REFERENCE, Gymnasium

import mqjax as mq

KEY = jax.random.key(0)
CARTPOLE = mq.envs.make("CartPole-v1")
BOX = CARTPOLE.low, CARTPOLE.high


def filled(q):
    return q.with_weights(np.random.default_rng(0).normal(size=q.weights.shape).astype("f"))


QS = {
    "gaussian": mq.LinearQ.zeros(mq.features.Gaussian(*BOX, [2, 3, 2, 2], 0.4, "sum"), 2),
    "tile": mq.LinearQ.zeros(mq.features.Tile(*BOX, 3, 5), 2),
    "fourier": mq.LinearQ.zeros(mq.features.Fourier(*BOX, 1), 2),
    "polynomial": mq.LinearQ.zeros(mq.features.Polynomial(*BOX, 2), 2),
    "tabular": mq.LinearQ.zeros(mq.features.Tabular(4), 2),
    "table": mq.LinearQ.zeros(mq.features.Table(np.arange(24).reshape(4, 2, 3)), 2),
}


@pytest.mark.parametrize("runs", [(), (3,)])
@pytest.mark.parametrize("name", [*QS, "network"])
def test_a_saved_q_loads_as_it_was(name, runs, tmp_path):
    q = filled(QS.get(name) or mq.NetworkQ.mlp(CARTPOLE, 5, 1, *BOX))
    q = jax.tree.map(lambda x: np.broadcast_to(x, runs + x.shape), q)
    mq.save_q(tmp_path / "new folder" / "q", q)
    seen = 2 if name.startswith("tab") else [0.1, -0.2, 0.05, 0.3]
    np.testing.assert_array_equal(mq.load_q(tmp_path / "new folder" / "q")(seen), q(seen))


def test_a_users_features_need_a_q_like_the_saved_one(tmp_path):
    like = mq.LinearQ.zeros(mq.features.Function(jnp.tanh, CARTPOLE), 2)
    mq.save_q(tmp_path / "q", filled(like))
    np.testing.assert_array_equal(mq.load_q(tmp_path / "q", like).weights, filled(like).weights)
    (tmp_path / "text").write_text("not a q")
    for arguments, message in {
        ("q", None): "like=",
        ("q", "tile"): "weights has shape",
        ("text", None): "is damaged",
        ("missing", None): "holds no q",
    }.items():
        with pytest.raises(ValueError, match=message):
            mq.load_q(tmp_path / arguments[0], QS.get(arguments[1]))


@pytest.mark.slow
def test_a_policy_from_our_cartpole_scores_as_well_in_gymnasiums():
    run = mq.train(KEY, mq.experiment({"problem": "cartpole", "depth": 2, "eval_episodes": 8}))
    env, theirs = gymnasium.make("CartPole-v1"), []
    for seed in range(8):
        observation, score, done = env.reset(seed=seed)[0], 0, False
        while not done:
            observation, reward, *ends, _ = env.step(int(np.argmax(run.q(observation))))
            score, done = score + reward, any(ends)
        theirs.append(score)
    ours = mq.evaluate(KEY, CARTPOLE, run.q)
    assert min(np.mean(theirs), ours.mean(), run.metrics["eval_return"][-1]) >= 475


@pytest.mark.slow
def test_mountain_car_is_solved_with_tile_coding():
    runs = mq.train(jax.random.split(KEY, 4), mq.experiment({"problem": "MountainCar-v0"}))
    assert isinstance(runs.q.features, mq.features.Tile)
    returns = mq.evaluate(KEY, mq.envs.make("MountainCar-v0"), runs.q)
    assert returns.shape == (4, 100) and returns.mean() >= -110  # gymnasium's threshold


@pytest.mark.parametrize("name", ["FrozenLake-v1", "CliffWalking-v1", "Taxi-v4"])
@pytest.mark.slow
def test_tabular_training_reaches_the_toy_text_optimum(name):
    settings = {"problem": name}
    if name == "FrozenLake-v1":  # it is random, so the steps must decay
        settings |= {"schedule": "decaying", "decay_steps": 20_000, "steps": 5_000_000}
    run, expected = mq.train(KEY, mq.experiment(settings)), REFERENCE["toy_text"][name]
    np.testing.assert_allclose(run.q(expected["state"]), expected["q"], atol=0.01)
    assert run.metrics["q_error"][-1] < 0.03


def test_returns_count_until_the_end_or_the_limit_and_ties_are_random():
    """Action 0 pays 1 and goes on; action 1 pays 10 and ends."""
    env = mq.envs.FiniteMDP([np.eye(2)] * 2, [[1, 10]] * 2, terminal=[0, 1], time_limit=7)
    assert (mq.evaluate(KEY, env, lambda state: [1.0, 0.0]) == 7).all()
    assert (mq.evaluate(KEY, env, lambda state: [0.0, 1.0]) == 10).all()
    tied = mq.evaluate(KEY, env, lambda state: [0.0, 0.0], episodes=4000, time_limit=2)
    shares = [(tied == total).mean() for total in (10, 11, 2)]
    np.testing.assert_allclose(shares, [0.5, 0.25, 0.25], atol=0.03)
    # Looking ahead overrules a q that would stop at once.
    ahead = {"depth": 2, "discount": 1, "episodes": 3}
    assert (mq.evaluate(KEY, env, lambda state: [0.0, 1.0], **ahead) == 7).all()


def test_acting_with_lookahead_matches_a_search_over_gymnasium():
    q, source = filled(QS["fourier"]), Gymnasium("CartPole-v1")
    for root in np.random.default_rng(0).uniform(-0.2, 0.2, (12, 4)):
        state = mq.envs.CartPoleState(*root)
        assert mq.act(KEY, CARTPOLE, q, state) == np.argmax(q(root))
        targets = [source.target(q, root, action, 3, 0.9) for action in range(2)]
        assert targets[mq.act(KEY, CARTPOLE, q, state, depth=3, discount=0.9)] == max(targets)
    with pytest.raises(ValueError, match="discount=None"):
        mq.act(KEY, CARTPOLE, q, state, depth=3)


def test_plots_put_the_first_coordinate_across():
    def q(xy):
        return jnp.array([xy[0], 0.5])

    values, actions = (
        draw(q, [0, 10], [1, 20]).images[0].get_array()
        for draw in (mq.plots.values, mq.plots.policy)
    )
    plt.close("all")
    assert (values[:, 0] == 0.5).all() and (values[:, -1] > 0.99).all()
    assert (actions[:, :100] == 1).all() and (actions[:, 100:] == 0).all()
