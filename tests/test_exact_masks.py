import json

import numpy as np
import pytest
from test_exact import random_problem

import mqjax as mq
from mqjax import exact
from mqjax._util.refusal import Refusal
from mqjax.cli import main

TABLES = "q", "optimal_q", "projected_optimal_q", "standard_error"


def model_of(problem):
    arrays = (problem[name] for name in ("transitions", "rewards", "terminal"))
    return exact.model(
        mq.Experiment(
            env=mq.envs.FiniteMDP(*arrays, legal=problem.get("legal")),
            q=mq.LinearQ(table := mq.features.Table(problem["features"]), np.zeros(table.size)),
            source=mq.sources.Distribution(problem["distribution"]),
            rule=mq.QLearning(0.1),
            discount=problem["discount"],
            steps=1,
        )
    )


def masked_problem(seed, states=4, **others):
    """Values are negative, so that a 0 at an illegal pair would win any max that it entered."""
    problem, rng = random_problem(seed, states, actions=3, **others), np.random.default_rng(seed)
    legal = np.arange(3) != rng.integers(3, size=(states, 1))
    legal[0] = np.arange(3) == seed % 3
    weights = problem["distribution"] * legal
    rewards = problem["rewards"] - 2 * ~problem["terminal"][:, None]
    return problem | {"legal": legal, "rewards": rewards, "distribution": weights / weights.sum()}


def with_illegal_action(problem, rng):
    """A new action 0, which would pay well, and whose features are huge."""
    legal = problem.get("legal", np.ones(problem["rewards"].shape, bool))
    added = {"legal": np.insert(legal, 0, False, 1)}
    added["distribution"] = np.insert(problem["distribution"], 0, 0, 1)
    for name in "transitions", "rewards", "features":
        added[name] = np.insert(
            problem[name], 0, 1e9 * rng.normal(size=problem[name][:, 0].shape), 1
        )
    return problem | added


def assert_same(plain, wider, name=None):
    if isinstance(plain, dict):
        assert plain.keys() == wider.keys()
        for key in plain:
            assert_same(plain[key], wider[key], key)
    elif name in TABLES and plain is not None:
        plain, wider = np.array(plain, float), np.array(wider, float)  # null becomes NaN
        np.testing.assert_allclose(wider[:, 1:], plain, 1e-6, 1e-9, err_msg=name)
        assert name == "standard_error" or np.isnan(wider[:-1, 0]).all()
    elif isinstance(plain, list):
        for pair in zip(plain, wider, strict=True):
            assert_same(*pair, name)
    else:
        assert wider == (pytest.approx(plain, 1e-6) if isinstance(plain, float) else plain), name


def backed_up(problem, q, depth):
    for _ in range(depth):
        values = [0 if end else row[mask].max() for row, mask, end in zip(
            q, problem["legal"], problem["terminal"], strict=True
        )]  # fmt: skip
        q = problem["rewards"] + problem["discount"] * problem["transitions"] @ values
    return q


@pytest.mark.parametrize("seed", range(6))
def test_an_illegal_action_changes_nothing_in_the_analysis(seed):
    make = masked_problem if seed % 2 else random_problem
    problem = make(seed, states=5, discount=[0.6, 0.99, 1.0][seed % 3])
    problem["transitions"][..., -1] += 0.02
    problem["transitions"] /= 1.02
    both = [model_of(problem), model_of(with_illegal_action(problem, np.random.default_rng(seed)))]
    axes = [1, 2], [0.1], [2], ["independent", "common", "stratified"]
    plain, wider = (exact.analyze(model, *axes) for model in both)
    assert_same(plain, json.loads(json.dumps(wider, allow_nan=False)))

    times, start = [1.0, 5.0], np.arange(4.0)
    for result in (
        lambda model: exact.mean_ode(model, times, 2, 0.1, start),
        lambda model: exact.comparison_systems(model, times, 20.0, start),
        lambda model: exact.bias_bound(model, model.optimal_q, 3, 2),
        lambda model: exact.newton.Equation(model, 2, 0.0).pieces(),
    ):
        np.testing.assert_allclose(*map(result, both), 1e-6, 1e-9)


def test_an_illegal_action_is_no_tie_and_breaks_no_ordering():
    table = np.eye(3)[np.arange(10).reshape(5, 2) % 3]
    problem = random_problem(0) | {"features": table, "rewards": np.zeros((5, 2))}
    both = [model_of(problem), model_of(with_illegal_action(problem, np.random.default_rng(0)))]
    plain, wider = (exact.fixed_point(model) for model in both)  # where every q is 0
    assert wider.rate == pytest.approx(plain.rate) and all(map(exact.ordering_holds, both))


def test_a_state_without_legal_actions_has_no_features_that_count():
    problem = masked_problem(0)
    problem["legal"][-1] = False
    changed = problem | {
        "features": np.where(problem["legal"][..., None], problem["features"], 1e9)
    }
    assert exact.analyze(model_of(problem), [1]) == exact.analyze(model_of(changed), [1])


@pytest.mark.parametrize("seed", range(8))
def test_fixed_points_with_masks_agree_with_a_dynamic_programme(seed):
    problem = masked_problem(seed, states=6)
    model, live = model_of(problem), problem["legal"] & ~problem["terminal"][:, None]
    rows, roots = problem["features"][live], np.sqrt(problem["distribution"][live])
    projection = rows @ np.linalg.pinv(rows * roots[:, None]) * roots
    assert model.projection_norm() == pytest.approx(abs(projection).sum(1).max())

    point = exact.fixed_point(model, depth := exact.depths(model)["contraction"])
    q = np.zeros(live.shape)
    for _ in range(500):
        q[live] = projection @ backed_up(problem, q, depth)[live]
    np.testing.assert_allclose(point.q[live], q[live], atol=1e-7)
    assert point.error == pytest.approx(abs(q - backed_up(problem, q, 100))[live].max())
    assert point.error <= point.bound and (np.isneginf(point.q) == ~model.legal).all()

    q[~model.legal] = np.nan
    np.testing.assert_allclose(model.bellman(q, 2)[live], backed_up(problem, q, 2)[live])
    np.testing.assert_allclose(model.project(q)[live], q[live])
    with pytest.raises(Refusal, match="finite"):
        model.bellman(np.where(live, np.nan, q))


def test_the_command_reads_masks_and_prints_null_at_illegal_pairs(tmp_path, capsys):
    problem = masked_problem(1)
    del problem["features"], problem["distribution"]
    (path := tmp_path / "masked.json").write_text(json.dumps(problem, default=np.ndarray.tolist))
    main(["analyze", str(path), "--depth", "2", "--breadth", "2", "--json"])
    found = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    point, illegal = found["fixed_points"][0], ~problem["legal"][:-1]
    for table in found["optimal_q"], point["q"], found["sampled_limits"][0]["q"]:
        assert (np.equal(table, None)[:-1] == illegal).all()
    assert point["proof"] and point["error"] == 0 and not found["depends_on_initial_weights"]
