"""Checks that the tests of pgx and of Jumanji share."""

import pickle
import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import EVERYTHING

import mqjax as mq
from mqjax._xla.compiled import jit_quickly
from mqjax._xla.reach import snapshot

KEY = jax.random.key(0)


def cases(library, *quick):
    """The library's ids without their prefix, all marked slow but those in `quick`."""
    names = [name.partition("/")[2] for name in mq.envs.ids() if name.startswith(f"{library}/")]
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in names]


def some(library, *usual):
    """For checks that take up to a minute for each id: all of them only if asked."""
    return (
        cases(library) if EVERYTHING else [pytest.param(x, marks=pytest.mark.slow) for x in usual]
    )


def assert_agree(got, expected):
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-6, atol=1e-6)


def pick(key, legal):
    """A legal action, but for one time in 40."""
    key, slip = jax.random.split(key)
    return jax.random.categorical(
        key, jnp.where(legal | (jax.random.uniform(slip) < 0.025), 0, -1e9)
    )


def one_step(env, key):
    state = env.reset(key)
    after, reward, terminated = env.step(key, state, env.legal_actions(state).argmax())
    return state, after, reward, terminated, env.observe(after)


def assert_keeps_the_contract(name):
    env = mq.envs.make(name.swapcase())
    assert mq.check_env(env) is None
    for twin in mq.envs.make(name), pickle.loads(pickle.dumps(env)):
        assert jax.tree.structure(twin) == jax.tree.structure(env)
    assert snapshot(env) == ()  # or every use would trace it again
    state = jax.eval_shape(env.reset, KEY)
    assert all(leaf.dtype.name[:3] not in ("key", "uin") for leaf in jax.tree.leaves(state))


def assert_steps_alike_in_64_bits(name):
    expected = jit_quickly(partial(one_step, mq.envs.make(name)))(KEY)
    with jax.enable_x64(True):
        state, after, *_ = got = jit_quickly(partial(one_step, mq.envs.make(name)))(KEY)
    assert_agree(got, expected)
    assert jax.tree.map(jax.typeof, state) == jax.tree.map(jax.typeof, after)
    assert {x.dtype.name for x in jax.tree.leaves(got) if x.dtype.kind == "f"} == {"float64"}


def targets(env, q, state, action, draws=64, **tree):
    """Draws of a target from one state, with a discount of 1."""

    def target(key):
        return mq.build_target(key, env, q, state, action, discount=1.0, **tree)

    return np.asarray(jit_quickly(jax.vmap(target))(jax.random.split(KEY, draws)))


def run_python(code, *arguments):
    subprocess.run([sys.executable, "-c", code, *map(str, arguments)], check=True)
