"""Which default wins, among a preset's, a problem's and those of the user's own parts."""

import jax.numpy as jnp
import pytest

import mqjax as mq


def image_task():
    return mq.Problem(mq.envs.make("Breakout-MinAtar"), {"learning_rate": 0.01, "batch_size": 32})


def with_a_preset():
    return mq.Problem(mq.envs.CartPole(), {"preset": "lookahead", "actors": 16, "depth": 3})


def phi(board):
    return jnp.sin(board)


def normed(env, layer_norm=True):
    return mq.NetworkQ.mlp(env, layer_norm=layer_norm)


POLE = {"problem": "cartpole"}


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"problem": image_task}, {"preset": "pqn", "learning_rate": 0.01, "batch_size": 32}),
        ({"problem": "Breakout-MinAtar", "steps": 2000}, {"horizon": 15, "steps": 1920}),
        ({"problem": "pgx/2048", "preset": "lookahead"}, {"breadth": 2, "trace": 0}),
        (POLE | {"preset": "lookahead"}, {"depth": 2, "act_depth": 2, "trace": 0.65}),
        ({"problem": "FrozenLake-v1", "preset": "lookahead"}, {"act_depth": 1, "trace": 0}),
        ({"problem": with_a_preset}, {"source": "rollouts", "actors": 16, "act_depth": 3}),
        (
            POLE | {"preset": "pqn", "trace": 0, "gradient_clip": 0},
            {"trace": 0, "gradient_clip": None},
        ),
        (POLE | {"preset": "lookahead", "depth": 2}, {"features": "gaussian", "act_depth": 2}),
        (POLE | {"preset": "pqn", "features": phi}, {"optimizer": "sgd", "batch_size": 1}),
        (POLE | {"preset": "dqn", "features": normed}, {"optimizer": "adam", "layer_norm": True}),
        (POLE | {"features": "network", "source": "rollouts"}, {"rule": "q-learning"}),
        (
            POLE | {"preset": "lookahead", "source": "buffer", "eval_episodes": 1, "eval_depth": 0},
            {"act_depth": 0, "eval_depth": None},
        ),
    ],
)
def test_the_settings_in_effect(given, expected):
    ((config_id, config),) = mq.plan(given).grid.configs.items()
    assert config.settings.model_dump(include=set(expected)) == expected
    # As results store them, they stand for the same config.
    stored = {"gradient_clip": 0} | config.settings.model_dump(exclude_none=True)
    assert list(mq.plan(stored).grid.configs) == [config_id]
