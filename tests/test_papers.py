"""The papers' claims, at full size."""

import numpy as np
import pytest
from oracles import EVERYTHING, REFERENCE

import mqjax as mq
from mqjax.reproduce import paper_figures, papers


def by_depth(settings):
    return mq.summarize(mq.sweep(settings)).set_index("depth")


@pytest.mark.parametrize("name", ["two-state", "star"])
@pytest.mark.slow
def test_depth_one_diverges_and_depths_two_and_four_converge(name):
    summary = by_depth({"problem": name, "depth": [1, 2, 4]})
    assert summary["diverged"].to_dict() == {1: 5, 2: 0, 4: 0}
    assert (summary.loc[[2, 4], "final"] < 0.01).all()


@pytest.mark.slow
def test_three_cycle_diverges_at_depths_two_and_five_only():
    summary = by_depth({"problem": "three-cycle", "depth": range(1, 9)})
    assert list(summary["diverged"]) == [0, 5, 0, 0, 5, 0, 0, 0]
    assert (summary.drop([2, 5])["final"] < 1e-3).all()


@pytest.mark.slow
def test_bias_settles_on_the_exact_table():
    exact = REFERENCE["bias_equilibrium"]
    np.testing.assert_allclose(
        list(papers.EXACT_BIAS.values()), np.transpose(exact["bias"]), atol=5e-4
    )
    *constant, decaying = papers.SWEEPS["bias"]["variants"]
    # Depth 4 at breadth 8 costs five times all the rest together.
    parts = [decaying | {"depth": [1, 2, 3]}, decaying | {"breadth": [1, 2, 4]}]
    variants = [*constant, *([decaying] if EVERYTHING else parts)]
    results = mq.sweep({"problem": "bias", "variants": variants, "seeds": 4})
    summary = mq.summarize(results[results["schedule"] == "decaying"], "q_bias")
    assert len(summary) == 12 + EVERYTHING
    for row in summary.itertuples():
        expected = exact["bias"][row.depth - 1][exact["breadths"].index(row.breadth)]
        assert row.final == pytest.approx(expected, abs=0.03)
    assert [len(ax.get_legend().texts) for ax in paper_figures.draw("bias", results).axes] == [
        4,
        4,
        5,
    ]


@pytest.mark.slow
def test_regularized_q_learning_settles_on_the_solution_of_its_equation():
    errors = {entry["eta"]: entry["error"] for entry in REFERENCE["analysis"]["bias"]["rpbe"]}
    results = mq.sweep(
        {"problem": "bias", "eta": list(errors), "schedule": "decaying", "steps": 500_000}
    )
    np.testing.assert_allclose(mq.summarize(results)["final"], list(errors.values()), atol=0.03)


@pytest.mark.parametrize(
    ("name", "seeds", "floor"), [("cartpole", 32, 450), ("acrobot", 5 if EVERYTHING else 2, -110)]
)
@pytest.mark.slow
def test_control_is_solved_at_every_depth_and_sooner_when_deeper(name, seeds, floor):
    results = mq.sweep({"problem": name, "depth": [1, 2, 4], "seeds": seeds})
    summary = mq.summarize(results)
    assert (summary["final"] >= floor).all() and not summary["diverged"].any()
    assert summary["run_mean"].is_monotonic_increasing
    curves, means = paper_figures.draw(name, results).axes
    np.testing.assert_allclose(
        [line.get_ydata()[-1] for line in curves.lines[:3]], summary["final"]
    )
    np.testing.assert_allclose(
        [bar[0].get_ydata()[0] for bar in means.containers], summary["run_mean"]
    )


@pytest.mark.slow
def test_regularized_q_learning_is_the_fastest_rule_and_the_cures_reach_their_limits():
    results = mq.sweep(papers.SWEEPS["regularized"])
    for problem in "two-state", "star":
        errors = results[(results["problem"] == problem) & (results["step"] == 50)]
        worst = errors.groupby("rule")["q_error"].max()
        assert worst["q-learning"] < 1e-6 and worst.drop("q-learning").min() > 0.1
    for ax in paper_figures.draw("regularized", results).axes[4:]:
        ends = {
            line.get_color(): line.get_ydata()[-1]
            for line in ax.lines
            if line.get_linestyle() == "-"
        }
        limits = [
            line for line in ax.lines if line.get_linestyle() != "-" and len(line.get_ydata())
        ]
        assert len(limits) == 3
        for limit in limits:
            assert ends[limit.get_color()] == pytest.approx(
                limit.get_ydata()[0], rel=0.02, abs=0.05
            )
