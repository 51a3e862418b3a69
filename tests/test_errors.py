"""Bad input gets a ValueError that names the setting and the value, before anything compiles."""

from collections.abc import Callable
from typing import NamedTuple

import gymnax  # noqa: F401  (importing it compiles, which no refusal here may do)
import jax
import numpy as np
import optax
import pytest

import mqjax as mq
from mqjax.envs import CartPoleState, FiniteMDP
from mqjax.features import Gaussian, Table, Tabular
from mqjax.sources import Buffer, Distribution

KEY = jax.random.key(0)
P, R = np.full((3, 2, 3), 1 / 3), np.zeros((3, 2))
ENV, Q = FiniteMDP(P, R), mq.LinearQ.zeros(Tabular(3), 2)
POLE = mq.envs.make("CartPole-v1")
POLE_Q = mq.LinearQ.zeros(Gaussian(POLE.low, POLE.high, 2), 2)


def edited(array, place, value):
    array = array.copy()
    array[place] = value
    return array


def target(env=ENV, q=Q, state=0, action=0, key=KEY, **tree):
    return mq.build_target(key, env, q, state, action, **{"discount": 0.9} | tree)


def targets(states, actions, env=ENV, q=Q):
    return mq.build_targets(KEY, env, q, states, actions, discount=0.9)


def parts(**changes):
    whole = {"env": ENV, "q": Q, "source": Buffer([0], [0]), "rule": mq.QLearning(0.1)}
    return mq.Experiment(**whole | {"discount": 0.9, "steps": 10} | changes)


class Stepping(NamedTuple):
    step: Callable
    num_actions: int = 2
    reset: Callable = lambda key: np.zeros(4)
    observe: Callable = lambda state: state


CALLS = {
    "did not return three values": lambda: target(
        Stepping(lambda *_: (0, 1, 2, 3)), POLE_Q, np.zeros(4)
    ),
    r"shape \(4,\) into \(3,\)": lambda: target(
        Stepping(lambda k, s, a: (s[:3], 1, False)), POLE_Q, np.zeros(4)
    ),
    "depth=0 .*Use depth=1": lambda: target(depth=0),
    "depth=True ": lambda: target(depth=True),
    "breadth=2.5 .*Use breadth=1": lambda: target(breadth=2.5),
    r"discount=1.5 .*\[0, 1\]": lambda: target(discount=1.5),
    "discount=nan": lambda: target(discount=float("nan")),
    "depth=40 .*Lower the depth": lambda: target(depth=np.int64(40), breadth=np.int64(4)),
    "key=0 .*jax.random.key": lambda: target(key=0),
    "action is 2. Use integers from 0 to 1": lambda: target(action=2),
    "action has dtype float": lambda: target(action=1.0),
    r"state\[1\] is -1": lambda: targets([0, -1], [0, 0]),
    r"state has shape \(3,\). Give it shape \(2,\)": lambda: targets([0, 1, 2], [0, 0]),
    r"action has shape \[2\]": lambda: target(state=[0, 1], action=[0, 0]),
    r"state has shape \(5, 4\).*CartPoleState": lambda: targets(
        np.zeros((5, 4)), [0] * 5, POLE, POLE_Q
    ),
    r"q\(observation\) has shape \[3\].*\[2\]": lambda: target(q=lambda o: np.zeros(3)),
    "q has 3 actions": lambda: target(q=mq.LinearQ.zeros(Tabular(3), 3)),
    "features has 2 states": lambda: target(q=mq.LinearQ.zeros(Tabular(2), 2)),
    "need a state number": lambda: target(POLE, Q, CartPoleState(0.0, 0.0, 0.0, 0.0)),
    "the grid has 4 dimensions": lambda: target(q=POLE_Q),
    "env='CartPole-v1' has no num_actions": lambda: target(env="CartPole-v1"),
    "environment='Cartpole'.*Did you mean 'CartPole-v1'": lambda: mq.envs.make("Cartpole"),
    r"transitions\[1, 0\] sums to 0.9,": lambda: FiniteMDP(edited(P, (1, 0), 0.3), R),
    r"transitions\[0, 1, 2\] is -0.5": lambda: FiniteMDP(edited(P, (0, 1), [1, 0.5, -0.5]), R),
    r"rewards\[2, 1\] is nan": lambda: FiniteMDP(P, edited(R, (2, 1), np.nan)),
    r"transitions has shape \[2, 3, 3\].*transpose": lambda: FiniteMDP(P.transpose(1, 0, 2), R),
    "transitions is not a rectangular": lambda: FiniteMDP([[[1], [0.5, 0.5]]], R),
    r"rewards has shape \[2, 3\].*\[S, A\] = \[3, 2\]": lambda: FiniteMDP(P, R.T),
    r"terminal has shape \[1\]": lambda: FiniteMDP(P, R, terminal=[2]),
    r"terminal\[2\] is 2": lambda: FiniteMDP(P, R, terminal=[0, 1, 2]),
    r"weights has shape \[3, 2\].*K = 3": lambda: mq.LinearQ(Tabular(3), R),
    r"features has shape \[3, 2\]": lambda: Table(R),
    r"high has shape \[1\]": lambda: Gaussian([0, 0], [1]),
    r"low=\[-3.4e\+38\]": lambda: Gaussian([-3.4e38], [3.4e38]),
    "bins=100 makes": lambda: Gaussian([0] * 6, [1] * 6, bins=100),
    "distribution sums to 6,": lambda: Distribution(R + 1),
    r"distribution has shape \[2, 3\]": lambda: parts(source=Distribution(R.T + 1 / 6)),
    "Distribution needs a finite": lambda: parts(env=POLE, q=POLE_Q, source=Distribution([[1]])),
    r"state\[0\] is 3": lambda: parts(source=Buffer([3], [0])),
    "Pass optax.adam, not": lambda: mq.QLearning(0.1, optimizer=optax.adam(0.1)),
    "experiment=.*mq.experiment": lambda: mq.train(KEY, {"problem": "star"}),
    r"depth=\[1, 2\] .*mq.sweep": lambda: mq.experiment({"problem": "star", "depth": [1, 2]}),
    "problem is missing": lambda: mq.sweep({"depth": 2}),
    "holds no finished runs": lambda: mq.load("no such folder"),
    "out=.* cannot hold results": lambda: mq.sweep({"problem": "star"}, __file__),
}

SETTINGS = {
    "depth=0 ": {"depth": 0},
    "depth='two' is not a whole number": {"depth": "two"},
    "breadth=2.5 is not a whole number": {"breadth": 2.5},
    "breadth=0 ": {"breadth": 0},
    "discount=1.5 ": {"discount": 1.5},
    "discount=1.0 ": {"discount": 1},
    "problem='stra' .*Did you mean 'star'": {"problem": "stra"},
    "setting='lerning_rate' .*Did you mean 'learning_rate'": {"lerning_rate": 0.1},
    "learning_rate=-0.1 ": {"learning_rate": -0.1},
    "learning_rate=inf is not a finite number": {"learning_rate": float("inf")},
    "eta=True ": {"eta": True},
    "discount=0.99999999 rounds to 1": {"discount": 0.99999999},
    "buffer_size=100000000 is past": {"source": "buffer", "buffer_size": 1e8},
    "second_rate=-1.0 ": {"rule": "coupled", "second_rate": -1},
    "target_period=0 ": {"rule": "target-network", "target_period": 0},
    "steps=0 ": {"steps": 0},
    "steps=-5 ": {"problem": "cartpole", "steps": -5},
    "steps=10000000000 is past the limit": {"problem": "cartpole", "steps": 1e10},
    "batch_size=100000000 ": {"batch_size": 1e8},
    "log_points=0 ": {"log_points": 0},
    "dtype='float16' ": {"dtype": "float16"},
    "features='gaussian' does not suit problem='star'": {"features": "gaussian"},
    "bins=0 ": {"problem": "cartpole", "bins": 0},
    "width=0.0 ": {"problem": "cartpole", "width": 0},
    "epsilon_end=2.0 ": {"problem": "cartpole", "epsilon_end": 2},
    "time_limit=0 ": {"problem": "cartpole", "time_limit": 0},
}

SWEEPS = {
    "seeds=0 ": {"seeds": 0},
    r"seeds=\[1, 2\] is not a whole number": {"seeds": [1, 2]},
    "seeds=10000000, this sweep": {"seeds": 1e7},
    r"depth=\[\] has no values": {"depth": []},
    "discount=2.0 ": {"discount": [0.5, 2]},
    "seeds=2 is inside a variant": {"variants": [{"seeds": 2}]},
}


def assert_refused(message, call, compilations):
    with pytest.raises(ValueError, match=message):
        call()
    assert not compilations


@pytest.mark.parametrize("message", CALLS)
def test_a_bad_argument(message, compilations):
    assert_refused(message, CALLS[message], compilations)


@pytest.mark.parametrize("entry", [mq.experiment, mq.sweep])
@pytest.mark.parametrize("message", SETTINGS)
def test_a_bad_setting(message, entry, compilations):
    assert_refused(message, lambda: entry({"problem": "star"} | SETTINGS[message]), compilations)


@pytest.mark.parametrize("message", SWEEPS)
def test_a_bad_sweep(message, compilations):
    assert_refused(message, lambda: mq.sweep({"problem": "star"} | SWEEPS[message]), compilations)


def test_float64_inside_a_32_bit_trace_is_refused():
    with pytest.raises(ValueError, match="enable_x64"):
        jax.jit(lambda key: mq.train(key, parts(dtype="float64")))(KEY)
