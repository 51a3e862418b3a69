"""Regularized Q-learning: beside its rivals, between its comparison systems, and against depth."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mqjax import exact, plots
from mqjax.reproduce import papers

_RULES = {
    "q-learning": "Regularized Q-learning",
    "regularized-target": "regularized target",
    "truncated-target": "truncated target network",
    "coupled": "coupled Q-learning",
    "greedy-gq": "Greedy-GQ",
}


def draw(figure: Figure, results: pd.DataFrame) -> None:
    figure.set_size_inches(10, 10.5)
    rules, systems, cures = figure.subplots(3, 2)
    for ax, problem in zip(rules, ("two-state", "star"), strict=True):
        _rules(ax, results[results["problem"] == problem])
    _systems(systems[0], "no-solution", 0.5, np.array([-5.0]), until=10)
    _systems(systems[1], "star", 0.1, np.eye(16)[0], until=30)
    for ax, problem in zip(cures, papers.CURES, strict=True):
        plots.learning_curves(results[results["problem"] == problem], ax=ax, x="simulator_calls")
        ax.set(xscale="log", yscale="log", ylim=(0.01, 8) if problem == "bias" else (1, 100))
        ax.set_xlim(10, results["simulator_calls"].max())
        ax.set_title(f"Depth, $\\eta$ and both: {problem}", loc="left")


def _rules(ax: Axes, results: pd.DataFrame) -> None:
    plots.learning_curves(results, ax=ax, band="deviation", limits=False)
    ax.set_xlim(1, results["step"].max())
    ax.set(xscale="log", ylim=(1e-8, 1e6))
    names = [_RULES[rule] for rule in results["rule"].unique()]
    ax.legend(ax.lines, names, frameon=False, loc="upper left", ncols=2, fontsize="small")
    ax.set_title(f"Rules at depth 1: {results['problem'].iloc[0]}", loc="left")


def _systems(ax: Axes, problem: str, eta: float, start: np.ndarray, until: float) -> None:
    """The three trajectories of the weight that comes nearest to breaking their order."""
    model, times = exact.model(problem), np.linspace(0, until, 400)
    lower, mean, upper = systems = exact.comparison_systems(model, times, eta, start)
    weight = int(np.maximum(lower - mean, mean - upper).max(0).argmax())
    for (name, path), colour, dash in zip(
        systems._asdict().items(), plots.COLOURS, ("--", "-", ":"), strict=False
    ):
        ax.plot(
            times,
            path[:, weight],
            dash,
            color=colour,
            linewidth=3 if dash == ":" else 1.5,
            label=f"{name} system",
        )
    order = "in order" if exact.ordering_holds(model) else "out of order"
    plots.styled(ax).set_title(
        f"Comparison systems {order}: {problem}, $\\eta$ = {eta}", loc="left"
    )
    ax.set(
        xlabel=r"time, $\alpha$ × steps", ylabel=rf"$(w - w_\eta)_{{{weight}}}$", xlim=(0, until)
    )
    ax.legend(frameon=False)
