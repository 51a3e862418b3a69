"""The tree behind a choice of action, drawn from left to right."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import PRNGKeyArray
from matplotlib.axes import Axes

from mqjax._util import checks
from mqjax._util.refusal import Refusal
from mqjax._xla.draws import as_key
from mqjax.envs.base import Environment, State
from mqjax.lookahead.policy import checked_policy
from mqjax.lookahead.whole_tree import Node, whole_tree
from mqjax.plots import grids
from mqjax.plots.style import text
from mqjax.plots.tree_drawing import Drawing, rows_of
from mqjax.q.base import QFunction

MAX_ROWS, MAX_DEPTH = 150, 8
_MOST_GROWN = 1024  # leaves, of which ended and illegal branches may leave few enough to draw
_MOST_NUMBERS = 4  # of an observation that is written out


def tree(
    key: PRNGKeyArray,
    env: Environment,
    q: QFunction,
    state: State,
    *,
    depth: int,
    breadth: int = 1,
    discount: ArrayLike,
    beam: int | None = None,
    estimator: str = "mean",
    sampling: str = "independent",
    actions: Sequence[Any] | None = None,
    label: Callable[[State], Any] | None = None,
    decimals: int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The tree that `action_values` values with the same arguments, and its best path.

    Args:
        actions: their names.
        label: from a state to its name. By default a state is shown by its observation.
        decimals: to which values are rounded. By default they have about three digits.
        ax: text is scaled to fit it. By default the figure is as large as the tree needs.
    """
    fix = "A tree has at least one step, so use depth=1 or more."
    depth = checks.count("depth", depth, fix, most=MAX_DEPTH)
    policy = checked_policy(env, q, depth, breadth, discount, beam, estimator, sampling)
    assert policy.lookahead is not None
    count, shape = policy.env.num_actions, policy.lookahead.shape(policy.env)
    if actions is not None and len(actions) != count:
        raise Refusal(f"actions={actions!r} is not {count} names. Give one for each action.")
    if label is not None and not callable(label):
        raise Refusal(f"label={label!r} is not a function from a state to its name, such as str.")
    if decimals is not None:
        decimals = checks.count("decimals", decimals, "Use 2, say.", least=0)

    rows = policy.trees * shape.leaves
    root = None
    if rows <= _MOST_GROWN or shape.beam is not None:
        rows = rows_of(root := whole_tree(as_key(key), policy, state))
    if root is None or rows > MAX_ROWS:
        raise Refusal(
            f"depth={depth} and breadth={breadth} with {count} actions make a tree of {rows:,} "
            f"leaves, and the limit for a drawing is {MAX_ROWS}. Lower the depth or the breadth; "
            "mq.action_values values a tree of any size."
        )
    names = [f"action {a}" for a in range(count)] if actions is None else list(map(text, actions))
    looks = _looks(list(root.nodes()), label)
    return Drawing(root, looks, names, float(np.asarray(discount)), decimals).on(ax)


def _looks(nodes: list[Node], label: Callable[[State], Any] | None) -> dict[int, Any]:
    """For the `id` of each node, a name or a picture."""
    if label is not None:
        return {id(node): text(label(node.state)) for node in nodes}
    seen = jax.tree.map(lambda *parts: np.stack(parts), *(node.observation for node in nodes))
    if (grid := grids.grid_in(seen)) is not None:
        colours, numbers = grids.pictures(grid)
        return {
            id(node): grids.Pictures(colours[at], None if numbers is None else numbers[at])
            for at, node in enumerate(nodes)
        }
    return {id(node): _written(node) for node in nodes}


def _written(node: Node) -> str:
    numbers = [x.item() for part in jax.tree.leaves(node.observation) for x in np.ravel(part)]
    words = [f"{x:.2g}" if isinstance(x, float) else str(int(x)) for x in numbers[:_MOST_NUMBERS]]
    if len(numbers) == 1:
        return f"state {words[0]}"
    words += ["…"] * (len(numbers) > _MOST_NUMBERS)
    lines = ", ".join(words[:2]), ", ".join(words[2:])  # two to a line keep the tree narrow
    return "(" + ",\n".join(filter(None, lines)).replace("-", "−") + ")"
