from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mqjax as mq
from mqjax import backend, layout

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
    call = backend.Compiled(lambda x, unused: jnp.sort(x).at[x.argmax()].add(1))
    np.testing.assert_array_equal(call(np.array([3.0, 1.0, 2.0]), np.ones(1)), [2, 2, 3])


def test_a_kernel_may_have_a_parameter_that_the_compiler_finds_unused():
    call = backend.Compiled(lambda x, y: x + (y & 0))
    assert call(np.int32(1), np.int32(2)) == 1


@pytest.mark.parametrize("size", [0, 1, 5000])
def test_a_kernel_may_hold_constants_and_empty_arrays(size):
    table = np.arange(size + 3, dtype=np.int32)
    call = backend.Compiled(lambda index, other: (jnp.asarray(table)[index], other + 1, other))
    assert call(np.int32(2), np.ones(size))[0] == 2


@pytest.mark.parametrize(
    "settings",
    [{"problem": "cartpole", "bins": 5}, {"problem": "star", "breadth": 2}],
    ids=lambda settings: settings["problem"],
)
def test_the_layout_for_accelerators_gives_the_same_results(settings, monkeypatch):
    settings = settings | {"depth": 3, "steps": 70, "log_points": 3}
    experiment, keys = mq.experiment(settings), jax.random.split(jax.random.key(0), 5)
    pairs = jax.vmap(experiment.env.reset)(keys), jnp.ones(5, int)

    def results():
        norms = mq.sweep(settings, memory=1)["weight_norm"]
        targets = mq.build_targets(
            keys[0], experiment.env, experiment.q, *pairs, depth=3, discount=0.9
        )
        return np.concatenate([norms, targets])

    expected = results()
    one_device = SimpleNamespace(on_cpu=lambda: False, slots=lambda: [None])
    monkeypatch.setattr(layout, "backend", one_device)
    assert [len(task.chunk) for task in mq.plan(settings, memory=1).tasks] == [5]
    np.testing.assert_allclose(results(), expected, rtol=1e-4)


def test_training_traces_with_the_barriers_that_accelerators_get(monkeypatch, request):
    request.addfinalizer(jax.clear_caches)  # later tests must not find these traces
    monkeypatch.setattr(backend, "on_cpu", lambda: False)
    monkeypatch.setattr(backend, "memory_budget", lambda total: 2**30)
    experiment = mq.experiment({"problem": "cartpole", "rule": "greedy-gq", "depth": 2})
    keys = jax.random.split(jax.random.key(0), 3)
    program = jax.make_jaxpr(jax.vmap(lambda key: mq.train(key, experiment).q.weights))(keys)
    assert "optimization_barrier" in str(program) and program.out_avals[0].shape == (3, 2, 16)
