"""A tree with too many leaves to hold at once, valued a few subtrees at a time."""

from functools import partial

import jax
from jax import lax

from mqjax._xla.arrays import max_over_rows
from mqjax.lookahead import tree
from mqjax.lookahead.nodes import ActionValues, Level, Trees
from mqjax.lookahead.paths import Targets


def targets(
    trees: Trees, level: Level, depth: int, q: ActionValues, grow: tree.Grow, max_leaves: int
) -> Targets:
    """`tree.targets`, with at most `max_leaves` leaves of each tree in memory."""
    recurse = partial(targets, trees, q=q, grow=grow, max_leaves=max_leaves)
    fitting = max_leaves // trees.shape.fan**depth  # subtrees
    if level.size <= fitting:
        return tree.targets(trees, level, depth, q, grow)
    if level.size == 1:
        values, largest_return = recurse(grow(trees, level, 1), depth - 1)
        return Targets(tree.best_mean(trees.shape, values), largest_return)

    size = max(n for n in range(1, max(fitting, 1) + 1) if level.size % n == 0)
    groups = jax.tree.map(lambda x: x.reshape(level.size // size, size, *x.shape[1:]), level)
    # A gradient grows each group again, so that it does not hold the whole tree either.
    subtrees = jax.checkpoint(lambda group: recurse(group, depth))
    values, largest_returns = lax.map(subtrees, groups)
    return Targets(values.reshape(level.size, -1), max_over_rows(largest_returns))
