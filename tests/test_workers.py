"""Worker threads take on their caller's JAX settings, and leave it free to be interrupted."""

import signal
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mqjax as mq
from mqjax._xla import workers
from mqjax._xla.tracing import is_tracing


def in_short(function):
    return workers.run_short([lambda: None, function])[1]


def in_long(function):
    def job():
        yield
        return function()

    return workers.run_long([((jax.default_device.value,), job())])[0]


EITHER = pytest.mark.parametrize("in_worker", [in_short, in_long])


@EITHER
@pytest.mark.parametrize(
    ("context", "value"),
    [
        ("default_matmul_precision", "highest"),
        ("default_prng_impl", "rbg"),
        ("default_device", "cpu"),
        ("numpy_rank_promotion", "raise"),
        ("numpy_dtype_promotion", "strict"),
        ("transfer_guard_host_to_device", "log"),
        ("threefry_partitionable", False),
        ("enable_x64", True),
        ("debug_nans", True),
        ("debug_infs", True),
        ("debug_key_reuse", True),
        ("check_tracer_leaks", True),
        ("log_compiles", True),
        ("disable_jit", True),
    ],
)
def test_a_worker_has_its_callers_settings_for_one_job(in_worker, context, value):
    def seen():
        return jax.config.values[f"jax_{context}"]

    usual = seen()
    with getattr(jax, context)(value):
        assert in_worker(seen) == value
    assert in_worker(seen) == usual


@EITHER
def test_a_worker_stops_at_a_nan(in_worker):
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        in_worker(lambda: jnp.log(-1.0))


@EITHER
def test_a_worker_is_outside_its_callers_trace(in_worker):
    seen = []
    jax.make_jaxpr(lambda: seen.extend([is_tracing(), in_worker(is_tracing)]))()
    assert seen == [True, False]


def test_training_traces_a_users_code_at_the_callers_precision():
    seen = set()

    def features(observation):
        if threading.current_thread() is not threading.main_thread():
            seen.add(jax.default_matmul_precision.value)
        return observation

    env = mq.envs.CartPole()
    q = mq.LinearQ(mq.features.Function(features, env), np.zeros((2, 4), np.float32))
    experiment = mq.Experiment(
        env=env,
        q=q,
        source=mq.sources.Replay(capacity=64, epsilon=mq.sources.Exploration(steps=4)),
        rule=mq.QLearning(0.1),
        steps=4,
        discount=0.9,
    )
    with jax.default_matmul_precision("highest"):
        mq.train(jax.random.key(0), experiment)
    assert seen == {"highest"}


def test_a_signal_that_does_not_wake_the_caller_still_stops_the_jobs():
    """As with Ctrl-C on Windows, nothing interrupts the main thread's wait."""

    def job():
        time.sleep(0.05)
        signal.pthread_kill(threading.get_ident(), signal.SIGUSR1)
        for _ in range(1000):
            yield time.sleep(0.01)
        ended.append(True)

    ended, earlier = [], signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            workers.run_long([((None,), job())])
    finally:
        signal.signal(signal.SIGUSR1, earlier)
    assert not ended
