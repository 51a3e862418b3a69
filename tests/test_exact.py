import sys

import jax
import numpy as np
import pytest
from oracles import REFERENCE, bellman, random_mdp

import mqjax as mq
from mqjax import exact
from mqjax.exact import fixed_points, sampled


def experiment_of(problem, **changes):
    problem = {key: np.array(value) for key, value in problem.items()}
    features = mq.features.Table(problem["features"])
    parts = {
        "env": mq.envs.FiniteMDP(
            problem["transitions"], problem["rewards"], problem.get("terminal")
        ),
        "q": mq.LinearQ(features, problem.get("initial_weights", np.zeros(features.size))),
        "source": mq.sources.Distribution(problem["distribution"]),
        "rule": mq.QLearning(0.1),
        "discount": problem["discount"],
        "steps": 1,
    }
    return mq.Experiment(**parts | changes)


def model_of(problem):
    return exact.model(experiment_of(problem))


def random_problem(seed, states=5, actions=2, features=3, discount=0.6):
    """With a terminal state that is never sampled, and a feature that repeats another."""
    rng = np.random.default_rng(seed)
    transitions, rewards, terminal = random_mdp(rng, states, actions)
    table = rng.normal(size=(states, actions, features))
    weights = rng.uniform(0.3, 1, (states, actions)) * ~terminal[:, None]
    return {
        "transitions": transitions,
        "rewards": rewards * ~terminal[:, None],
        "terminal": terminal,
        "features": np.concatenate([table, 2 * table[..., :1]], -1) / 2,
        "distribution": weights / weights.sum(),
        "discount": discount,
    }


def operator(problem, q, depth):
    return bellman(
        *(problem[key] for key in ("transitions", "rewards", "terminal", "discount")), q, depth
    )


def projected(problem, q, eta=0):
    """Ridge regression, by least squares on a taller matrix."""
    table, roots = problem["features"], np.sqrt(problem["distribution"]).ravel()
    rows = np.vstack(
        [table.reshape(len(roots), -1) * roots[:, None], eta**0.5 * np.eye(table.shape[-1])]
    )
    return table @ np.linalg.lstsq(rows, np.r_[q.ravel() * roots, np.zeros(table.shape[-1])])[0]


def norm(q):
    return abs(q[:-1]).max()  # the last state is terminal


def assert_matches(expected, found, path=()):
    if isinstance(expected, dict):
        for key in expected:
            assert_matches(expected[key], found[key], (*path, key))
    elif isinstance(expected, list) and isinstance(expected[0], dict):
        for index, pair in enumerate(zip(expected, found, strict=True)):
            assert_matches(*pair, (*path, index))
    elif expected is None or isinstance(expected, bool):
        assert found is expected, path
    else:
        rtol, atol = (1e-4, 0) if path[-1] == "rate" else (1e-8, 1e-10)
        np.testing.assert_allclose(found, expected, rtol, atol, err_msg=str(path))


@pytest.mark.parametrize("name", ["two-state", "star", "bias", "no-solution", "three-cycle"])
def test_the_analysis_is_the_reference_one(name):
    flags = dict(jax.config.values)
    found = exact.analyze(name)
    assert_matches(REFERENCE["analysis"][name], found)
    assert flags.items() <= jax.config.values.items()
    least = {"two-state": 0.2, "no-solution": 0.2, "star": 0.025326}.get(name, 0)
    assert found["smallest_stable_eta"] == pytest.approx(least, rel=5e-4)
    assert not found["depends_on_initial_weights"]


@pytest.mark.parametrize("name", ["bias", "asymmetric"])
def test_moments_of_the_target_are_the_reference_ones(name):
    entry = REFERENCE["targets"][name]
    model = model_of(entry.get("problem") or REFERENCE["problems"][name])
    for case in entry["bellman"]:
        np.testing.assert_allclose(
            model.bellman(entry["q"], case["depth"])[: len(case["q"])], case["q"]
        )
    for case in entry["cases"]:
        moments, rows = (
            exact.target_moments(model, entry["q"], case["depth"], case["breadth"]),
            len(case["mean"]),
        )
        tolerance = 1e-8 if moments.method == "exact" else 1e-5
        np.testing.assert_allclose(moments.mean[:rows], case["mean"], atol=tolerance)
        np.testing.assert_allclose(moments.variance[:rows], case["variance"], atol=tolerance)


def test_biased_limits_are_the_reference_ones():
    table, model = REFERENCE["bias_equilibrium"], exact.model("bias")
    for depth, row in zip(table["depths"], table["bias"], strict=True):
        for breadth, bias in zip(table["breadths"], row, strict=True):
            limit = exact.sampled_limit(model, depth, breadth)
            assert limit.method == ("binned" if (depth, breadth) == (4, 8) else "exact")
            np.testing.assert_allclose(
                limit.q - model.optimal_q, bias, atol=1e-8 if limit.method == "exact" else 1e-6
            )


def test_where_enumeration_is_too_dear_the_limit_has_a_standard_error(monkeypatch):
    monkeypatch.setattr(sampled, "_ATOM_WORK", 0)
    monkeypatch.setattr(sampled, "_SAMPLED_CALLS", 1e6)
    limit = exact.sampled_limit(model := exact.model("bias"), depth=3, breadth=2)
    gaps = limit.q - model.optimal_q - REFERENCE["bias_equilibrium"]["bias"][2][1]
    assert limit.method == "sampled" and (abs(gaps) < 5 * limit.standard_error).all()
    assert limit.standard_error.max() < 0.01


def test_the_counterexample_to_the_papers_bias_bound_obeys_ours():
    case = REFERENCE["bias_bound_counterexample"]
    model = model_of(case["problem"])
    point, limit = (
        exact.fixed_point(model, case["depth"]),
        exact.sampled_limit(model, case["depth"]),
    )
    np.testing.assert_allclose(point.q, case["exact_fixed_point"], rtol=1e-8)
    np.testing.assert_allclose(limit.q, case["sampled_fixed_point"], rtol=1e-8)
    assert (
        limit.bound == pytest.approx(case["corrected_bound"])
        and limit.bound > case["gap"] > case["paper_bound"]
    )


@pytest.mark.parametrize("seed", range(12))
def test_contraction_and_the_error_bounds_on_random_problems(seed):
    problem = random_problem(seed, discount=0.8)
    model, rng = model_of(problem), np.random.default_rng(seed)
    best, n = operator(problem, np.zeros((5, 2)), 300), exact.depths(model)["contraction"]
    columns = [projected(problem, unit.reshape(5, 2))[:-1] for unit in np.eye(10)]
    stretch = np.abs(columns).sum(0).max()
    assert model.projection_norm() == pytest.approx(stretch)
    assert stretch <= model.kappa + 1e-9 <= model.paper_constant**0.5 + 2e-9
    assert stretch * 0.8**n < 1 and (n == 1 or stretch * 0.8 ** (n - 1) >= 1)

    for q, p in rng.normal(size=(10, 2, 5, 2)) * 5:
        moved = model.bellman(q, n) - model.bellman(p, n)
        np.testing.assert_allclose(
            moved[:-1], (operator(problem, q, n) - operator(problem, p, n))[:-1], atol=1e-12
        )
        assert norm(moved) <= 0.8**n * norm(q - p) + 1e-12
        assert norm(model.project(moved)) <= stretch * 0.8**n * norm(q - p) + 1e-12

    eta = 1.01 * exact.eta_thresholds(model)["S1"]
    for point in exact.fixed_point(model, n), exact.fixed_point(model, 1, eta):
        image = projected(problem, operator(problem, point.q, point.depth), point.eta)
        assert point.status == "unique" and norm(image - point.q) < 1e-9
        assert point.error == pytest.approx(norm(point.q - best)) and point.error <= point.bound
    assert norm(exact.fixed_point(model, 120).q - projected(problem, best)) < 1e-8


@pytest.mark.parametrize("seed", range(8))
def test_the_bias_bounds_on_random_problems(seed):
    model = model_of(random_problem(seed, states=4, discount=0.5))
    q, n = (
        np.random.default_rng(seed).normal(size=(4, 2)),
        max(exact.depths(model)["contraction"], 2),
    )
    for breadth in 1, 3:
        excess = exact.target_moments(model, q, 3, breadth).mean - model.bellman(q, 3)
        assert excess.min() >= -1e-6 and excess.max() <= exact.bias_bound(model, q, 3, breadth)
        limit = exact.sampled_limit(model, n, breadth)
        assert (
            norm(model.project(exact.target_moments(model, limit.q, n, breadth).mean) - limit.q)
            < 1e-5
        )
        assert norm(limit.q - exact.fixed_point(model, n).q) <= limit.bound + 1e-9


@pytest.mark.parametrize("seed", range(20))
def test_whatever_is_proved_is_borne_out_by_the_mean_dynamics(seed):
    model, rng = model_of(random_problem(seed, discount=0.95)), np.random.default_rng(seed)
    thresholds = exact.eta_thresholds(model)
    settings = [
        (exact.depths(model)["certified"], 0),
        (1, 1.01 * max(min(thresholds.values()), 0.01)),
    ]
    for depth, eta in settings:
        point = exact.fixed_point(model, depth, eta)
        assert point.proof and point.rate < 0
        end = exact.mean_ode(model, [12 / -point.rate], depth, eta, start=5 * rng.normal(size=4))[
            -1
        ]
        assert norm(model.q(end) - point.q) < 0.02


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.slow
def test_training_with_decaying_steps_ends_at_the_predicted_limit(seed):
    problem = random_problem(seed, discount=0.5) | {"initial_weights": [3.0, -2.0, 1.0, 0.0]}
    model = model_of(problem)
    enough = 1.01 * min(exact.eta_thresholds(model).values())
    depth, eta = [(3, 0), (1, enough), (3, 0.1)][seed % 3]
    assert exact.proof_of_convergence(model, depth, eta)
    parts = {"rule": mq.QLearning(mq.Decaying(0.2, 200), eta), "lookahead": mq.Lookahead(depth, 2)}
    experiment = experiment_of(problem, **parts, steps=200_000, dtype="float64")
    weights = np.asarray(mq.train(jax.random.split(jax.random.key(seed), 16), experiment).q.weights)
    assert norm(model.q(weights.mean(0)) - exact.sampled_limit(model, depth, 2, eta).q) < 0.02


def test_a_pair_that_is_never_sampled_keeps_its_initial_value_and_the_analysis_says_so():
    bias = REFERENCE["problems"]["bias"]
    problem = bias | {"distribution": [[0.5, 0], [0.25, 0.25]], "initial_weights": [0, 20, 0, 0]}
    found = exact.analyze(experiment_of(problem), depths=[1], etas=[0.1])
    # v(0) = 20 for ever, and v(1) = 1 + 0.45 (20 + v(1)).
    best = 10 / 0.55
    np.testing.assert_allclose(found["fixed_points"][0]["q"], [[best - 1, 20], [best, best]])
    assert (
        found["fixed_points"][0]["proof"]
        and found["fixed_points"][0]["error"] <= found["fixed_points"][0]["bound"]
    )
    assert found["rpbe"][0]["q"][0][1] == 0 and found["eta_thresholds"]["S2"] is None
    assert found["depends_on_initial_weights"] and "initial weights" in found["advice"][-1]


def test_none_exists_is_said_only_after_a_complete_search(monkeypatch):
    assert exact.fixed_point(exact.model("no-solution")).status == "none exists"
    monkeypatch.setattr(fixed_points, "_MOST_PIECES", 0)
    assert exact.fixed_point(exact.model("no-solution")).status == "none found"


def test_an_unstable_fixed_point_is_found_beside_a_stable_one():
    # With r = −1, w = −0.6 + 0.54 max(w, 2w) has the roots −30/23 and 7.5.
    problem = REFERENCE["problems"]["no-solution"] | {"rewards": [[-1, -1]]}
    point = exact.fixed_point(model_of(problem))
    assert point.status == "several" and point.stable and not point.proof
    np.testing.assert_allclose(point.weights, [-30 / 23])
    one_action = REFERENCE["problems"]["two-state"] | {"rewards": [[1], [1]]}
    point = exact.fixed_point(model_of(one_action))
    assert (point.status, point.stable) == ("unique", False)
    np.testing.assert_allclose(point.weights, [-7.5])


@pytest.mark.slow
def test_sparse_tables_give_the_dense_answers(monkeypatch):
    rng = np.random.default_rng(0)
    env = mq.envs.FiniteMDP(np.eye(90)[rng.integers(90, size=(90, 2))], rng.random((90, 2)))
    problem = {"transitions": env.transitions, "rewards": env.rewards, "discount": 0.9}
    problem |= {
        "features": np.eye(120)[rng.integers(120, size=(90, 2))],
        "distribution": np.full((90, 2), 1 / 180),
    }
    models = [model_of(problem)]
    monkeypatch.setattr(sys.modules["mqjax.exact.model"], "_SPARSE_FROM", np.inf)
    models.append(model_of(problem))
    assert [isinstance(model.X, np.ndarray) for model in models] == [False, True]
    for depth, eta in (1, 0), (3, 0.001):
        ours, dense = (exact.fixed_point(model, depth, eta) for model in models)
        np.testing.assert_allclose(ours.q, dense.q)
        assert (ours.bound, ours.rate) == pytest.approx((dense.bound, dense.rate), rel=1e-3)


@pytest.mark.parametrize("seed", range(6))
def test_comparison_systems_stay_in_order_with_orthogonal_features(seed):
    rng = np.random.default_rng(seed)
    table = np.eye(3)[rng.permutation(10).reshape(5, 2) % 3] * rng.uniform(0.5, 1, (5, 2, 1))
    model = model_of(random_problem(seed) | {"features": table})
    lower, mean, upper = exact.comparison_systems(
        model, np.linspace(0, 40, 80), 0.5, 5 * rng.normal(size=3)
    )
    assert (
        exact.ordering_holds(model)
        and (lower <= mean + 1e-7).all()
        and (mean <= upper + 1e-7).all()
    )
    assert abs(np.array([lower[-1], upper[-1]])).max() < 1e-6


def test_the_order_fails_on_star_and_the_systems_coincide_with_one_action():
    star, times = exact.model("star"), np.linspace(0, 40, 400)
    lower, mean, upper = exact.comparison_systems(star, times, 0.1, np.eye(16)[0])
    assert not exact.ordering_holds(star)
    assert np.maximum(lower - mean, mean - upper).max() == pytest.approx(0.025, abs=0.005)
    for path in exact.comparison_systems(exact.model("two-state"), times, 0.5):
        np.testing.assert_allclose(path[:, 0], np.exp(-0.3 * times), atol=1e-7)
