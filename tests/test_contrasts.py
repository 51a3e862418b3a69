"""Tables and figures name what differs between runs, and join only what differs in one way."""

import matplotlib.pyplot as plt
import numpy as np
import pytest
from frames import legend, results

import mqjax as mq
from mqjax import reports
from mqjax.cli import printing
from mqjax.plots import report
from mqjax.reports import exact_limits

BIAS = {"problem": "bias"}
CONFOUNDED = BIAS | {
    "variants": [{"depth": 1, "batch_size": 16}, {"depth": 2, "estimator": "double"}, {"depth": 3}]
}


@pytest.fixture(autouse=True)
def close_figures(monkeypatch):
    monkeypatch.setattr(exact_limits, "_limits", lambda *_: {})
    yield
    plt.close("all")


def joined(settings, axis):
    configs = results(settings).drop_duplicates("config_id")
    places = configs.set_index("config_id")[axis]
    return [sorted(places[own + shared]) for own, shared in reports.lines(configs, axis)]


def drawn(frame):
    return dict(report.draw(frame, mq.summarize(frame)))


def test_tables_show_every_setting_that_differs(capsys):
    frame = results(CONFOUNDED, q_error=[1.0, 2.0, 3.0])
    printing.summary(summary := mq.summarize(frame))
    printing.differences(mq.compare(frame), summary)
    printed = capsys.readouterr().out
    starts = [line.split()[:3] for line in printed.splitlines()]
    assert starts.count(["depth", "estimator", "batch_size"]) == 3
    assert starts.count(["1", "mean", "16"]) == 2 and starts.count(["2", "double", "1"]) == 3
    assert "difference from depth = 1, estimator = mean, batch_size = 16," in printed


def test_figures_show_every_setting_that_differs():
    frame = results(CONFOUNDED, q_error=[1.0, 2.0, 3.0])
    others = [
        "estimator = mean, batch_size = 16",
        "estimator = double, batch_size = 1",
        "estimator = mean, batch_size = 1",
    ]
    labels = [f"$n$ = {depth}, {rest}" for depth, rest in enumerate(others, 1)]
    figures = drawn(frame)
    assert {name: legend(figure) for name, figure in figures.items()} == {
        "bias-curves": labels,
        "bias-depth": others,
    }
    points = [line.get_xydata().tolist() for line in figures["bias-depth"].axes[0].lines]
    assert points == [[[1, 1]], [[2, 2]], [[3, 3]]]
    ticks = mq.plots.run_means(frame).get_xticklabels()
    assert [tick.get_text().replace("\n", " ") for tick in ticks] == labels


@pytest.mark.parametrize(
    ("axis", "values", "rest"),
    [
        ("learning_rate", [0.01, 0.1, 0.5], {"rule": "coupled"}),
        ("learning_rate", [0.01, 0.1, 0.5], {"rule": "greedy-gq"}),
        ("learning_rate", [0.05, 0.1, 0.2], {"rule": "coupled", "second_rate": 0.02}),
        ("steps", [3, 50, 1000, 10**6], {"source": "replay"}),
        ("steps", [1000, 10**5, 10**6], {"source": "buffer"}),
        ("bins", [2, 3, 4, 8], {"problem": "cartpole"}),
        ("discount", [0.3, 0.9, 0.99], {"rule": "truncated-target"}),
        ("discount", [0.3, 0.9, 0.99], {"rule": "target-network", "clip": 10}),
        ("buffer_size", [1, 8, 100], {"source": "replay"}),
        ("depth", [1, 2, 3], {"breadth": 4, "estimator": "double"}),
        ("depth", [1, 2, 3], {"beam": 1}),
        ("epsilon_fraction", [0, 0.2, 0.5], {"source": "replay"}),
        ("schedule", ["constant", "decaying"], {}),
        ("rule", ["coupled", "greedy-gq", "q-learning", "target-network"], {}),
    ],
)
def test_a_sweep_along_one_axis_is_one_line(axis, values, rest):
    assert joined(BIAS | rest | {axis: values}, axis) == [values]


@pytest.mark.parametrize(
    ("rule", "axis", "values", "other", "chosen"),
    [
        ("coupled", "learning_rate", [0.05, 0.1, 0.2], "second_rate", [0.01, 0.02, 0.04]),
        ("truncated-target", "discount", [0.9, 0.99], "clip", [1, 10, 100]),
    ],
)
def test_values_that_were_chosen_are_not_taken_for_defaults(rule, axis, values, other, chosen):
    grid = BIAS | {"rule": rule, axis: values, other: chosen}
    assert joined(grid, axis) == [values] * 3
    pairs = [{axis: values[0], other: chosen[1]}, {axis: values[1], other: chosen[0]}]
    assert joined(BIAS | {"rule": rule, "variants": pairs}, axis) == [values[:1], values[1:2]]


def test_a_default_that_moves_along_a_line_is_shown_and_is_no_axis():
    settings = BIAS | {"rule": "coupled", "learning_rate": [0.1, 0.5]}
    figures = drawn(results(settings, q_error=1.0))
    assert list(figures) == ["bias-curves", "bias-learning_rate"]
    assert legend(figures["bias-learning_rate"]) == ["second_rate = 0.02 to 0.1"]


def test_depth_1_begins_the_line_of_every_breadth():
    frame = results(BIAS | {"depth": [1, 2], "breadth": [2, 4]}, q_error=[1.0, 2.0, 3.0])
    lines = mq.plots.sensitivity(frame, "depth").lines
    assert {line.get_label(): line.get_xydata().tolist() for line in lines} == {
        "$m$ = 2": [[1, 1], [2, 2]],
        "$m$ = 4": [[1, 1], [2, 3]],
    }


def test_no_line_crosses_an_edit_of_the_problem():
    frame = results(BIAS | {"eta": [0, 1]}, q_error=1.0)
    frame["problem_id"] = np.where(frame["eta"] == 0, "before", "after")
    assert legend(mq.plots.sensitivity(frame, "eta")) == [
        "problem_id = before",
        "problem_id = after",
    ]


def test_the_best_few_are_named_by_what_they_share_too():
    settings = BIAS | {"batch_size": [1, 2], "eta": list(range(7))}
    figures = drawn(results(settings, q_error=list(np.arange(1.0, 15))))
    assert legend(figures["bias-curves"]) == [rf"$\eta$ = {n}, batch_size = 1" for n in range(7)]


def test_what_differs_between_tables_is_in_their_titles(capsys):
    variants = [{"problem": "bias", "depth": 4}, {"problem": "close-call"}]
    frame = results({"variants": variants}, q_error=1.0)
    printing.summary(mq.summarize(frame))
    titles = [line for line in capsys.readouterr().out.splitlines() if line.startswith("with")]
    assert titles == ["with depth = 4", "with depth = 1"]
    assert drawn(frame)["bias-curves"].get_suptitle() == "bias\n$n$ = 4"


def test_a_setting_that_is_left_out_is_named_as_none():
    frame = results(BIAS | {"depth": 2, "variants": [{}, {"beam": 1}]}, q_error=[1.0, 2.0])
    assert legend(mq.plots.learning_curves(frame)) == ["$k$ = none", "$k$ = 1"]
    assert mq.compare(frame, {"beam": None})["final"].item() == 1


def test_long_labels_stay_inside_the_figure_and_off_the_lines():
    settings = {"problem": "cartpole", "features": ["tile", "network"], "depth": [1, 2, 3]}
    frame = results(settings, episode_return=1.0, episodes=1)
    ax = mq.plots.learning_curves(frame)
    ax.figure.draw_without_rendering()
    box = ax.get_legend().get_window_extent()
    assert not box.overlaps(ax.bbox) and ax.bbox.width > 3 * ax.figure.dpi
    assert ax.figure.bbox.contains(*box.min) and ax.figure.bbox.contains(*box.max)


def test_the_heat_map_names_what_else_differs_in_each_cell():
    variants = [{"depth": 1, "batch_size": 16}, {"depth": 2, "breadth": 2}, {"depth": 3}]
    ax = mq.plots.heat_map(results(BIAS | {"variants": variants}, q_error=[1.0, 2.0, 3.0]))
    values = {text.get_position(): text.get_text() for text in ax.texts}
    assert {box.xy: (values[box.xy], box.offsetbox.get_text()) for box in ax.artists} == {
        (0, 0): ("1", "batch_size = 16"),
        (1, 0): ("1", "batch_size = 16"),
        (1, 1): ("2", "batch_size = 1"),
        (0, 2): ("3", "batch_size = 1"),
    }


def test_a_limit_is_predicted_only_for_runs_that_would_reach_it(monkeypatch):
    monkeypatch.setattr(exact_limits, "_limits", lambda *_: {"q_error": 0.5})
    uncovered = [
        {"learning_rate": 0},
        {"estimator": "double"},
        {"beam": 1},
        {"model": "learned"},
        {"source": "buffer"},
        {"optimizer": "adam"},
        {"rule": "coupled"},
    ]
    frame = results(BIAS | {"depth": 2, "variants": [{}, *uncovered]}, q_error=1.0)
    limits = [exact_limits.limit(one, "q_error") for one in reports.configs_of(frame).values()]
    assert limits == [0.5] + [None] * len(uncovered)
    assert legend(mq.plots.learning_curves(frame))[-1] == "predicted limit with decaying steps"


def test_versions_of_a_problem_and_its_metrics_get_figures_of_their_own():
    random = {"problem": "random", "env_params": [None, {"states": 3}]}
    played = BIAS | {"source": ["distribution", "replay"], "time_limit": 5}
    returns = {name: [None, None, None, 1] for name in ("episodes", "episode_return")}
    assert list(drawn(results({"variants": [random, played]}, q_error=1.0, **returns))) == [
        "random-curves",
        "random-states-3-curves",
        "bias-curves",
        "bias-episode_return-curves",
    ]
