import itertools

import numpy as np
import pytest
from oracles import random_mdp

import mqjax as mq
from mqjax._util.refusal import Refusal

FiniteMDP = mq.envs.FiniteMDP


def value_iteration(env, discount, sweeps):
    legal = True if env.legal is None else env.legal
    rewards, onward, q = env.expected_rewards(), env.onward(), np.zeros(env.transitions.shape[:2])
    for _ in range(sweeps):
        q = np.where(legal, rewards + discount * onward @ q.max(1), -np.inf)
    return q


def toy_text(name, **params):
    return mq.exact.model({"problem": name, "env_params": params}).env


def walk(successors, rewards, **others):
    """A deterministic problem whose last state is terminal."""
    states = len(successors)
    return FiniteMDP(np.eye(states)[successors], rewards, np.arange(states) == states - 1, **others)


def gambler(goal, heads):
    transitions, legal = np.zeros((goal + 1, goal // 2 + 1, goal + 1)), np.zeros((goal + 1, 51))
    for capital in range(1, goal):
        for stake in range(min(capital, goal - capital) + 1):
            legal[capital, stake] = 1
            transitions[capital, stake, capital + stake] += heads
            transitions[capital, stake, capital - stake] += 1 - heads
    return FiniteMDP(transitions, transitions[..., goal], legal=legal[:, : goal // 2 + 1])


@pytest.mark.parametrize("seed", range(10))
def test_illegal_actions_are_worth_minus_infinity_and_change_no_value(seed):
    rng = np.random.default_rng(seed)
    transitions, rewards, terminal = random_mdp(rng, 8, 4)
    # Every value is negative, so the row that stands in for an illegal one would win.
    env = FiniteMDP(transitions, rewards - 5, terminal, legal=rng.random((8, 4)) < 0.6)
    q = env.optimal_q(0.9)
    np.testing.assert_allclose(q, value_iteration(env, 0.9, 400), atol=1e-10)
    assert (np.isneginf(q) == ~env.legal).all() and not q[env.terminal].any()


def test_the_textbooks_undiscounted_problems():
    assert toy_text("CliffWalking-v1").optimal_q(1)[36, 0] == pytest.approx(-13)
    assert toy_text("FrozenLake-v1").optimal_q(1)[0].max() == pytest.approx(14 / 17)
    values = gambler(100, 0.4).optimal_q(1).max(1)
    np.testing.assert_allclose(values[[25, 50, 75]], [0.16, 0.4, 0.64])
    ruin = (0.45 / 0.55) ** np.arange(101)  # with the odds on, the least stake is best
    values = gambler(100, 0.55).optimal_q(1).max(1)
    np.testing.assert_allclose(values[:-1], ((1 - ruin) / (1 - ruin[-1]))[:-1], atol=1e-10)


@pytest.mark.parametrize(
    ("name", "params", "sweeps"),
    [
        ("Taxi-v4", {}, 40),
        ("CliffWalking-v1", {"is_slippery": True}, 2000),
        ("FrozenLake-v1", {"map_name": "8x8"}, 4000),
        ("FrozenLake-v1", {"is_slippery": False}, 20),
    ],
)
def test_undiscounted_toy_text_agrees_with_value_iteration(name, params, sweeps):
    env = toy_text(name, **params)
    env.check_undiscounted()
    np.testing.assert_allclose(env.optimal_q(1), value_iteration(env, 1, sweeps), atol=1e-9)


def test_random_undiscounted_problems_have_the_limit_of_the_best_policy_or_are_refused():
    outcomes = []
    for rng in map(np.random.default_rng, range(150)):
        transitions = np.eye(5)[rng.integers(5, size=(2, 5, 2))]
        transitions = np.where(rng.random((5, 2, 1)) < 0.3, transitions.mean(0), transitions[0])
        legal = rng.random((5, 2)) < [1, 0.8]
        rewards = rng.choice([-1, 0, 0, 1], (5, 2)) / 10
        env = FiniteMDP(transitions, rewards, np.arange(5) == 4, legal=legal)
        rewards, onward, rows = env.expected_rewards(), env.onward(), np.arange(5)
        policies = itertools.product(*map(np.flatnonzero, legal))
        systems = [(np.eye(5) - (1 - 1e-8) * onward[rows, p], rewards[rows, p]) for p in policies]
        best = np.max([np.linalg.solve(*system) for system in systems], 0)
        steps = np.min([np.linalg.solve(system, np.ones(5)) for system, _ in systems], 0)
        reason = "cannot reach" if steps.max() > 1e4 else "infinite" if best.max() > 1e4 else None
        outcomes.append(reason)
        if reason:
            for call in env.check_undiscounted, lambda env=env: env.optimal_q(1):
                with pytest.raises(Refusal, match=reason):
                    call()
        else:
            env.check_undiscounted()
            np.testing.assert_allclose(env.optimal_q(1).max(1), best, atol=1e-5)
    assert min(map(outcomes.count, ("cannot reach", "infinite", None))) >= 10


def test_a_cycle_that_pays_nothing_beats_an_end_that_costs():
    np.testing.assert_allclose(walk([[0, 1], [1, 1]], [[0, -1], [0, 0]]).optimal_q(1)[0], [0, -1])
    # The total swings between 1 and 0, and every discount near 1 makes that a half.
    swing = walk([[1, 2], [0, 2], [2, 2]], [[1, -5], [-1, -5], [0, 0]])
    np.testing.assert_allclose(swing.optimal_q(1)[:2], [[0.5, -5], [-0.5, -5]])
    # 0.1 + 0.2 − 0.3 is above 0 in floating point.
    rounded = walk([[1, 3], [2, 3], [0, 3], [3, 3]], [[0.1, 1], [0.2, 0], [-0.3, 0], [0, 0]])
    np.testing.assert_allclose(rounded.optimal_q(1).max(1), [1, 0.9, 0.7, 0])


def test_a_policy_that_takes_ages_to_end_does_not_spoil_the_answer():
    steps, ahead = np.eye(121), np.eye(121, k=1)
    transitions = np.stack([0.6 * ahead + 0.4 * steps[0], 0.5 * ahead + 0.5 * steps], 1)
    env = FiniteMDP(transitions, -np.ones((121, 2)), steps[-1])
    np.testing.assert_allclose(env.optimal_q(1), value_iteration(env, 1, 800))


def test_refusals_name_the_state_and_the_fix():
    trapped = walk([[1, 2], [1, 2], [2, 2]], np.zeros((3, 2)), legal=[[1, 1], [1, 0], [1, 1]])
    with pytest.raises(Refusal, match=r"discount=1.0 .* state 1 cannot reach .* below 1"):
        trapped.check_undiscounted()
    paying = walk([[1, 2], [0, 2], [2, 2]], [[-1, 0], [2, 0], [0, 0]])
    with pytest.raises(Refusal, match=r"action 0 in state 1 .* pays 0.5 a step. Use a discount"):
        paying.check_undiscounted()
    with pytest.raises(Refusal, match=r"discount=1.5 .*\[0, 1\]"):
        paying.optimal_q(1.5)
