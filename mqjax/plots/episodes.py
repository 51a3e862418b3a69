"""One episode: an animation of a grid, or curves against time."""

import reprlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.animation import FuncAnimation
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from mqjax._util import checks, units
from mqjax._util.refusal import Refusal
from mqjax.envs.base import State
from mqjax.envs.greedy_play import Rollout
from mqjax.plots import grids
from mqjax.plots.style import COLOURS, styled, text

_MOST_PANELS = 8  # for an observation's numbers; more of them make one heat map
_MOST_NAMED, _MOST_MARKED = 12, 60  # actions on an axis, and steps that each get a dot
_INCHES = 4


def episode(
    rollout: Rollout,
    *,
    render: Callable[[State], Any] | None = None,
    actions: Sequence[Any] | None = None,
    labels: Sequence[Any] | None = None,
    fps: float = 8,
    max_frames: int = 300,
) -> FuncAnimation | Figure:
    """An animation if the observation holds a grid or an image, and otherwise a figure of curves.

    Args:
        render: from one state to an image or a grid, to animate in place of the observation.
        actions: their names.
        labels: a name for each number of the observation, for the curves.
        max_frames: a longer episode is shown at evenly spaced steps, the first and last included.
    """
    checks.instance("rollout", rollout, Rollout, "what mq.rollout returns")
    if np.ndim(rollout.length):
        raise Refusal(
            f"rollout holds {np.size(rollout.length)} episodes. Take one with "
            "jax.tree.map(lambda x: x[0], rollout)."
        )
    fps = float(checks.scalar("fps", fps, "(0, 100]", "Use the frames per second, such as 8."))
    max_frames = checks.count("max_frames", max_frames, "Use 300, say.", least=2)
    length = int(rollout.length)
    taken, rewards = np.asarray(rollout.actions)[:length], np.asarray(rollout.rewards)[:length]
    if actions is not None and len(actions) <= taken.max():
        raise Refusal(
            f"actions={actions!r} has no name for action {taken.max()}. Give one for each action."
        )
    names = list(map(text, range(taken.max() + 1) if actions is None else actions))
    returns = np.append(0, rewards.cumsum(dtype=float))
    ending = "terminated" if rollout.terminated else "time limit"
    seen = jax.tree.map(lambda x: np.asarray(x)[: length + 1], rollout.observations)

    steps = np.linspace(0, length, min(length + 1, max_frames)).round().astype(int)
    if render is not None:
        shown = _rendered(render, rollout.states, steps)
    elif (grid := grids.grid_in(seen)) is not None:
        shown = grid[steps]
    else:
        title = f"return {returns[-1]:.6g} in {units.counted(length, 'step')} ({ending})"
        return _curves(_columns(seen, labels), taken, rewards, names, title)
    doing = [f"action {names[taken[step]]}" for step in steps[:-1]] + [ending]
    titles = [
        f"step {step:,} of {length:,}, return {returns[step]:.6g}\n{now}"
        for step, now in zip(steps, doing, strict=True)
    ]
    return _animation(grids.pictures(shown), titles, fps)


def _rendered(render: Callable[[State], Any], states: State, steps: np.ndarray) -> np.ndarray:
    if not callable(render):
        raise Refusal(f"render={reprlib.repr(render)} is not a function from a state to an image.")
    images = [np.asarray(render(jax.tree.map(lambda x, t=t: x[t], states))) for t in steps]
    shapes = sorted({image.shape for image in images})
    if len(shapes) > 1 or len(shapes[0]) not in (2, 3) or images[0].dtype.kind not in "biuf":
        raise Refusal(
            f"render returned {images[0].dtype} of shape {' and '.join(map(str, shapes[:2]))}. "
            "Return numbers of one shape: [rows, columns], or [rows, columns, 3] for colours."
        )
    stacked = np.stack(images)
    if stacked.shape[3:] != (3,) or stacked.dtype == np.uint8:
        return stacked
    # As bytes, these are colours even if they are all 0 or 1.
    return (stacked * (255 if stacked.max() <= 1 else 1)).clip(0, 255).astype(np.uint8)


def _animation(pictures: grids.Pictures, titles: list[str], fps: float) -> FuncAnimation:
    # No ticks and no layout engine, which would take most of the time of each frame.
    colours, numbers = pictures
    rows, columns = colours.shape[1:3]
    height = max(_INCHES * min(rows / columns, 1), 0.6)
    figure = plt.figure(figsize=(_INCHES, height + 0.6), layout="none")
    ax = figure.add_axes((0.03, 0.1 / (height + 0.6), 0.94, (height - 0.1) / (height + 0.6)))
    ax.set_axis_off()
    image = ax.imshow(colours[0], interpolation="nearest")
    title = figure.text(0.5, 1 - 0.3 / (height + 0.6), "", ha="center", va="center", size=11)
    cells = {}
    if numbers is not None:
        size = min(16, 64 / max(rows, columns))
        for row, column in np.ndindex(rows, columns):
            cells[row, column] = ax.text(column, row, "", ha="center", va="center", size=size)
        ax.hlines(np.arange(1, rows) - 0.5, -0.5, columns - 0.5, "white")
        ax.vlines(np.arange(1, columns) - 0.5, -0.5, rows - 0.5, "white")

    def show(frame: int) -> list[Any]:
        image.set_data(colours[frame])
        title.set_text(titles[frame])
        for at, cell in cells.items():
            assert numbers is not None
            ink = "white" if colours[frame][at].mean() < 0.5 else "black"
            cell.set(text=str(numbers[frame][at] or ""), color=ink)
        return [image, title, *cells.values()]

    show(0)
    return FuncAnimation(figure, show, len(titles), interval=1000 / fps)


def _columns(seen: Any, labels: Sequence[Any] | None) -> list[tuple[str, np.ndarray]]:
    """Each number of the observation over time, with its name."""
    columns = []
    for path, part in jax.tree.leaves_with_path(seen):
        name = jax.tree_util.keystr(path, simple=True, separator=".") or "observation"
        for index, column in enumerate(part.reshape(len(part), -1).T):
            columns.append((text(name if part.ndim == 1 else f"{name}[{index}]"), column))
    if labels is None:
        return columns
    if isinstance(labels, str) or len(labels) != len(columns):
        raise Refusal(
            f"labels={labels!r} is not a list of {units.counted(len(columns), 'name')}. Give one "
            "for each number of the observation."
        )
    return [(text(label), column) for label, (_, column) in zip(labels, columns, strict=True)]


def _curves(
    columns: list[tuple[str, np.ndarray]],
    taken: np.ndarray,
    rewards: np.ndarray,
    names: list[str],
    title: str,
) -> Figure:
    upper = [max(1, 2 / len(columns))] * len(columns) if len(columns) <= _MOST_PANELS else [3]
    figure = plt.figure(figsize=(7, 0.8 + 0.85 * (sum(upper) + 2)), layout="constrained")
    axes = figure.subplots(len(upper) + 2, sharex=True, height_ratios=[*upper, 1, 1])
    marker = "." if len(taken) <= _MOST_MARKED else ""

    def draw(ax: Any, name: str, series: np.ndarray, colour: str, jumps: bool) -> None:
        style = "steps-mid" if jumps else "default"
        styled(ax).plot(series * 1.0, color=colour, linewidth=1, marker=marker, drawstyle=style)
        ax.set_ylabel(name, rotation=0, ha="right", va="center")
        ax.margins(x=0.01, y=0.12)
        if series.dtype.kind in "biu":
            ax.yaxis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1))

    if len(columns) <= _MOST_PANELS:
        for ax, (name, column) in zip(axes, columns, strict=False):
            draw(ax, name, column, COLOURS[1], jumps=column.dtype.kind in "biu")
    else:
        table = np.array([column for _, column in columns], float)
        image = axes[0].imshow(table, aspect="auto", interpolation="nearest")
        figure.colorbar(image, ax=axes[0], pad=0.01)
        axes[0].set_ylabel("element of\nobservation", rotation=0, ha="right", va="center")
        axes[0].yaxis.set_major_locator(MaxNLocator(integer=True))
    draw(axes[-2], "action", taken, COLOURS[0], jumps=True)
    if len(names) <= _MOST_NAMED:
        axes[-2].set_yticks(range(len(names)), names, size=min(10, 48 / len(names)))
        axes[-2].set_ylim(-0.4, len(names) - 0.6)
    draw(axes[-1], "reward", rewards, COLOURS[2], jumps=True)
    axes[-1].set_xlabel("step")
    axes[-1].xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.suptitle(title, x=0.01, ha="left")
    figure.align_ylabels()
    return figure
