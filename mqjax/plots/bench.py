"""The cost of a target against depth and breadth, beside the prediction."""

from pathlib import PurePath

import pandas as pd
from matplotlib.figure import Figure

from mqjax import plots


def draw(table: pd.DataFrame) -> Figure:
    problems = table.groupby("problem", sort=False)
    figure = Figure((4.6 * len(problems), 3.8), layout="constrained")
    axes = figure.subplots(1, len(problems), sharey=True, squeeze=False)[0]
    for ax, (problem, rows) in zip(axes, problems, strict=True):
        for index, breadth in enumerate(sorted(rows["breadth"].unique())):
            # Depth 1 has no breadth, and begins every line.
            line = rows[(rows["breadth"] == breadth) | (rows["depth"] == 1)].sort_values("depth")
            colour = plots.COLOURS[index % len(plots.COLOURS)]
            ax.plot(line["depth"], line["seconds"], "o", color=colour, label=f"$m$ = {breadth}")
            ax.plot(line["depth"], line["predicted_seconds"], color=colour, linewidth=1)
        ax.plot([], [], color="0.4", linewidth=1, label="$(mA)^{n-1}$ × one leaf")
        ax.set(xlabel=plots.LABELS["depth"], xticks=rows["depth"].unique(), yscale="log")
        kind = "deterministic" if rows["deterministic"].all() else "random"
        plots.styled(ax).set_title(
            f"{plots.text(PurePath(str(problem)).name)} ({kind})", loc="left"
        )
        ax.legend(frameon=False, loc="upper left")
    axes[0].set_ylabel("seconds per target")
    return figure
