"""scripts/own_loop.py, the whole algorithm on one page."""

import runpy
from pathlib import Path

import chex
import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest
from oracles import Gymnasium, gaussian_features

import mqjax as mq

SCRIPT = str(Path(__file__).parents[1] / "scripts" / "own_loop.py")


def test_its_update_is_the_papers():
    script, rng = runpy.run_path(SCRIPT), np.random.default_rng(0)
    env, root, weights = script["env"], np.array([0.3, -0.5, 0.1, 0.4]), rng.normal(size=(2, 16))
    phi = gaussian_features(env.low, env.high, bins=2, width=0.5)
    target = Gymnasium("CartPole-v1").target(lambda seen: weights @ phi(seen), root, 1, 4, 0.99)
    expected = weights + 0.03 * (target - weights[1] @ phi(root)) * np.outer([0, 1], phi(root))
    pairs = mq.envs.CartPoleState(*root[:, None]), np.array([1])
    after = jax.jit(script["learn"])(jax.random.key(0), weights, *pairs)
    chex.assert_trees_all_close(after, expected, atol=1e-5)


@pytest.mark.slow
def test_it_learns_to_balance(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    returns = runpy.run_path(SCRIPT, run_name="__main__")["returns"]
    plt.close("all")
    assert returns[0] < 30 and returns[-5:].mean() > 300
    assert Path("results/own-loop.png").exists()
