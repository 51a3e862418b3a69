"""`mq.rollout`, and problems without a discount."""

import gymnasium
import jax
import numpy as np
import pytest

import mqjax as mq
from mqjax.features import Tabular

KEY = jax.random.key(0)


def test_a_rollout_is_gymnasiums_shortest_path_along_the_cliff():
    env, source = mq.envs.make("CliffWalking-v1"), gymnasium.make("CliffWalking-v1")
    q = mq.LinearQ(Tabular(48), env.optimal_q(1).T)
    episode = mq.rollout(KEY, env, q, time_limit=20)
    assert (episode.length, episode.terminated, episode.rewards.sum()) == (13, True, -13)
    seen = [source.reset()[0], *(source.step(int(a))[0] for a in episode.actions[:13])]
    assert episode.observations.tolist() == episode.states.tolist() == seen + [47] * 7
    assert episode.actions[13:].tolist() == [-1] * 7
    cut = mq.rollout(KEY, env, q, time_limit=5)
    assert (cut.length, cut.terminated) == (5, False)


@pytest.mark.parametrize("tree", [{}, {"depth": 2, "breadth": 2, "sampling": "stratified"}])
def test_it_is_the_first_episode_that_evaluate_plays(tree):
    env = mq.envs.random_mdp()
    q = mq.LinearQ(Tabular(20), np.random.default_rng(0).normal(size=(4, 20)))
    options = tree | {"time_limit": 30, "discount": 0.9}
    rewards = jax.jit(lambda key: mq.rollout(key, env, q, **options).rewards)(KEY)
    assert rewards.sum() == pytest.approx(mq.evaluate(KEY, env, q, **options)[0].item(), rel=1e-5)


def test_q_learning_without_a_discount_finds_the_textbooks_values():
    settings = {"problem": "CliffWalking-v1", "discount": 1, "learning_rate": 0.5, "depth": 2}
    run = mq.train(KEY, mq.experiment(settings | {"steps": 50_000}))
    assert run.q(36).max() == pytest.approx(-13, abs=1e-3)
    assert run.metrics["q_error"][-1] < 1e-3 and not run.metrics["diverged"].any()
    assert mq.experiment({"problem": "cartpole", "discount": 1}).discount == 1


def test_divergence_without_a_discount_is_still_marked(tmp_path):
    """w → 2w, with one chance in a hundred of an end."""
    arrays = {"transitions": np.tile([0, 0.99, 0.01], (3, 1, 1)), "rewards": np.ones((3, 1))}
    arrays |= {"features": [[[1]], [[2]], [[0]]], "terminal": [0, 0, 1], "discount": 1}
    np.savez(tmp_path / "mdp.npz", **arrays)
    assert mq.sweep({"problem": tmp_path / "mdp.npz", "steps": 2000, "seeds": 1})["diverged"].any()


@pytest.mark.parametrize(
    "settings",
    [{"problem": "bias"}, {"problem": "Pendulum-v1", "env_params": {"actions": [-1, 1]}}],
    ids=["finite", "gymnax"],
)
def test_episodes_that_never_end_need_a_discount(settings):
    with pytest.raises(ValueError, match="discount"):
        mq.experiment(settings | {"discount": 1})
