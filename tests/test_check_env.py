"""Each fault is planted in an environment that is otherwise sound."""

import itertools
import random

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mqjax.envs import CartPole, check_env


class Corridor:
    """Walk right from 0 to 5."""

    num_actions = 2

    def reset(self, key):
        return 0

    def step(self, key, state, action):
        state = jnp.maximum(state + 2 * action - 1, 0)
        return state, -1.0, state == 5

    def observe(self, state):
        return state


def corridor(**members):
    return type("Planted", (Corridor,), members)()


def altered(change, **members):
    """A corridor whose step returns `change(key, state, reward, terminated)`."""
    return corridor(step=lambda *given: change(given[1], *Corridor.step(*given)), **members)


class Counting(Corridor):
    calls = 0

    def step(self, key, state, action):
        self.calls += 1
        return super().step(key, state, action)


class Overwriting(Corridor):
    def reset(self, key):
        return {"place": 0}

    def step(self, key, state, action):
        state["place"] += action
        return state, 0.0, False


class Restarting(CartPole):
    def step(self, key, state, action):
        state, reward, ends = super().step(key, state, action)
        fresh = jax.tree.map(lambda a, b: jnp.where(ends, a, b), self.reset(key), state)
        return fresh, reward, ends


class Zeroing(CartPole):
    def step(self, key, state, action):
        state, reward, ends = super().step(key, state, action)
        return jax.tree.map(lambda x: jnp.where(ends, 0, x), state), reward, ends


class Tabled(eqx.Module, Corridor):
    places: np.ndarray

    def observe(self, state):
        return self.places[state]


def called_back(key, state, reward, ends):
    def draw(state):
        return np.float32(random.random())

    return state, jax.pure_callback(draw, jnp.float32(0), state, vmap_method="sequential"), ends


COUNTER, GENERATOR = itertools.count(), np.random.default_rng(0)
FLOATS = {"reset": lambda self, key: 0.0}
FAULTS = {
    "has no num_actions, reset, step, observe": object(),
    "num_actions=2.0 is not an integer": corridor(num_actions=2.0),
    "time_limit=0 is not an integer": corridor(time_limit=0),
    "reset returned no arrays": corridor(reset=lambda self, key: None),
    "three values": altered(lambda k, s, r, t: (s, r, t, {})),
    r"shape \[\] into \[1\]": altered(lambda k, s, r, t: (s[None], r, t)),
    "structure": altered(lambda k, s, r, t: ((s, s), r, t)),
    "dtype int32 into float32": altered(lambda k, s, r, t: (s + 0.5, r, t)),
    r"reward of shape \(2,\)": altered(lambda k, s, r, t: (s, jnp.ones(2), t)),
    r"terminated of shape \(1,\)": altered(lambda k, s, r, t: (s, r, t[None])),
    "step_from_bits did not": corridor(step_from_bits=lambda self, bits, state, action: state),
    "step is impure: it gives": altered(lambda k, s, r, t: (s, GENERATOR.normal(), t)),
    "reset is impure: it gives": corridor(reset=lambda self, key: random.randrange(10**6)),
    "observe is impure: it gives": corridor(observe=lambda self, s: s + next(COUNTER) // 5),
    "changes self in place": Counting(),
    "changes the state in place": Overwriting(),
    "gave other episodes": altered(called_back, time_limit=2),
    "step fails.*TracerBool": altered(lambda k, s, r, t: (s, 1.0 if t else 0.0, t)),
    "observe fails.*TracerArray": corridor(observe=lambda self, state: np.sin(state)),
    "step fails.*vmap": altered(lambda k, s, r, t: (s, jax.pure_callback(abs, s, s), t)),
    "hides a reset": altered(lambda k, s, r, t: (jnp.where(t, 0, s), r, t)),
    "jumps to a fresh start": Restarting(),
    "deterministic is true": altered(
        lambda k, s, r, t: (s, r + (s == 3) * jax.random.normal(k), t), deterministic=True
    ),
    "state that has not terminated with NaN": altered(
        lambda k, s, r, t: (jnp.where(s == 3, jnp.nan, s), r, t), **FLOATS
    ),
    "reward with NaN or infinity": altered(lambda k, s, r, t: (s, jnp.log(s), t)),
    "observation with NaN": corridor(observe=lambda self, state: jnp.sqrt(3.0 - state)),
}
SOUND = {
    "plain": Corridor(),
    "tables from NumPy": Tabled(np.arange(6.0)),
    "one state": altered(lambda k, s, r, t: (0, 1.0, False), time_limit=5, deterministic=True),
    "bandit": altered(lambda k, s, r, t: (0, jax.random.normal(k), True)),
    "one state, ends by chance": altered(lambda k, s, r, t: (0, r, jax.random.bernoulli(k))),
    "ends back at the start": altered(lambda k, s, r, t: (s, r, s == 0)),
    "NaN after the end": altered(
        lambda k, s, r, t: (jnp.where(t, jnp.nan, s), r, t), **FLOATS, deterministic=True
    ),
    "absorbs far away": altered(lambda k, s, r, t: (jnp.where(t, -1, s), r, t)),
    "absorbs among the starts": Zeroing(),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_planted_fault_is_named(message):
    with pytest.raises(ValueError, match=message) as error:
        check_env(FAULTS[message])
    assert str(error.value).count("\n- ") == 1


@pytest.mark.parametrize("name", SOUND)
def test_no_false_alarm(name):
    assert check_env(SOUND[name]) is None


def test_faults_are_listed_together():
    env = altered(lambda k, s, r, t: (s + 0.5, GENERATOR.normal(size=2), t), num_actions=0)
    with pytest.raises(ValueError, match=r"(?s)num_actions.*impure.*reward of shape.*dtype"):
        check_env(env)


def test_the_environment_is_left_as_it_was():
    env = Counting()
    with pytest.raises(ValueError, match="impure"):
        check_env(env)
    assert env.calls == 0


def test_a_class_is_not_an_environment():
    with pytest.raises(ValueError, match=r"Pass an instance: Corridor\(\)"):
        check_env(Corridor)
