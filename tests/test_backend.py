import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mqjax as mq
from mqjax._xla import backend, layout
from mqjax._xla.compiled import Compiled
from mqjax.envs.base import step_size

pytestmark = pytest.mark.skipif(not backend.on_cpu(), reason="kernels are joined only on CPU")


@pytest.mark.parametrize(
    "settings",
    [
        {"problem": "cartpole"},
        {"problem": "acrobot"},
        {"problem": "star", "breadth": 2},
        {"problem": "bias", "schedule": "decaying", "eta": 0.1},
    ],
    ids=lambda settings: settings["problem"],
)
def test_built_in_experiments_are_one_kernel_and_agree_with_plain_xla(settings, monkeypatch):
    verdicts, is_inline = [], backend._is_inline
    monkeypatch.setattr(
        backend, "_is_inline", lambda jaxpr: verdicts.append(is_inline(jaxpr)) or verdicts[-1]
    )
    experiment = mq.experiment(settings | {"depth": 3, "steps": 71, "log_points": 3})
    keys = jax.random.split(jax.random.key(0), 20)
    joined = mq.train(keys, experiment)
    assert verdicts and all(verdicts)
    plain = jax.jit(mq.train)(keys, experiment)
    np.testing.assert_allclose(joined.q.weights, plain.q.weights, atol=1e-4)


def test_operations_that_need_the_runtime_still_run():
    call = Compiled(lambda x, unused: jnp.sort(x).at[x.argmax()].add(1))
    np.testing.assert_array_equal(call(np.array([3.0, 1.0, 2.0]), np.ones(1)), [2, 2, 3])


def test_a_kernel_may_have_a_parameter_that_the_compiler_finds_unused():
    call = Compiled(lambda x, y: x + (y & 0))
    assert call(np.int32(1), np.int32(2)) == 1


class SortedStart(mq.envs.CartPole):
    def reset(self, key):
        return mq.envs.CartPoleState(*jnp.sort(jax.random.uniform(key, (3,))) / 20, jnp.zeros(()))


def test_a_kernel_may_take_constants_from_a_stage_that_is_not_one(quick_compilation):
    settings = {"problem": "cartpole", "steps": 50, "block": 1}
    experiment = eqx.tree_at(lambda e: e.env, mq.experiment(settings), SortedStart())
    direct, traced = (f(jax.random.key(0), experiment) for f in (mq.train, jax.jit(mq.train)))
    np.testing.assert_allclose(direct.q.weights, traced.q.weights, rtol=1e-5)


@pytest.mark.parametrize("size", [0, 1, 5000])
def test_a_kernel_may_hold_constants_and_empty_arrays(size):
    table = np.arange(size + 3, dtype=np.int32)
    call = Compiled(lambda index, other: (jnp.asarray(table)[index], other + 1, other))
    assert call(np.int32(2), np.ones(size))[0] == 2


@pytest.mark.parametrize("depth, room", [(4, 8192), (5, 1024)], ids=["ahead", "depth-first"])
def test_growing_in_a_loop_changes_no_draw(depth, room, monkeypatch, quick_compilation):
    random = {"problem": "random", "env_params": "states = 7, actions = 3", "initial_weights": 1}
    experiment = mq.experiment(random | {"depth": depth, "steps": 40, "batch_size": 16, "block": 2})
    monkeypatch.setattr(layout, "_CPU_LEAVES", room)
    weights = []
    for looped in False, True:
        monkeypatch.setattr(layout, "grows_in_a_loop", lambda *_, looped=looped: looped)
        weights.append(jax.jit(lambda key: mq.train(key, experiment))(jax.random.key(0)).q.weights)
    np.testing.assert_allclose(*weights, rtol=1e-6)


@pytest.mark.parametrize(
    "problem, looped", [("acrobot", True), ("cartpole", False), ("star", False)]
)
def test_only_a_long_step_is_compiled_once_for_all_levels(problem, looped):
    env = mq.experiment({"problem": problem}).env
    assert layout.grows_in_a_loop(32, *step_size(env)) == looped
