"""The target of multi Q-learning (Carvalho, Santos and Melo, arXiv:2309.16819).

    τ_n(s, a) = r                                                 if the step terminates
              = r + γ max_a' q(s', a')                            if n = 1
              = r + γ max_a' mean of m draws of τ_{n-1}(s', a')   otherwise

`grow` is the way down this recursion, and `back_up` the way back. Only the second needs q, so
training can grow a tree before it knows the weights. Many trees grow side by side, and a level of
them is an array [nodes, roots].

The full tree is all here. `depth_first`, `looped` and `beam` visit its nodes in other orders.
"""

from collections.abc import Callable

from jaxtyping import Array, Float

from mqjax._xla.arrays import largest, pick, sum_over_rows
from mqjax._xla.hints import separately
from mqjax.lookahead.nodes import ActionValues, Level, Trees
from mqjax.lookahead.paths import Paths, Targets
from mqjax.lookahead.shape import Shape

Grow = Callable[[Trees, Level, int], Level]


def grow(trees: Trees, level: Level, depth: int) -> Level:
    """The nodes `depth` levels further down. Each node tries every action m times."""
    if depth == 0:
        return level
    return grow(trees, trees.children(level), depth - 1)


def back_up(shape: Shape, leaves: Paths, q: Float[Array, "A leaves *roots"], depth: int) -> Array:
    """The values of the nodes `depth` levels above the leaves."""
    if depth == 0:
        return leaves.worth(q)  # the rewards on the way, and then max_a' q(s', a')
    return best_mean(shape, back_up(shape, leaves, q, depth - 1))


def best_mean(shape: Shape, children: Float[Array, "nodes *roots"]) -> Array:
    """For each parent, the max over actions of the mean over draws."""
    sets = children.reshape(shape.sets, shape.draws, shape.actions, -1, *children.shape[1:])
    means = [sum_over_rows(draws) / shape.draws for draws in sets]
    if shape.double:  # one set of draws chooses the action, and the other values it
        return separately(lambda: pick(means[1], means[0].argmax(0)))
    return separately(largest, means[0])


def targets(trees: Trees, level: Level, depth: int, q: ActionValues, grow: Grow = grow) -> Targets:
    """Of each node of a level. From `Trees.first_level`, with a depth of n − 1, they are τ_n."""
    states, leaves, _ = grow(trees, level, depth)
    values = back_up(trees.shape, leaves, q(states, leaves), depth)
    return Targets(values, leaves.largest_return)
