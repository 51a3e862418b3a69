"""Which checkpoints are taken up, and how processes hand chunks to each other."""

import errno
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from processes import assert_same_results, wait_until

import mqjax as mq
from mqjax.sweeps import run
from mqjax.sweeps.claims import claim
from mqjax.sweeps.store import Store
from mqjax.training.groups import precision
from mqjax.training.runner import Training

ONE = {"problem": "bias", "steps": 500, "log_points": 5, "seeds": 1}
LONG_AGO = 1e6  # seconds on a checkpoint's clock, by which a resumed run is known

HOLDER = """
import filelock, sys, time
with filelock.FileLock(sys.argv[1]):
    print("held", flush=True)
    time.sleep(600)
"""


class Keyed:
    """Its state holds a typed key, and a dtype that safetensors lacks."""

    num_actions, num_observations, time_limit = 2, 2, 7

    def reset(self, key):
        return {"key": jax.random.key(3, impl="rbg"), "at": jnp.zeros((), jnp.float8_e5m2)}

    def observe(self, state):
        return state["at"].astype(jnp.int32)

    def step(self, key, state, action):
        after = state | {"at": jax.random.bernoulli(key).astype(jnp.float8_e5m2)}
        return after, (action == self.observe(state)) * 1.0, False


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    mq.sweep(ONE, out := tmp_path_factory.mktemp("unbroken"))
    return out


def stop_at(step, task, out):
    with precision("float32"), jax.default_device(task.group.slots[0]):
        training = Training(task.group, task.chunk)
        training._advance(step)
        training.seconds = LONG_AGO
        run._checkpoint(Store(out), task, training)
    return Store(out).checkpoints.path(task.ids)


def resumed(results):
    return results["seconds"].max() > LONG_AGO


def test_keys_and_rare_dtypes_in_a_state_resume(tmp_path):
    settings = ONE | {"problem": f"{__file__}:Keyed"}
    mq.sweep(settings, tmp_path / "unbroken")
    stop_at(237, mq.plan(settings).tasks[0], tmp_path / "out")
    assert resumed(mq.sweep(settings, tmp_path / "out"))
    assert_same_results(tmp_path / "out", tmp_path / "unbroken")


def test_a_checkpoint_of_other_library_versions_is_not_taken_up(tmp_path, monkeypatch):
    stop_at(100, mq.plan(ONE).tasks[0], tmp_path)
    assert mq.plan(ONE, tmp_path).simulator_calls == 400
    for module in "planning", "run":
        monkeypatch.setattr(f"mqjax.sweeps.{module}.versions", lambda: {"jax": "9.9"})
    assert mq.plan(ONE, tmp_path).simulator_calls == 500
    assert not resumed(mq.sweep(ONE, tmp_path))


EDITS = {
    "none": lambda state: state,
    "name": lambda state: {name.replace("row", "line"): x for name, x in state.items()},
    "shape": lambda state: state | {"row": "int32[1]"},
    "dtype": lambda state: state | {"row": "float32[]"},
    "one more": lambda state: state | {"extra": "int32[]"},
    "one fewer": lambda state: {name: x for name, x in state.items() if name != "row"},
}


@pytest.mark.parametrize("edit", EDITS)
def test_only_a_checkpoint_of_this_very_state_is_taken_up(edit, unbroken, tmp_path):
    (task,), checkpoints = mq.plan(ONE).tasks, Store(tmp_path).checkpoints
    stop_at(100, task, tmp_path)
    about, arrays = checkpoints.read(task.ids)
    assert about["state"]["row"] == "int32[]"
    state = EDITS[edit](about["state"])
    checkpoints.write(task.ids, arrays, state=state, step=100, lanes=1, seconds=LONG_AGO)
    assert mq.plan(ONE, tmp_path).simulator_calls == (400 if edit == "none" else 500)
    assert resumed(mq.sweep(ONE, tmp_path)) == (edit == "none")
    assert_same_results(tmp_path, unbroken)


@pytest.mark.parametrize("tail", [b"", b"\x07" * 9], ids=["cut short", "overwritten"])
def test_a_damaged_checkpoint_is_named_and_passed_over(tail, unbroken, tmp_path, caplog):
    path = stop_at(100, mq.plan(ONE).tasks[0], tmp_path)
    path.write_bytes(path.read_bytes()[:-9] + tail)
    assert not resumed(mq.sweep(ONE, tmp_path))
    assert f"{path} is damaged" in caplog.text and not path.exists()
    assert_same_results(tmp_path, unbroken)


def test_a_chunk_is_left_to_its_holder_and_taken_over_when_that_is_killed(tmp_path, caplog):
    settings, out = ONE | {"depth": [1, 2]}, tmp_path / "out"
    (theirs, ours), store = mq.plan(settings).tasks, Store(out)
    command = [sys.executable, "-c", HOLDER, store.lock_path(theirs.ids)]
    with ThreadPoolExecutor() as pool, subprocess.Popen(command, stdout=subprocess.PIPE) as holder:
        try:
            assert holder.stdout.readline().strip() == b"held"
            sweep = pool.submit(mq.sweep, settings, out)
            wait_until(lambda: sweep.done() or "Waiting for 1 chunk" in caplog.text, holder)
            assert list(mq.load_weights(out)) == ours.ids and not sweep.done()
            stop_at(100, theirs, out)  # after the plan was made
        finally:
            holder.kill()
    assert resumed(sweep.result()) and not any(out.glob("locks/*"))
    mq.sweep(settings, tmp_path / "alone")
    assert_same_results(out, tmp_path / "alone")


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_locks_still_sweeps(code, unbroken, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(code, "no locks here")

    monkeypatch.setattr("fcntl.flock", refuse)
    path = Store(tmp_path).lock_path(mq.plan(ONE).tasks[0].ids)
    path.parent.mkdir()
    path.touch()  # as a killed process leaves it
    with claim(path) as ours, claim(path) as again:
        assert ours and again
    np.testing.assert_array_equal(mq.sweep(ONE, tmp_path)["q_error"], mq.load(unbroken)["q_error"])
