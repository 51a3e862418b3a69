import json

import numpy as np
import pytest
from test_exact import operator, projected, random_problem
from test_exact_masks import model_of

from mqjax import exact
from mqjax.cli import main

# State 0 can wait for nothing, or leave for 1.
WAITING = {
    "transitions": [[[1, 0], [0, 1]], [[0, 1], [0, 1]]],
    "rewards": [[0, 1], [0, 0]],
    "terminal": [False, True],
    "discount": 1,
}


def analyzed(problem, folder, capsys, *flags):
    (path := folder / "problem.json").write_text(json.dumps(problem))
    status = main(["analyze", str(path), "--depth", "1,2", "--eta", "0.1", *flags])
    printed = capsys.readouterr()
    return status, printed.out + printed.err


def test_no_depth_proves_anything_and_a_cycle_that_costs_is_stable(tmp_path, capsys):
    costly = WAITING | {"rewards": [[-1, 1], [0, 0]]}
    found = json.loads(analyzed(costly, tmp_path, capsys, "--json")[1])
    assert found["optimal_q"][0] == [0, 1]
    assert [found[f"{name}_depth"] for name in ("contraction", "certified", "paper")] == [None] * 3
    for point in found["fixed_points"]:
        assert (point["error"], point["bound"], point["proof"]) == (0, None, None)
        assert point["stable"] and point["rate"] == pytest.approx(-0.5)
    status, text = analyzed(costly, tmp_path, capsys)
    assert status == 0 and "proved at no depth" in text and "None" not in text


def test_a_cycle_that_pays_nothing_is_neutral_and_has_no_unique_fixed_point(tmp_path, capsys):
    found = json.loads(analyzed(WAITING, tmp_path, capsys, "--json")[1])
    for point in found["fixed_points"]:
        assert (point["rate"], point["stable"]) == (0, None) and point["status"] != "unique"
    assert "neither grow nor shrink" in found["advice"][-1] and found["smallest_stable_eta"] == 0
    assert "neutral (locally)" in analyzed(WAITING, tmp_path, capsys)[1]


def test_a_continuum_of_sampled_limits_is_not_passed_off_as_one():
    lake = {"problem": "FrozenLake-v1", "env_params": {"desc": ["SFF", "FHG"]}}
    assert exact.sampled_limit(exact.model(lake | {"discount": 0.9}), 2).error > 0
    assert exact.sampled_limit(exact.model(lake | {"discount": 1}), 2) is None


def test_a_cycle_that_pays_is_refused(tmp_path, capsys):
    status, text = analyzed(WAITING | {"rewards": [[1, 1], [0, 0]]}, tmp_path, capsys)
    assert status != 0 and "action 0 in state 0" in text


@pytest.mark.parametrize("seed", range(6))
def test_what_eta_proves_without_a_discount_is_borne_out(seed):
    problem, rng = random_problem(seed, discount=1.0), np.random.default_rng(seed)
    problem["transitions"] = 0.9 * problem["transitions"] + 0.1 * problem["terminal"]
    model = model_of(problem)
    assert exact.proof_of_convergence(model, 100) is None and exact.error_bound(model, 100) is None
    for threshold in exact.eta_thresholds(model).values():
        point = exact.fixed_point(model, 1, eta := 1.01 * max(threshold, 0.01))
        image = projected(problem, operator(problem, point.q, 1), eta)
        np.testing.assert_allclose(image[:-1], point.q[:-1], atol=1e-9)
        assert point.proof and point.rate < 0
        assert point.bound is None or point.error <= point.bound
        end = exact.mean_ode(model, [20 / -point.rate], 1, eta, 5 * rng.normal(size=4))[-1]
        np.testing.assert_allclose(model.q(end), point.q, atol=1e-4)
