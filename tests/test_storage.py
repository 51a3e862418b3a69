"""Stored work is served as it was written, or the file is named. None vanishes in silence."""

import json
import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy

import mqjax as mq
from mqjax._util import storage
from mqjax.cli import main
from mqjax.sweeps.store import Store
from mqjax.sweeps.tables import Runs

SHORT = {"problem": "bias", "steps": 500, "log_points": 5, "seeds": 3}
Q = mq.LinearQ(mq.features.Tabular(1000), np.arange(1, 2001).reshape(2, -1))

READERS = {"load": mq.load, "load_weights": mq.load_weights, "sweep": lambda x: mq.sweep(SHORT, x)}
WITH_PLAN = READERS | {"plan": lambda out: mq.plan(SHORT, out)}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    mq.sweep(SHORT, out := tmp_path_factory.mktemp("finished"))
    return out


@pytest.fixture
def out(finished, tmp_path, monkeypatch):
    """A relative path, since only their owner can pass through the folders above it."""
    monkeypatch.chdir(shutil.copytree(finished, tmp_path / "out").parent)
    tmp_path.chmod(0o755)
    for path in tmp_path.rglob("*"):
        path.chmod(0o755)
    return Path("out")


def a_file(out):
    return min(out.glob("runs/*"))


@contextmanager
def unreadable(path):
    """Root can read anything, so it becomes someone else for a moment."""
    user = os.geteuid()
    path.chmod(0)
    os.seteuid(user or 65534)
    try:
        yield
    finally:
        os.seteuid(user)
        path.chmod(0o755)


@pytest.mark.parametrize("what", [a_file, lambda out: out / "runs"], ids=["file", "folder"])
@pytest.mark.parametrize("reader", WITH_PLAN)
def test_what_cannot_be_read_is_named(reader, what, out):
    WITH_PLAN[reader](out)  # imports all that it needs
    path = what(out)
    with unreadable(path), pytest.raises(PermissionError, match=f"{path} cannot be read.*denied"):
        WITH_PLAN[reader](out)


def test_so_is_a_checkpoint_or_a_q_that_cannot_be_read(out):
    Store(out).checkpoints.write(ids := [("c0", 0)], {}, step=1, lanes=1, seconds=0)
    mq.save_q(q := out / "q", Q)
    mq.plan(SHORT, out), mq.load_q(q)
    path = Store(out).checkpoints.path(ids)
    path.parent.chmod(0o755)
    with unreadable(path), pytest.raises(PermissionError, match=f"{path} cannot be read"):
        mq.plan(SHORT, out)
    with unreadable(q), pytest.raises(ValueError, match=f"{q} .*Permission denied"):
        mq.load_q(q)


def test_a_link_to_runs_that_are_gone_is_named(out, capsys):
    (out / "runs/linked.safetensors").symlink_to("unmounted")
    assert main(["report", str(out)]) == 1
    assert "linked.safetensors cannot be read" in capsys.readouterr().err


@pytest.mark.parametrize("reader", READERS)
def test_damaged_arrays_are_noticed(reader, out):
    contents = bytearray(a_file(out).read_bytes())
    contents[-1] ^= 1
    a_file(out).write_bytes(contents)
    with pytest.raises(ValueError, match=f"{a_file(out)} is damaged.*checksum"):
        READERS[reader](out)


def test_a_q_with_its_last_page_zeroed_is_noticed(tmp_path):
    mq.save_q(path := tmp_path / "q", Q)
    path.write_bytes(path.read_bytes()[:-4096] + bytes(4096))
    with pytest.raises(ValueError, match=r"q is damaged.*checksum"):
        mq.load_q(path)


@pytest.mark.parametrize(
    ("right", "wrong"),
    [(rb"discount\": 0.9", rb"discount\": 0.8"), (rb"format\": 2", rb"format\": 1")],
)
@pytest.mark.parametrize("reader", WITH_PLAN)
def test_a_damaged_header_is_noticed(reader, right, wrong, out):
    a_file(out).write_bytes(a_file(out).read_bytes().replace(right, wrong))
    with pytest.raises(ValueError, match=f"{a_file(out)} is damaged.*checksum"):
        WITH_PLAN[reader](out)


def test_no_flipped_bit_changes_what_is_read(tmp_path):
    arrays = {"a": np.arange(3, dtype="f"), "b": np.array([[True, False]])}
    storage.write(path := tmp_path / "file", arrays, {"step": 7})
    expected, contents = storage.read(path, ""), path.read_bytes()
    for place, byte in enumerate(contents):
        path.write_bytes(contents[:place] + bytes([byte ^ 1]) + contents[place + 1 :])
        try:
            np.testing.assert_equal(storage.read(path, ""), expected)
        except ValueError as error:
            assert str(path) in str(error)


@pytest.mark.parametrize(
    "write",
    [
        lambda path: mq.save_q(path, Q),
        lambda path: storage.write(path, {}, {"runs": [], "step": 1, "lanes": 1, "seconds": 0}),
        lambda path: safetensors.numpy.save_file({"a": np.ones(1)}, path),
        lambda path: safetensors.numpy.save_file({"a": np.ones(1)}, path, {"mqjax": "[]"}),
    ],
    ids=["q", "checkpoint", "foreign", "odd header"],
)
@pytest.mark.parametrize("reader", WITH_PLAN)
def test_another_kind_of_file_among_the_runs_is_named(reader, write, out):
    write(out / "runs/stray.safetensors")
    with pytest.raises(ValueError, match=r"stray\.safetensors .*Move it"):
        WITH_PLAN[reader](out)


def test_runs_are_not_taken_for_a_q(out):
    with pytest.raises(ValueError, match=f"{a_file(out)} holds no q"):
        mq.load_q(a_file(out))


@pytest.mark.parametrize("dtype", [np.complex128, jnp.bfloat16, jnp.float8_e5m2, jnp.int4, bool])
def test_any_dtype_and_shape_is_stored(dtype, tmp_path):
    numbers = np.arange(6).reshape(2, 3).astype(dtype)
    arrays = {"turned": numbers.T, "one": np.array(numbers[0, 1]), "none": numbers[:0]}
    storage.write(tmp_path / "file", arrays, {})
    for name, array in storage.read(tmp_path / "file", "")[1].items():
        np.testing.assert_array_equal(array, arrays[name], strict=True)


def test_a_chunk_past_the_limit_of_a_header_is_stored(tmp_path):
    # 30 MB of quotes, which pass 100 MB only once they are escaped twice.
    settings = {f"c{i}": {"problem_id": "p", "env_params": '"' * 10**7} for i in range(3)}
    ids, weights = [(name, 0) for name in settings], np.arange(6.0).reshape(3, 2)
    results = Store(tmp_path).results
    results.write(Runs(ids, settings, {"step": np.ones((3, 1), int)}), weights, "cpu")
    stored = [results.read(entry) for entry in results.entries()]
    assert {runs.ids[-1]: part[-1, 1] for runs, part in stored} == {ids[0]: 1, ids[2]: 5}
    assert results.holds(ids) and all(
        runs.settings.items() <= settings.items() for runs, _ in stored
    )


def test_a_chunk_in_several_files_is_served_and_mended_like_any_other(tmp_path, monkeypatch):
    settings = SHORT | {"learning_rate": np.linspace(0.1, 0.2, 64), "seeds": 1}
    whole = mq.sweep(settings, tmp_path / "whole").drop(columns="seconds")
    monkeypatch.setattr(storage, "MAX_HEADER_BYTES", 3000)
    split = mq.sweep(settings, out := tmp_path / "split").drop(columns="seconds")
    pd.testing.assert_frame_equal(split, whole)
    np.testing.assert_equal(mq.load_weights(out), mq.load_weights(tmp_path / "whole"))
    entries = list(Store(out).results.entries())
    assert all(len(json.dumps(entry.about)) < 3500 for entry in entries)
    entries[0].path.unlink()
    assert mq.plan(settings, out).new_runs == len(entries[0].ids) <= 2
    np.testing.assert_allclose(mq.sweep(settings, out)["q_error"], whole["q_error"], rtol=1e-5)
