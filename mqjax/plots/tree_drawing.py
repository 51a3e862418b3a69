"""Where the parts of a tree go on the page. Lengths are in points, and y runs downward."""

from functools import lru_cache
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path

from mqjax.lookahead.whole_tree import Branch, Node
from mqjax.plots.grids import Pictures
from mqjax.plots.style import COLOURS, MOST_INCHES

_SIZE, _ROW, _PICTURE = 9, 18, 48  # of text, of a row of it, and of a row with a picture
_FORK, _PAD = 16, 4  # the room for lines to spread, and around text
_MOST_LISTED = 8  # of a leaf's q
_BEST, _PLAIN, _FAINT = COLOURS[0], "0.62", "0.42"


def rows_of(node: Node) -> int:
    """One for each leaf, ending and illegal action."""
    return sum(sum(map(rows_of, b.choosing + b.outcomes)) or 1 for b in node.branches) or 1


class Drawing:
    """Each step of the tree has three columns: actions, rewards and states."""

    def __init__(
        self,
        root: Node,
        looks: dict[int, str | Pictures],
        actions: list[str],
        discount: float,
        decimals: int | None,
    ) -> None:
        self.root, self.looks, self.actions, self.discount = root, looks, actions, discount
        nodes = list(root.nodes())
        branches = [branch for node in nodes for branch in node.branches]
        sizes = np.abs([node.value for node in nodes] + [branch.value for branch in branches])
        # No finer than five digits of the largest value, so that errors of rounding never show.
        largest = sizes[np.isfinite(sizes)].max(initial=0) or 1
        self.decimals = 4 - int(np.floor(np.log10(largest))) if decimals is None else decimals
        self.digits = 3 if decimals is None else 10

        look = looks[id(root)]
        self.picture = 0.0  # its width, and the gap after it
        lines = max(self._state(node).count("\n") for node in nodes)
        self.row = _ROW + 12 * lines
        if isinstance(look, Pictures):
            self.row = min(_PICTURE, 72 * MOST_INCHES // rows_of(root))
            self.picture = (self.row - 2 * _PAD) * look.colours.shape[1] / len(look.colours) + _PAD
        self.of_state = self.picture + max(_width(self._state(node)) for node in nodes) + 2 * _PAD
        self.of_action = max(_width(self._action(branch)) for branch in branches) + 2 * _PAD
        self.of_reward = max(_width(_reward(node)) for node in nodes) + 3 * _PAD
        self.step = self.of_state + self.of_action + self.of_reward + 2 * _FORK

        self.key = self._key(any(branch.choosing for branch in branches))
        self.width = max(self._reach(root), *map(_width, self.key.splitlines())) + 2 * _PAD
        self.height = rows_of(root) * self.row + 13 * (self.key.count("\n") + 2)

    def on(self, ax: Axes | None) -> Axes:
        if ax is None:
            inches = (self.width + 16) / 72, (self.height + 16) / 72
            ax = plt.figure(figsize=inches, layout="none").add_axes((0, 0, 1, 1))
        room = np.array(ax.get_window_extent().size) * 72 / ax.figure.dpi
        self.ax, self.scale = ax, min(room / (self.width + 16, self.height + 16))
        self._node(self.root, 0, 0, is_best=not np.isnan(self.root.value))
        self._text(0, self.height, self.key, color=_FAINT, va="bottom", linespacing=1.4)
        ax.set(xlim=(-8, self.width + 8), ylim=(self.height + 8, -8), aspect="equal")
        ax.set_axis_off()
        return ax

    def _node(self, node: Node, x: float, top: float, is_best: bool) -> float:
        """Draw it and all below it, in the rows from `top` on. Return its own y."""
        y, right = top + rows_of(node) * self.row / 2, x + self.of_state
        if isinstance(look := self.looks[id(node)], Pictures):
            self._picture(look, x, y)
        face = "0.85" if node.ended else "white"
        box = {"boxstyle": "square,pad=0.25" if node.ended else "round,pad=0.25", "fc": face}
        box_line = {
            "ec": _BEST if is_best else _PLAIN,
            "lw": (1.4 if is_best else 0.7) * self.scale,
        }
        self._text(x + self.picture + _PAD / 2, y, self._state(node), bbox=box | box_line)
        self._text(right + _PAD, y, self._beyond(node), color=_FAINT)
        if node.branches:
            self._line([x + self.picture, right], [y, y], is_best)
        for branch in node.branches:
            top = self._branch(branch, right, y, top, is_best and branch.is_best)
        return y

    def _branch(self, branch: Branch, x: float, above: float, top: float, is_best: bool) -> float:
        """Return the top of the row after its own."""
        outcomes = branch.choosing + branch.outcomes
        rows = sum(map(rows_of, outcomes)) or 1
        y, left, end = top + rows * self.row / 2, x + _FORK, top + rows * self.row
        right, words = left + self.of_action, self._action(branch)
        if not outcomes:
            self._line([x, left], [above, y], False, ":")
            self._text(left + _PAD, y, words, color=_FAINT, style="italic")
            return end
        self._line([x, left, right], [above, y, y], is_best)
        behind = {"boxstyle": "square,pad=0.2", "fc": "white", "lw": 0}
        is_bold = branch.is_best and not np.isnan(branch.value)  # as in `act`, NaN is never best
        ink, weight = _BEST if is_best else "black", "bold" if is_bold else "normal"
        self._text(left + _PAD, y, words, color=ink, weight=weight, bbox=behind)
        for index, node in enumerate(outcomes):
            counts, to = index >= len(branch.choosing), right + _FORK + self.of_reward
            at = self._node(node, to, top, is_best and counts)
            self._line(
                [right, right + _FORK, to], [y, at, at], is_best and counts, "-" if counts else "--"
            )
            ink = COLOURS[1] if node.reward else _FAINT
            self._text(
                to - self.of_reward / 2, at, _reward(node), color=ink, ha="center", bbox=behind
            )
            top += rows_of(node) * self.row
        return end

    def _picture(self, look: Pictures, x: float, y: float) -> None:
        half, cell = (self.row - 2 * _PAD) / 2, (self.row - 2 * _PAD) / len(look.colours)
        extent = x, x + self.picture - _PAD, y + half, y - half
        self.ax.imshow(look.colours, extent=extent, interpolation="nearest", zorder=3)
        for (row, column), number in np.ndenumerate([[]] if look.numbers is None else look.numbers):
            if number:
                size = cell * min(0.7, 1.4 / len(str(number))) * self.scale
                ink = "white" if look.colours[row, column].mean() < 0.5 else "black"
                at = x + (column + 0.5) * cell, y - half + (row + 0.5) * cell
                self._text(*at, str(number), size=size, color=ink, ha="center")

    def _line(self, xs: list[float], ys: list[float], is_best: bool, style: str = "-") -> None:
        colour, width = (_BEST, 1.8) if is_best else (_PLAIN, 0.8)
        look: Any = {"color": colour, "lw": width * self.scale, "zorder": 1 + is_best}
        self.ax.plot(xs, ys, style, snap=False, **look)  # snapping puts kinks where lines meet

    def _text(self, x: float, y: float, words: str, **style: Any) -> None:
        if words:
            usual = {"size": _SIZE * self.scale, "va": "center", "zorder": 4}
            self.ax.text(x, y, words, **usual | style)

    def _reach(self, node: Node) -> float:
        """How far it and all below it go to the right."""
        own = self.of_state + (
            _FORK + self.of_action if node.branches else _width(self._beyond(node))
        )
        below = (one for branch in node.branches for one in branch.choosing + branch.outcomes)
        return max([own, *(self.step + self._reach(one) for one in below)])

    def _state(self, node: Node) -> str:
        look, value = self.looks[id(node)], "ends" if node.ended else self._number(node.value)
        return value if isinstance(look, Pictures) else f"{look}: {value}"

    def _action(self, branch: Branch) -> str:
        name = self.actions[branch.action]
        if not branch.outcomes:
            return f"{name}: illegal"
        ranked = branch.choosing_value
        return f"{name}: {self._number(branch.value)}" + (
            "" if ranked is None else f" ({self._number(ranked)})"
        )

    def _beyond(self, node: Node) -> str:
        if node.q is None:
            return ""
        if len(node.q) > _MOST_LISTED:
            return f"q of {self.actions[node.q.argmax()]}"
        return "q = " + ", ".join("×" if x == -np.inf else self._number(x) for x in node.q)

    def _number(self, value: float) -> str:
        if np.isnan(value) and not self.discount:
            return "–"
        digits = self.digits + sum(abs(value) >= size for size in (10, 1000))
        return f"{round(float(value), self.decimals) + 0:.{digits}g}".replace("-", "−")

    def _key(self, is_double: bool) -> str:
        lines = [
            f"An action is worth r + {self.discount:.6g} × the next state, averaged over draws.",
            "A state is worth its best action (bold), and a leaf its best q. "
            "The best path is orange.",
        ]
        double = "Dashed draws only choose the best action, by the value in brackets."
        return "\n".join(lines + [double] * is_double)


def _reward(node: Node) -> str:
    return f"r = {node.reward + 0:.4g}".replace("-", "−")


@lru_cache(1024)
def _width(words: str) -> float:
    font = FontProperties(size=_SIZE, weight="bold")  # the widest that it may be
    measure = text_to_path.get_text_width_height_descent
    return max((measure(line, font, False)[0] for line in words.splitlines()), default=0)
