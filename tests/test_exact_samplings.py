import itertools
import json

import jax
import numpy as np
import pytest
from test_contrasts import results
from test_exact_masks import masked_problem, model_of

import mqjax as mq
from mqjax import exact, reports
from mqjax._util.refusal import Refusal
from mqjax.cli import main
from mqjax.exact import common_draws, sampled
from mqjax.lookahead.shape import SAMPLINGS
from mqjax.reports import exact_limits


def in_quarters(seed, discount):
    """Probabilities are quarters, so four values of each uniform cover all that can happen."""
    problem, rng = masked_problem(seed, discount=discount), np.random.default_rng(seed)
    after = rng.integers(4, size=(4, 3, 4))
    after[..., 0] = 3
    return problem | {
        "transitions": np.eye(4)[after].mean(2),
        "rewards": rng.normal(size=(4, 3, 4)),
    }


def literal_target(problem, q, pair, levels, breadth, uniforms, path=()):
    """`uniforms` has a number for each sequence of draw indices."""
    after = np.searchsorted(problem["transitions"][pair].cumsum(), uniforms[path])
    if problem["terminal"][after]:
        return problem["rewards"][pair][after]
    values = [
        np.mean([
            literal_target(problem, q, (after, a), levels - 1, breadth, uniforms, (*path, j))
            for j in range(breadth)
        ]) if levels else q[after, a]
        for a in np.flatnonzero(problem["legal"][after])
    ]  # fmt: skip
    return problem["rewards"][pair][after] + problem["discount"] * max(values)


@pytest.mark.parametrize(
    ("sampling", "depth", "breadth"),
    [("common", 4, 1), ("common", 2, 3), ("stratified", 2, 2), ("stratified", 3, 2)],
)
@pytest.mark.parametrize("discount", [0.7, 1.0])
def test_enumerated_moments_are_those_of_every_literal_tree(sampling, depth, breadth, discount):
    problem, q = in_quarters(depth, discount), np.random.default_rng(0).normal(size=(4, 3))
    moments = exact.target_moments(model_of(problem), q, depth, breadth, sampling=sampling)
    paths = [p for n in range(depth) for p in itertools.product(range(breadth), repeat=n)]
    middles = (np.arange(4) + 0.5) / 4
    options = [
        middles.reshape(breadth, -1)[p[-1]] if p and sampling == "stratified" else middles
        for p in paths
    ]
    every = [dict(zip(paths, us, strict=True)) for us in itertools.product(*options)]
    for pair in map(tuple, np.argwhere(problem["legal"][:-1])):
        targets = [literal_target(problem, q, pair, depth - 1, breadth, us) for us in every]
        assert moments.mean[pair] == pytest.approx(np.mean(targets))
        assert moments.variance[pair] == pytest.approx(np.var(targets))
    assert (
        moments.method == "exact" and np.isneginf(moments.mean[:-1][~problem["legal"][:-1]]).all()
    )


@pytest.mark.slow
@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_the_simulated_tree_has_the_enumerated_moments(sampling, monkeypatch):
    model = model_of(masked_problem(3, discount=0.9))
    arguments = model, np.random.default_rng(0).normal(size=(4, 3)) - 3, 3, 2, 0, sampling
    enumerated = exact.target_moments(*arguments)
    monkeypatch.setattr(sampled, "_ATOM_WORK", 0)
    monkeypatch.setattr(common_draws, "_MOST_NUMBERS", 0)
    monkeypatch.setattr(sampled, "_SAMPLED_CALLS", 1e7)
    simulated = exact.target_moments(*arguments)
    assert (enumerated.method, simulated.method) == ("exact", "sampled")
    gaps = abs(model.zeroed(simulated.mean) - model.zeroed(enumerated.mean))
    assert (gaps <= 5 * simulated.standard_error + 1e-5).all()
    np.testing.assert_allclose(simulated.variance, enumerated.variance, 0.1, 1e-6)


def test_shared_draws_remove_the_bias_of_the_bias_problem():
    model = exact.model("bias")
    for breadth, biases in {1: (0.45, 0, 0), 4: (0.22, 0, 0)}.items():
        for sampling, bias in zip(SAMPLINGS, biases, strict=True):
            mean = exact.target_moments(model, model.optimal_q, 3, breadth, sampling=sampling).mean
            assert (mean - model.optimal_q).mean() == pytest.approx(
                bias, abs=0.01 if bias else 1e-9
            )


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_the_bias_bounds_hold_for_every_sampling(seed, sampling):
    model = model_of(in_quarters(seed, [0.3, 1.0][seed % 2]))
    q = np.random.default_rng(seed).normal(size=(4, 3))
    mean = exact.target_moments(model, q, 3, 2, sampling=sampling).mean
    excess = model.zeroed(mean) - model.zeroed(model.bellman(q, 3))
    assert excess.min() >= -1e-9 and excess.max() <= exact.bias_bound(model, q, 3, 2, sampling)

    eta = 1.01 * exact.eta_thresholds(model)["S1"] * (seed % 2)
    limit = exact.sampled_limit(model, 3, 2, eta, sampling)
    mean = exact.target_moments(model, limit.q, 3, 2, sampling=sampling).mean
    np.testing.assert_allclose(model.project(mean, eta), limit.q, atol=1e-8)
    gaps = model.zeroed(limit.q) - model.zeroed(exact.fixed_point(model, 3, eta).q)
    assert abs(gaps).max() <= limit.bound


def test_the_command_has_a_row_for_each_sampling(capsys):
    command = ["analyze", "bias", "--depth", "3", "--eta", "0", "--sampling"]
    assert main([*command, "independent,common", "--json"]) == 0
    limits = json.loads(capsys.readouterr().out)["sampled_limits"]
    assert [(x["breadth"], x["sampling"]) for x in limits] == [(1, "independent"), (1, "common")]
    assert limits[0]["error"] > 1 and limits[1]["error"] == 0
    assert main([*command, "stratified", "--breadth", "4"]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["3", "4", "stratified", "0", "exact", "0"] in rows
    assert main([*command, "commn"]) != 0 and "common" in capsys.readouterr().err
    with pytest.raises(Refusal, match="sampling='shared'"):
        exact.analyze("bias", samplings=["shared"])


def test_figures_predict_the_limit_of_each_sampling_with_masks_and_no_discount(tmp_path):
    problem = in_quarters(1, 1.0)
    del problem["features"], problem["distribution"]
    (path := tmp_path / "masked.json").write_text(json.dumps(problem, default=np.ndarray.tolist))
    sweep = {"problem": str(path), "depth": 2, "breadth": 2, "sampling": list(SAMPLINGS)}
    model, biases = exact.model(str(path)), set()
    for config in reports.configs_of(results(sweep, q_error=1.0)).values():
        q = model.optimal_q
        for _ in range(100):
            q = exact.target_moments(model, q, 2, 2, sampling=config["sampling"].iloc[0]).mean
        gaps = q.ravel()[model.live] - model.optimal_q.ravel()[model.live]
        assert exact_limits.limit(config, "q_error") == pytest.approx(abs(gaps).max(), abs=1e-8)
        assert exact_limits.limit(config, "q_bias") == pytest.approx(gaps.mean(), abs=1e-8)
        biases.add(round(gaps.mean(), 6))
    assert len(biases) == 3


@pytest.mark.slow
@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_training_ends_at_the_predicted_limit_with_masks_and_no_discount(sampling):
    problem = in_quarters(1, 1.0) | {"features": np.eye(12).reshape(4, 3, 12)}
    model = model_of(problem)
    experiment = mq.Experiment(
        env=model.env,
        q=mq.LinearQ(mq.features.Table(problem["features"]), np.zeros(12)),
        source=mq.sources.Distribution(problem["distribution"]),
        rule=mq.QLearning(mq.Decaying(0.2, 500)),
        lookahead=mq.Lookahead(2, 2, sampling=sampling),
        discount=1.0,
        steps=200_000,
    )
    weights = np.asarray(mq.train(jax.random.split(jax.random.key(0), 16), experiment).q.weights)
    limit = exact.sampled_limit(model, 2, 2, sampling=sampling)
    np.testing.assert_allclose(model.q(weights.mean(0)), limit.q, atol=0.025)


@pytest.mark.slow
def test_a_simulated_limit_under_common_draws_is_the_enumerated_one(monkeypatch):
    model = model_of(in_quarters(1, 0.7))
    enumerated = exact.sampled_limit(model, 3, 2, sampling="common")
    monkeypatch.setattr(common_draws, "_MOST_NUMBERS", 0)
    monkeypatch.setattr(sampled, "_SAMPLED_CALLS", 2e6)
    simulated = exact.sampled_limit(model, 3, 2, sampling="common")
    gaps = abs(model.zeroed(simulated.q) - model.zeroed(enumerated.q))
    assert simulated.method == "sampled" and (gaps <= 5 * simulated.standard_error).all()
