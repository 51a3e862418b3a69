"""Sutton and Barto's examples 6.6 and 6.7, and one step of Double DQN."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mqjax as mq
from mqjax.features import Tabular, Tuples

KEY = jax.random.key(0)
ONLINE = {"source": "replay", "buffer_size": 1, "store": "transitions", "discount": 1}
ONLINE |= {"epsilon_fraction": 0, "epsilon_end": 0.1}


@pytest.mark.parametrize(
    "source",
    [ONLINE, ONLINE | {"source": "rollouts", "actors": 1, "horizon": 1}],
    ids=["replay", "rollouts"],
)
@pytest.mark.slow
def test_q_learning_walks_along_the_cliff_and_falls_while_it_explores(source):
    settings = {"problem": "CliffWalking-v1", "learning_rate": 0.5, "steps": 20_000, "seeds": 32}
    last = mq.sweep(settings | source | {"log_points": 2, "eval_episodes": 1, "time_limit": 10_000})
    last = last[last["step"] == 20_000]
    assert (last["eval_return"] == -13).all()
    assert last["episode_return"].mean() == pytest.approx(-50, abs=3)


class TwoChoices(eqx.Module):
    """From A, right ends the episode and left leads to B, whose ten actions each pay N(−0.1, 1)."""

    num_actions, num_observations = 10, 2

    def reset(self, key):
        return jnp.int32(0)

    def step(self, key, state, action):
        reward = state * (jax.random.normal(key) - 0.1)
        return jnp.int32(1), reward, (state == 1) | (action == 1)

    def observe(self, state):
        return state

    def legal_actions(self, state):
        return (state == 1) | (jnp.arange(10) < 2)


def test_double_q_learning_escapes_the_maximisation_bias():
    settings = ONLINE | {"problem": TwoChoices, "steps": 420, "log_points": 21, "seeds": 1000}
    results = mq.sweep(settings | {"rule": ["q-learning", "double-q"]})
    # An episode takes two steps if it goes left, and otherwise one.
    left = 20 / results.groupby(["rule", "step"])["episodes"].mean() - 1
    plain, double = left["q-learning"].to_numpy(), left["double-q"].to_numpy()
    assert plain.max() > 0.9 and plain[-1] == pytest.approx(0.12, abs=0.03)
    assert double.max() < 0.55 and double[-1] == pytest.approx(0.07, abs=0.02)


@pytest.mark.parametrize("beam", [None, 1])
def test_double_dqn_values_the_online_weights_choice_with_the_copy(beam):
    moves, rewards = np.array([[1, 0], [0, 1]]), np.array([[-3.0, 1.0], [0.5, -2.0]])
    start = np.array([[2.0, 1.0], [0.0, 3.0]])
    experiment = mq.Experiment(
        env=mq.envs.FiniteMDP(np.eye(2)[moves], rewards),
        q=mq.LinearQ(Tabular(2), start.T),
        source=mq.sources.Buffer([0], [0]),
        rule=mq.rules.DoubleQ(0.5, target_period=4),
        lookahead=mq.Lookahead(3, beam=beam),
        discount=0.9,
        steps=10,
    )

    def target(state, action, depth):
        after = moves[state, action]
        if depth == 1:
            return rewards[state, action] + 0.9 * copy[after, q[after].argmax()]
        tried = [max((0, 1), key=lambda a: target(after, a, 1))] if beam else (0, 1)
        return rewards[state, action] + 0.9 * max(target(after, a, depth - 1) for a in tried)

    q = start.copy()
    for step in range(10):
        if step % 4 == 0:
            copy = q.copy()
        q[0, 0] += 0.5 * (target(0, 0, 3) - q[0, 0])
    np.testing.assert_allclose(mq.train(KEY, experiment).q.weights, q.T, rtol=1e-5)


def test_tuples_have_a_table_for_each_row_column_and_square():
    board = np.random.default_rng(0).integers(5, size=(4, 4))
    groups = [*board, *board.T, *(board[i : i + 2, j : j + 2].ravel() for i, j in np.ndindex(3, 3))]
    entries = [
        4**4 * n + np.minimum(cells, 3) @ 4 ** np.arange(4) for n, cells in enumerate(groups)
    ]
    weights = np.random.default_rng(1).normal(size=(2, 17 * 4**4))
    for seen in board, np.eye(5, dtype=bool)[board]:
        features = Tuples(seen.shape, bins=4)
        assert np.flatnonzero(features(seen)).tolist() == entries
        expected = weights[:, entries].sum(1) / 17**0.5
        np.testing.assert_allclose(mq.LinearQ(features, weights)(seen), expected, rtol=1e-5)


def test_tuples_refuse_planes_that_are_not_one_hot():
    with pytest.raises(ValueError, match="not one-hot"):
        mq.plan({"problem": "Breakout-MinAtar", "features": "tuples", "bins": 4})
