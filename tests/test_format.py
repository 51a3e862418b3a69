"""What a format stored must open, whole, in every later version. Never regenerate these files."""

import json
import re
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import mqjax as mq
from mqjax.cli import main
from mqjax.features import Function, Gaussian, Tile
from mqjax.q.mlp import MLP

STORED, MORE, SECOND = (
    Path(__file__).with_name(name) for name in ("format_1", "format_1_more", "format_2")
)
VALUES = json.loads((MORE / "values.json").read_text())  # as version 0.1.0 worked them out
CARTPOLE = mq.envs.make("CartPole-v1")
BOX, SEEN = (CARTPOLE.low, CARTPOLE.high), [0.1, -0.2, 0.05, 0.3]

in_each_format = pytest.mark.parametrize("stored", [STORED, SECOND], ids=lambda path: path.name)


class Tiles(Tile):
    pass


def linear(features):
    return mq.LinearQ.zeros(features, 2)


def assert_values(q, observations, values):
    np.testing.assert_allclose([q(seen) for seen in observations], values, rtol=1e-5)


@in_each_format
def test_results_load_as_they_were_exported(stored):
    expected, order = pd.read_csv(stored / "rows.csv"), ["config_id", "seed", "step"]
    tables = mq.load(stored / "results")[expected.columns], expected
    ours, expected = (table.sort_values(order, ignore_index=True) for table in tables)
    pd.testing.assert_frame_equal(ours, expected, check_dtype=False, rtol=1e-12)


@in_each_format
def test_final_weights_have_the_logged_norms(stored, caplog):
    last = mq.load(stored / "results").groupby(["config_id", "seed"])["weight_norm"].last()
    weights = mq.load_weights(stored / "results")
    assert {run: np.linalg.norm(one) for run, one in weights.items()} == pytest.approx(
        last.to_dict(), rel=1e-5
    )
    assert not caplog.text


@pytest.mark.parametrize(("stored", "runs"), [(STORED, 8), (SECOND, 6)])
def test_its_runs_are_not_trained_again(stored, runs):
    plan = mq.plan(mq.read_settings(stored / "sweep.toml"), stored / "results")
    assert plan.runs == runs and plan.new_runs == 0


@pytest.mark.slow_after(0)
def test_its_runs_can_be_reported(tmp_path):
    out = shutil.copytree(STORED / "results", tmp_path / "results")
    assert main(["report", str(out)]) == 0


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gaussian", [1.238393, 2.198549]),
        ("tile", [2.912816, 5.453481]),
        ("network", [0.8112549, -0.005433314]),
    ],
)
def test_a_saved_q_gives_the_values_that_it_did(name, expected):
    q = mq.load_q(STORED / f"{name}.safetensors")
    np.testing.assert_allclose(q([0.1, -0.2, 0.05, 0.3]), expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "like", "expected"),
    [
        ("tile", linear(Tile(*BOX, 1, 3)), [1.63856, -0.397946]),
        ("network", mq.NetworkQ.mlp(CARTPOLE, 3, 2, *BOX), [-0.2712048, -0.293799]),
        (
            "gaussian",
            linear(Gaussian(*BOX, 2, 0.3)),
            [[-0.1898676, -0.4779323], [-0.691359, -0.3036745]],
        ),
        ("function", linear(Function(jnp.tanh, CARTPOLE)), [0.1011587, 0.2162833]),
    ],
)
def test_so_does_one_in_format_2(name, like, expected):
    for given in [like] if name == "function" else [like, None]:
        q = mq.load_q(SECOND / f"{name}.safetensors", given)
        np.testing.assert_allclose(q(SEEN), expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "like"),
    [
        ("gaussian", linear(Gaussian(*BOX, 2))),
        ("tile", linear(Tile(*BOX, 1, 2))),
        ("network", mq.NetworkQ.mlp(CARTPOLE, 3, 2, *BOX)),
    ],
)
def test_format_1_takes_a_like_that_is_built_the_same_way(name, like):
    path = STORED / f"{name}.safetensors"
    np.testing.assert_array_equal(mq.load_q(path, like)(SEEN), mq.load_q(path)(SEEN))


@pytest.mark.parametrize(
    ("path", "like", "message"),
    [
        (STORED / "gaussian", linear(Gaussian(*BOX, 2, 0.9)), "width is 0.9"),
        (STORED / "gaussian", linear(mq.features.Fourier(*BOX, 1)), "but was Gaussian"),
        (STORED / "network", mq.NetworkQ.mlp(CARTPOLE, 3, 2), "box is None"),
        (STORED / "network", mq.NetworkQ(MLP(jax.random.key(0), [4, 1, 7, 2], BOX)), "shapes is"),
        (MORE / "tile", linear(Tile([0] * 3, [1] * 3, 2, 3, (1, 1, 1))), "displacement is"),
        (MORE / "own_tile", linear(Tile([0] * 3, [1] * 3, 2, 3)), "were your own"),
    ],
)
def test_and_refuses_any_other_as_far_as_its_header_tells(path, like, message):
    with pytest.raises(ValueError, match=message):
        mq.load_q(path.with_suffix(".safetensors"), like)


@pytest.mark.parametrize(
    ("name", "like"),
    [
        ("tile", None),
        ("tile", linear(Tile([0] * 3, [1] * 3, 2, 3))),
        ("tile", linear(Tile([0] * 3, [1] * 3, 2, 3, (1, 3, 5)))),
        ("own_tile", linear(Tiles([0] * 3, [1] * 3, 2, 3))),
    ],
)
def test_tiles_in_format_1_keep_their_displacement(name, like, tmp_path):
    q = mq.load_q(MORE / f"{name}.safetensors", like)
    assert q.features.displacement == (1, 3, 5)
    assert_values(q, VALUES["tile"]["observations"], VALUES["tile"]["q"])
    mq.save_q(tmp_path / "again", q)
    assert mq.load_q(tmp_path / "again", like and q).features == q.features


def test_weights_for_tiles_of_format_1_come_with_the_way_to_use_them(caplog):
    config_id, observations, values = VALUES["run"].values()
    weights = mq.load_weights(MORE / "results")[config_id, 0]
    (message,) = caplog.messages
    assert re.findall("c[0-9a-f]{15}", message) == [config_id]  # and not that with 2 tilings
    settings = {"problem": "cartpole", "features": "tile", "bins": 2, "tilings": 3}
    names = {"mq": mq, "weights": weights, "tile": mq.experiment(settings).q.features}
    assert_values(eval(message.rpartition(", use ")[2], names), observations, values)


def test_weights_that_are_not_finite_have_no_return():
    rows = mq.load(MORE / "results").query("tilings == 2")
    assert list(np.isinf(rows["weight_norm"])) == [False, False, True]
    np.testing.assert_array_equal(rows["eval_return"], [10.5, 11, np.nan])


@pytest.mark.parametrize("kind", ["kept", "wrong"])
def test_only_configs_whose_results_were_wrong_have_new_ids(kind):
    """The file lists ids that version 0.1.0 gave."""
    listed = json.loads((Path(__file__).parent / "format_1_more" / "ids.json").read_text())
    for old, settings in listed[kind]:
        assert (old in mq.plan(settings).grid.configs) == (kind == "kept"), settings
