import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import scipy.stats

import mqjax as mq


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def table(values, metric="q_error", name="a", first_seed=0, **columns):
    """Results of one config, from a row of values per seed."""
    seeds, rows = np.shape(values)
    steps = np.tile(np.arange(1, rows + 1), seeds)
    index = {"seed": np.repeat(np.arange(seeds) + first_seed, rows), "step": steps}
    fixed = {
        "problem": "star",
        "problem_id": "p",
        "depth": 1,
        "breadth": 1,
        "config_id": name,
        "diverged": False,
    }
    costs = {"simulator_calls": 7 * steps, "seconds": 0.5 * steps}
    return pd.DataFrame(fixed | index | costs | {metric: np.ravel(values)} | columns)


def test_the_final_return_averages_the_episodes_of_the_last_twentieth():
    returns, episodes = np.full(60, 1.0), np.ones(60, int)
    returns[-3:], episodes[-3:] = [10, np.nan, 40], [2, 0, 1]
    (row,) = mq.summarize(table([returns], "episode_return", episodes=episodes)).itertuples()
    assert row.final == pytest.approx(20) and row.run_mean == pytest.approx(
        (57 + 10 + 40 + 40) / 60
    )


def test_long_episodes_count_in_full_however_fine_the_rows():
    # 50 steps of one-step episodes, one episode of 40 steps, and one still under way.
    returns = np.r_[np.ones(50), np.full(39, np.nan), 40, np.full(10, np.nan)]
    results = table([returns], "episode_return", episodes=np.isfinite(returns).astype(int))
    (row,) = mq.summarize(pd.concat([results, results])).itertuples()
    assert (row.final, row.run_mean, row.rank) == (40, 20.5, 1)


@pytest.mark.parametrize(
    "report", [mq.summarize, mq.compare, mq.plots.learning_curves, mq.plots.heat_map]
)
def test_anything_but_results_is_refused(report):
    for wrong in "folder", table([[1]]).iloc[:0]:
        with pytest.raises(ValueError, match="holds no runs"):
            report(wrong)


def test_one_seed_gets_no_interval():
    results = pd.concat([table([[2, 1]]), table([[4, 3]], name="b", depth=2)])
    assert mq.summarize(results).filter(regex="_low|_high").isna().all(axis=None)
    assert mq.compare(results).filter(regex="_low|_high").isna().all(axis=None)
    assert list(mq.summarize(results)["final_iqm"]) == [1, 3]


@pytest.mark.parametrize("seeds", [7, 50])
def test_estimates_and_intervals_agree_with_scipy(seeds):
    values = np.random.default_rng(seeds).exponential(size=(seeds, 3))
    (row,) = mq.summarize(table(values)).to_dict("records")
    for name, sample in {"final": values[:, -1], "run_mean": values.mean(1)}.items():
        for suffix, share in {"": 0, "_iqm": 0.25}.items():

            def statistic(x, axis=0, share=share):
                return scipy.stats.trim_mean(x, share, axis=axis)

            expected = scipy.stats.bootstrap((sample,), statistic, method="percentile", rng=0)
            ends = row[f"{name}{suffix}_low"], row[f"{name}{suffix}_high"]
            assert row[name + suffix] == pytest.approx(statistic(sample))
            assert ends == pytest.approx(
                tuple(expected.confidence_interval), abs=0.3 * expected.standard_error
            )


def test_differences_are_paired_by_seed():
    noise = np.random.default_rng(0).uniform(0, 100, size=(12, 1))
    shifted = table(noise[2:] + 0.25, name="b", depth=2, first_seed=2)
    results = pd.concat([table(noise[:10]), shifted[::-1]])
    (row,) = mq.compare(results, {"depth": 1}).itertuples()
    assert (row.config_id, row.baseline, row.pairs) == ("b", "a", 8)
    assert (row.final_low, row.final, row.final_high) == pytest.approx((0.25,) * 3)
    assert mq.compare(results, "b")["run_mean"].item() == pytest.approx(-0.25)
    with pytest.raises(ValueError, match=r"matches 2 configs.*depth"):
        mq.compare(results, {"breadth": 1})


def test_a_diverged_seed_shows_in_the_summary_and_the_legend():
    results = table([[1, np.inf], [1, 0.5]], diverged=[False, True, False, False])
    (row,) = mq.summarize(results).itertuples()
    assert (row.diverged, row.final, row.final_high) == (1, np.inf, np.inf) and row.rank > 1
    ax = mq.plots.learning_curves(results)
    assert ax.get_legend().texts[0].get_text() == "star (1 of 2 diverged)"
    assert ax.lines[0].get_ydata()[-1] > 1e12


def test_a_config_with_a_diverged_seed_ranks_below_every_calm_one():
    def returns(value, name, **columns):
        columns |= {"depth": ord(name), "episodes": int(not np.isnan(value))}
        return table([[value]] * 2, "episode_return", name, **columns)

    lucky = returns(500, "a", diverged=[True, False])
    results = pd.concat([lucky, returns(10, "b"), returns(np.nan, "c"), returns(20, "d")])
    assert list(mq.summarize(results)["rank"].fillna(0)) == [3, 2, 0, 1]
    assert list(mq.compare(results)["diverged"]) == [1, 0, 0] and set(
        mq.compare(results)["baseline"]
    ) == {"d"}


@pytest.mark.parametrize(("x", "scale"), [("step", 1), ("simulator_calls", 7), ("seconds", 0.5)])
def test_learning_curves_run_against_steps_calls_or_seconds(x, scale):
    ax = plt.subplots()[1]
    assert mq.plots.learning_curves(table([[1, 8], [4, 2]]), ax=ax, x=x) is ax
    np.testing.assert_allclose(ax.lines[0].get_xydata(), [[scale, 2], [2 * scale, 4]])


def grid():
    cells = [
        (1, 1, 0.1, 9),
        (2, 1, 0.1, 5),
        (2, 1, 1.0, 4),
        (2, 3, 0.1, 2),
        (2, 3, 1.0, 1),
        (4, 3, 1.0, 0),
    ]
    return pd.concat(
        table(
            [[error]] * 2,
            name=str(error),
            depth=n,
            breadth=m,
            learning_rate=rate,
            diverged=error < 2,
        )
        for n, m, rate, error in cells
    )


def test_sensitivity_has_a_line_per_other_setting_and_marks_divergence():
    ax = mq.plots.sensitivity(grid(), "learning_rate")
    lines = {line.get_label(): line.get_xydata() for line in ax.lines}
    np.testing.assert_allclose(lines["$n$ = 2, $m$ = 1"], [[0.1, 5], [1, 4]])
    np.testing.assert_allclose(lines["$n$ = 2, $m$ = 3"], [[0.1, 2], [1, np.nan]])
    assert "some seeds diverged" in lines and ax.get_xscale() == "log"


def test_the_heat_map_shows_each_cells_best_calm_setting():
    ax = mq.plots.heat_map(grid())
    np.testing.assert_allclose(
        ax.images[0].get_array().filled(np.nan), [[9, 9], [4, 2], [np.nan] * 2]
    )
    assert [text.get_text() for text in ax.texts] == ["9", "9", "4", "2", "2 of 2\ndiverged"]
