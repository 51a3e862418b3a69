"""What format 1 stored must open, whole, in every later version. Never regenerate these files."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import mqjax as mq
from mqjax.cli import main

STORED = Path(__file__).with_name("format_1")


def test_results_load_as_they_were_exported():
    expected, order = pd.read_csv(STORED / "rows.csv"), ["config_id", "seed", "step"]
    tables = mq.load(STORED / "results")[expected.columns], expected
    ours, expected = (table.sort_values(order, ignore_index=True) for table in tables)
    pd.testing.assert_frame_equal(ours, expected, check_dtype=False, rtol=1e-12)


def test_final_weights_have_the_logged_norms():
    last = mq.load(STORED / "results").groupby(["config_id", "seed"])["weight_norm"].last()
    weights = mq.load_weights(STORED / "results")
    assert {run: np.linalg.norm(one) for run, one in weights.items()} == pytest.approx(
        last.to_dict(), rel=1e-5
    )


def test_its_runs_are_not_trained_again_and_can_be_reported(tmp_path):
    out = shutil.copytree(STORED / "results", tmp_path / "results")
    plan = mq.plan(mq.read_settings(STORED / "sweep.toml"), out)
    assert plan.runs == 8 and plan.new_runs == 0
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
