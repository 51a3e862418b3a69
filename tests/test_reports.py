import numpy as np
import pandas as pd
import pytest

import mqjax as mq


def table(metric, values, **columns):
    """Results of one config, from a row of values per seed."""
    seeds, rows = np.shape(values)
    index = {"seed": np.repeat(range(seeds), rows), "step": np.tile(range(1, rows + 1), seeds)}
    fixed = {"problem": "star", "config_id": "a", "diverged": False}
    return pd.DataFrame(fixed | index | {metric: np.ravel(values)} | columns)


def test_the_final_return_averages_the_episodes_of_the_last_twentieth():
    returns, episodes = np.full(60, 1.0), np.ones(60, int)
    returns[-3:], episodes[-3:] = [10, np.nan, 40], [2, 0, 1]
    (row,) = mq.summarize(table("episode_return", [returns], episodes=episodes)).itertuples()
    assert row.final == pytest.approx(20) and row.run_mean == pytest.approx(107 / 59)
    assert np.isnan(row.final_se)


def test_standard_errors_are_over_seeds():
    (row,) = mq.summarize(table("q_error", [[5, 1], [7, 3]])).itertuples()
    assert (row.final, row.final_se, row.run_mean, row.run_mean_se) == pytest.approx((2, 1, 4, 1))


def test_a_diverged_seed_shows_in_the_summary_and_the_legend():
    results = table("q_error", [[1, np.inf], [1, 0.5]], diverged=[False, True, False, False])
    (row,) = mq.summarize(results).itertuples()
    assert (row.diverged, row.final) == (1, np.inf)
    ax = mq.plots.learning_curves(results)
    assert ax.get_legend().texts[0].get_text() == "star (1 of 2 diverged)"
    assert ax.lines[0].get_ydata()[-1] > 1e12
