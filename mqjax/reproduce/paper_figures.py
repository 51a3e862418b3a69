"""The figure of each sweep in `papers`. As in the paper, bands are standard deviations."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mqjax import plots, reports
from mqjax.reproduce import papers, regularized_figure

_TITLES = {
    "two-state": r"Two states, $w \to 2w$",
    "star": "Baird's star",
    "cartpole": "CartPole",
    "acrobot": "Acrobot",
}


def draw(name: str, results: pd.DataFrame) -> Figure:
    figure = Figure(layout="constrained")
    if name == "bias":
        _bias(figure, results)
    elif name == "regularized":
        regularized_figure.draw(figure, results)
    elif "episode_return" in results:
        _control(figure, name, results)
    else:
        figure.set_size_inches(5.2, 3.6)
        ax = plots.learning_curves(results, ax=figure.subplots(), band="deviation")
        ax.set_title(f"{_TITLES[name]}, {_seeds(results)}", loc="left")
    return figure


def _control(figure: Figure, name: str, results: pd.DataFrame) -> None:
    grids = results["bins"].unique()
    figure.set_size_inches(8.4, 3.3 * len(grids))
    rows = figure.subplots(len(grids), 2, width_ratios=(2.2, 1), squeeze=False)
    for bins, (left, right) in zip(grids, rows, strict=True):
        runs = results[results["bins"] == bins]
        plots.learning_curves(runs, ax=left, band="deviation")
        left.set_title(f"{_TITLES[name]}, {bins} bins, {_seeds(runs)}", loc="left")
        for value, colour in zip(papers.FINAL_RETURNS[name, bins], plots.COLOURS, strict=False):
            left.plot(runs["step"].max(), value, "<", color=colour, clip_on=False)
        left.plot([], [], "<", color="0.4", label="the paper's final returns")
        left.legend(frameon=False, loc="lower right", bbox_to_anchor=(0.97, 0))
        plots.run_means(runs, ax=right).set_title("Mean over the run", loc="left")


def _bias(figure: Figure, results: pd.DataFrame) -> None:
    figure.set_size_inches(11, 3.5)
    by_depth, by_breadth, limits = figure.subplots(1, 3, sharey=True)
    constant = results[results["schedule"] == "constant"]
    plots.learning_curves(
        constant[constant["breadth"] == 1], "q_bias", by_depth, band="deviation", limits=False
    )
    plots.learning_curves(
        constant[constant["depth"] == 4], "q_bias", by_breadth, band="deviation", limits=False
    )
    by_depth.set_title(f"Bias rises with depth ($m$ = 1), {_seeds(results)}", loc="left")
    by_breadth.set_title("and falls with breadth ($n$ = 4)", loc="left")
    by_breadth.set(ylabel="", ylim=(-1, 2.6))
    for ax in (by_depth, by_breadth):
        ax.legend(frameon=False, loc="lower right", ncols=2)
    _bias_limits(limits, results[results["schedule"] == "decaying"])


def _bias_limits(ax: Axes, results: pd.DataFrame) -> None:
    plots.styled(ax)
    summary = reports.summarize(results, "q_bias")
    for (breadth, exact), colour in zip(papers.EXACT_BIAS.items(), plots.COLOURS, strict=False):
        runs = summary[summary["breadth"] == breadth]
        ax.plot(range(1, len(exact) + 1), exact, color=colour, linewidth=1)
        ax.plot(runs["depth"], runs["final"], "o", color=colour, label=f"$m$ = {breadth}")
    ax.plot([], [], color="0.4", linewidth=1, label="exact")
    ax.set(xlabel=plots.LABELS["depth"], xticks=summary["depth"].unique())
    ax.set_title("Limits with decaying steps", loc="left")
    ax.legend(frameon=False, loc="lower right", ncols=3, columnspacing=0.8, handletextpad=0.3)


def _seeds(results: pd.DataFrame) -> str:
    count = results["seed"].nunique()
    return f"{count} seed{'s' * (count > 1)}"
