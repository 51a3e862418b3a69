"""The look that all figures share."""

from typing import Any

import matplotlib.pyplot as plt
from matplotlib.axes import Axes

# Okabe and Ito's colours, which readers with any colour vision can tell apart.
COLOURS = ("#D55E00", "#0072B2", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
LOGARITHMIC = "q_error", "weight_norm"  # the metrics that span decades
MOST_INCHES = 40  # to which a figure grows for its labels
_DASHES = ("-", "--", ":", "-.")


def styled(ax: Axes | None = None) -> Axes:
    """`ax`, or the Axes of a new figure, in the style that these plots share."""
    ax = ax or plt.subplots(figsize=(5, 3.5), layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(axis="y", color="0.92", linewidth=0.6)
    ax.set_axisbelow(True)
    return ax


def text(value: Any) -> str:
    """A value as matplotlib will print it to the letter."""
    return f"{value:.8g}" if isinstance(value, float) else str(value).replace("$", r"\$")


def look_of(index: int) -> dict[str, Any]:
    turn, colour = divmod(index, len(COLOURS))
    return {"color": COLOURS[colour], "linestyle": _DASHES[turn % len(_DASHES)]}
