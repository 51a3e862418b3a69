"""A q over a plane of observations."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap

from mqjax._util.refusal import Refusal
from mqjax.features.box import checked_box
from mqjax.plots.style import COLOURS, styled, text
from mqjax.q.base import QFunction

_PIXELS = 200
_AXES = "observation[0]", "observation[1]"


def values(
    q: QFunction, low: Any, high: Any, ax: Axes | None = None, *, labels: Sequence[str] = _AXES
) -> Axes:
    """max_a q(observation, a), for observations of two numbers between `low` and `high`."""
    table, ax, options = _plane(q, low, high, ax, labels)
    ax.figure.colorbar(ax.imshow(table.max(-1), **options), ax=ax, label=r"value  $\max_a q$")
    return ax


def policy(
    q: QFunction,
    low: Any,
    high: Any,
    ax: Axes | None = None,
    *,
    labels: Sequence[str] = _AXES,
    actions: Sequence[Any] | None = None,
) -> Axes:
    """The greedy action, with `actions` as their names. Grey is where all tie, as if untrained."""
    table, ax, options = _plane(q, low, high, ax, labels)
    count = table.shape[-1]
    if actions is not None and len(actions) != count:
        raise Refusal(f"actions={actions!r} is not {count} names. Give one for each action.")
    colours = ListedColormap(COLOURS[:count]) if count < len(COLOURS) else colormaps["viridis"]
    best = np.where((np.ptp(table, axis=-1) > 0) | (count == 1), table.argmax(-1), np.nan)
    colours = colours.resampled(count).with_extremes(bad="0.85")
    image = ax.imshow(best, colours, vmin=-0.5, vmax=count - 0.5, **options)
    bar = ax.figure.colorbar(image, ax=ax, label="greedy action")
    bar.set_ticks(
        range(count), labels=list(map(text, range(count) if actions is None else actions))
    )
    return ax


def _plane(
    q: QFunction, low: Any, high: Any, ax: Axes | None, labels: Sequence[str]
) -> tuple[np.ndarray, Axes, dict[str, Any]]:
    low, high = checked_box(low, high)
    if len(low) != 2:
        raise Refusal(
            f"low={list(low)} is not two numbers. To see a slice of a larger problem, pass a "
            "function of two, such as lambda xy: q(jnp.array([0, 0, *xy]))."
        )
    middles = (np.arange(_PIXELS) + 0.5) / _PIXELS
    grid = np.stack(np.meshgrid(middles, middles), -1) * np.subtract(high, low) + low
    table = np.asarray(jax.lax.map(jax.vmap(lambda xy: jnp.asarray(q(xy))), jnp.asarray(grid)))
    if table.ndim != 3:
        raise Refusal(
            f"q returned shape {list(table.shape[2:])}, not one value per action. Take one run "
            "of a batch with jax.tree.map(lambda x: x[0], q)."
        )
    ax = styled(ax)
    ax.grid(False)
    ax.set(xlabel=text(labels[0]), ylabel=text(labels[1]))
    extent = low[0], high[0], low[1], high[1]
    options = {"extent": extent, "origin": "lower", "aspect": "auto", "interpolation": "nearest"}
    return table, ax, options
