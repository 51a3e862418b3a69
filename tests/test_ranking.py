"""Which metric judges a run, which runs are ranked together, and what a missing value does."""

import matplotlib.pyplot as plt
import numpy as np
import pytest
from frames import legend, ranks, results

import mqjax as mq
from mqjax.cli import printing
from mqjax.comparisons import arms, tuning
from mqjax.config.settings import WholeSweep
from mqjax.plots import report

BIAS = {"problem": "bias"}
RATES = BIAS | {"learning_rate": [0.1, 0.2]}
PLAYED = {"source": "replay", "time_limit": 10}
EVALUATED = {"eval_episodes": 2, "time_limit": 10}
NAN = np.nan


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture
def logs(tmp_path):
    steps = {"observations": [0, 1], "next_observations": [1, 0], "terminals": [False, True]}
    np.savez(tmp_path / "logs.npz", actions=[0, 1], rewards=[0.0, 1.0], **steps)
    return tmp_path / "logs.npz"


@pytest.mark.parametrize("metric", [None, "weight_norm", "model_error"])
def test_nothing_is_ranked_by_what_is_no_measure_of_quality(metric, logs, capsys):
    settings = {"problem": logs, "learning_rate": [0, 1e-5, 0.1], "eta": [0, 1, 2]}
    frame = results(settings, weight_norm=list(np.arange(9.0)), model_error=0.1)
    summary = mq.summarize(frame, metric)
    assert ranks(summary) == [None] * 9 and mq.compare(frame, metric=metric).empty
    assert len(mq.compare(frame, {"learning_rate": 0, "eta": 0}, metric)) == 8
    printing.summary(summary)
    printed = capsys.readouterr().out
    assert "not ranked" in printed and "rank" not in printed.split()
    _, curves = next(report.draw(frame, summary))
    assert curves.get_suptitle() == "logs.npz: the first 7 of 9 settings"


@pytest.mark.parametrize(
    ("settings", "columns", "metric"),
    [
        (PLAYED | EVALUATED, {"episodes": 1, "eval_return": [0.0, 1.0]}, "eval_return"),
        (PLAYED, {"episodes": 1}, "episode_return"),
        (PLAYED, {"episodes": 0, "episode_return": NAN}, "q_error"),
        (EVALUATED, {"episode_return": None, "eval_return": [0.0, 1.0]}, "q_error"),
    ],
)
def test_a_finite_problem_that_is_played_is_ranked_by_return(settings, columns, metric):
    columns = {"q_error": [1.0, 2.0], "episode_return": [0.0, 1.0]} | columns
    frame = results(RATES | settings, **columns)
    summary = mq.summarize(frame)
    assert list(summary["metric"]) == [metric] * 2
    assert ranks(summary) == ([1, 2] if metric == "q_error" else [2, 1])
    label = mq.plots.sensitivity(frame).get_ylabel()
    assert label == f"{mq.plots.LABELS[metric]}, final"


def test_logs_of_a_finite_problem_are_ranked_by_return(logs):
    frame = results(RATES | EVALUATED | {"data": logs}, q_error=[1.0, 2.0], eval_return=[0.0, 1.0])
    assert ranks(mq.summarize(frame)) == [2, 1]


def test_a_problems_configs_share_a_metric_if_one_suits_them_all():
    sources = BIAS | {"source": ["distribution", "replay"], "time_limit": 10}
    columns = {"q_error": 1.0, "episodes": [None, 1], "episode_return": [None, 1.0]}
    apart = results(sources, **columns)
    assert list(mq.summarize(apart)["metric"]) == ["q_error", "episode_return"]
    together = results(sources | EVALUATED, eval_return=1.0, **columns)
    assert list(mq.summarize(together)["metric"]) == ["eval_return"] * 2


def test_a_config_that_ends_no_episode_is_judged_as_its_peers_are():
    frame = results(RATES | PLAYED, q_error=1.0, episodes=[0, 1], episode_return=[NAN, -5.0])
    summary = mq.summarize(frame)
    assert set(summary["metric"]) == {"episode_return"} and ranks(summary) == [None, 1]


def test_equals_share_a_rank():
    frame = results(BIAS | {"eta": [0, 1, 2, 3]}, q_error=[2.0, 1.0, 1.0, 3.0])
    assert ranks(mq.summarize(frame)) == [3, 1, 1, 4]


@pytest.mark.parametrize(
    ("axis", "metric", "expected"),
    [
        ({"discount": [0.5, 0.9]}, "q_error", [1, 1, 2, 2]),
        ({"discount": [0.5, 0.9]}, "eval_return", [4, 3, 2, 1]),
        ({"time_limit": [10, 20]}, "q_error", [1, 2, 3, 4]),
        ({"time_limit": [10, 20]}, "eval_return", [2, 2, 1, 1]),
        ({"steps": [100, 200]}, "q_error", [1, 2, 3, 4]),
    ],
)
def test_configs_are_ranked_together_if_their_metric_means_the_same(axis, metric, expected):
    frame = results(RATES | EVALUATED | axis, **{metric: [1.0, 2.0, 3.0, 4.0]})
    assert ranks(mq.summarize(frame, metric)) == expected


def test_each_discount_has_its_own_baseline(capsys):
    frame = results(RATES | {"discount": [0.5, 0.9]}, q_error=[1.0, 10.0, 2.0, 30.0])
    assert list(mq.compare(frame)["final"]) == [1, 20]
    assert list(mq.compare(frame, {"learning_rate": 0.2})["final"]) == [-1, -20]
    assert list(mq.compare(frame, {"learning_rate": 0.1, "discount": 0.5})["final"]) == [9, 1, 29]
    printing.summary(summary := mq.summarize(frame))
    printing.differences(mq.compare(frame), summary)
    printed = capsys.readouterr().out
    assert "ranked within each discount" in printed and printed.count("difference from") == 2


def test_a_heat_map_holds_one_discount():
    settings = BIAS | {"discount": [0.9, 0.5], "depth": [2, 3], "breadth": [1, 2]}
    frame = results(settings, q_bias=[5.0, 6.0, 7.0, 8.0, 1.0, 2.0, 3.0, 4.0])
    ax = mq.plots.heat_map(frame, "q_bias")
    assert ax.images[0].get_array().tolist() == [[5, 6], [7, 8]]
    assert ax.get_title("right") == "Only discount = 0.9"
    figures = report.draw(frame, mq.summarize(frame, "q_bias"))
    maps = {one.get_suptitle(): one.axes[0].images for _, one in figures if one.axes[0].images}
    assert {title: images[0].get_array().min() for title, images in maps.items()} == {
        "bias, discount = 0.9": 5,
        "bias, discount = 0.5": 1,
    }


def test_a_heat_maps_cell_is_the_best_by_the_statistic_shown():
    frame = results(RATES, q_error=[np.array([8.0, 9.0, 1.0]), 2.0])
    for statistic, best in ("final", 1), ("run_mean", 2):
        assert mq.plots.heat_map(frame, statistic=statistic).images[0].get_array().item() == best
    assert "first" in mq.plots.heat_map(frame, "weight_norm").get_title("right")


def test_a_heat_map_of_bias_is_lightest_at_zero():
    frame = results(BIAS | {"depth": [1, 2, 3]}, q_bias=[-2.0, 0.1, 1.0])
    image = mq.plots.heat_map(frame, "q_bias").images[0]
    assert image.to_rgba(np.array([-2, 0.1, 1])).sum(1).argmax() == 1


@pytest.mark.parametrize("seeds", [1, 2])
@pytest.mark.parametrize("rows", [1, 3])
def test_a_return_lost_to_divergence_stays_missing(seeds, rows, capsys):
    lost = np.zeros((2, 3), bool)
    lost[:seeds, -rows:] = True
    frame = results(
        RATES | PLAYED | EVALUATED,
        episodes=1,
        episode_return=0.0,
        eval_return=[np.where(lost, NAN, 500), 10.0],
        weight_norm=[np.where(lost, np.inf, 1), 1.0],
        diverged=[lost, False],
    )
    summary = mq.summarize(frame)
    assert list(summary["metric"]) == ["eval_return"] * 2
    assert ranks(summary) == [2, 1] and list(summary["diverged"]) == [seeds, 0]
    assert summary.filter(regex="final|run_mean").iloc[0].isna().all()
    (difference,) = mq.compare(frame, metric="eval_return").itertuples()
    assert difference.diverged == seeds and np.isnan([difference.final, difference.run_mean]).all()

    ax = mq.plots.learning_curves(frame)
    np.testing.assert_array_equal(ax.lines[0].get_ydata(), np.where(lost[0], NAN, 500))
    assert legend(ax)[0] == rf"$\alpha$ = 0.1 ({seeds} of 2 diverged)"
    alone = frame[frame["learning_rate"] == 0.1]
    assert ranks(mq.summarize(alone, "eval_return")) == [2]
    assert mq.plots.heat_map(alone).texts[0].get_text() == f"{seeds} of 2\ndiverged"
    assert legend(mq.plots.sensitivity(frame))[-1] == "some seeds diverged"
    printing.summary(summary)
    assert f"0.1 2 {seeds} of 2 – –" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize("metric", ["episode_return", "model_error"])
def test_no_other_lost_value_is_filled_in(metric):
    columns = {metric: np.array([1.0, 1.0, NAN]), "episodes": 1}
    summary = mq.summarize(results(BIAS | PLAYED | {"model": "learned"}, **columns), metric)
    assert summary[["final", "run_mean"]].isna().all(axis=None)


@pytest.mark.parametrize(
    ("late", "line", "label"),
    [([NAN, 2, 2], [NAN, 6, 6], "bias"), ([NAN] * 3, [NAN] * 3, "bias (1 of 2 missing)")],
)
def test_a_curve_is_a_mean_over_all_seeds(late, line, label):
    returns = np.array([[10, 10, 10], late])
    frame = results(BIAS | PLAYED, episode_return=returns, episodes=np.isfinite(returns) * 1)
    ax = mq.plots.learning_curves(frame)
    np.testing.assert_array_equal(ax.lines[0].get_ydata(), line)
    assert legend(ax) == [label]


def test_a_geometric_mean_is_called_one():
    ax = mq.plots.learning_curves(results(BIAS, weight_norm=np.array([[1.0], [100.0]])))
    assert ax.lines[0].get_ydata()[-1] == pytest.approx(10) and "geometric" in ax.get_ylabel()


def tune(metric, **columns):
    """Tuning sees these made-up trials."""
    (arm,) = arms.read(RATES | {"tune": "learning_rate"})
    trials = results(RATES | PLAYED | EVALUATED, **{"episodes": 1} | columns)
    ids = [[config_id] for config_id in trials["config_id"].unique()]
    return tuning.best(arm, ids, trials, WholeSweep(metric=metric))["learning_rate"]


@pytest.mark.parametrize(
    ("metric", "rate"),
    [("episode_return", 0.2), ("eval_return", 0.1), ("q_error", 0.2), ("q_bias", 0.2)],
)
def test_a_step_size_is_tuned_for_the_comparisons_metric(metric, rate):
    returns = {"episode_return": [0.0, 1.0], "eval_return": [1.0, 0.0]}
    assert tune(metric, q_error=[2.0, 1.0], q_bias=[0.0, 1.0], **returns) == rate


def test_a_step_size_is_not_tuned_without_a_measure_of_quality():
    with pytest.raises(ValueError, match="'weight_norm' is no measure of quality"):
        tune("weight_norm")
    with pytest.raises(ValueError, match="has no return or error"):
        tune("episode_return", episodes=0, episode_return=NAN)
