"""The forms that one step's trees take. Each gives their targets as a function of the weights."""

from typing import Any, NamedTuple

import jax
from jaxtyping import Array

from mqjax._xla.arrays import max_over_rows, merge_axes, sum_over_rows
from mqjax._xla.hints import separately
from mqjax.envs.base import State
from mqjax.features.batched.base import Code, PerPair
from mqjax.lookahead import search, tree
from mqjax.lookahead.nodes import Level, Trees
from mqjax.lookahead.paths import Paths, Targets
from mqjax.lookahead.shape import Shape
from mqjax.q.base import LaneWeights
from mqjax.training.values import Valuer, at_leaves


class Grown(NamedTuple):
    """Full trees, of which only the leaves are left to value."""

    shape: Shape
    leaves: Code
    paths: Paths

    def targets(self, valuer: Valuer, weights: LaneWeights, clip: Array | None) -> Targets:
        q = at_leaves(lambda w: valuer.values(w, self.leaves, clip), weights, self.paths)
        values = tree.back_up(self.shape, self.paths, q, self.shape.depth - 1)
        return Targets(values[0], self.paths.largest_return)

    def largest_return(self, valuer: Valuer, weights: LaneWeights) -> PerPair:
        return self.paths.largest_return


class Planted(NamedTuple):
    """Trees that grow each time that they are valued. Their roots are one flat vector."""

    trees: Trees
    first: Level
    grow: tree.Grow
    batch: tuple[int, ...]  # the shape of the roots before they were flattened
    observed: bool  # whether nodes hold observations, and not the simulator's states
    max_leaves: int  # of each tree

    def targets(self, valuer: Valuer, weights: LaneWeights, clip: Array | None) -> Targets:
        def q(states: State, paths: Paths) -> Array:
            states, nodes = _unflatten(states, self.batch), (paths.shape[0], *self.batch)
            code = valuer.encode(states, nodes, self.observed)
            values = lambda w: valuer.values(w, code, clip).reshape(-1, *paths.shape)  # noqa: E731
            return at_leaves(values, weights, paths)

        found = search.targets(self.trees, self.first, q, self.max_leaves, self.grow)
        return jax.tree.map(lambda x: x.reshape(self.batch), found)

    def largest_return(self, valuer: Valuer, weights: LaneWeights) -> PerPair:
        return self.targets(valuer, weights, None).largest_return

    def grown(self, valuer: Valuer) -> Grown:
        shape = self.trees.shape
        nodes = _unflatten(self.grow(self.trees, self.first, shape.depth - 1)[:2], self.batch)
        if len(self.batch) > 2:  # a block's steps go first, so each one's leaves lie together
            nodes = separately(jax.tree.map, lambda x: x.swapaxes(0, 1), nodes)
        states, paths = nodes
        return Grown(shape, valuer.encode(states, paths.shape, self.observed), paths)


class EveryAction(NamedTuple):
    """Trees for [draws, actions, *states], whose targets are the means over the draws."""

    planted: Planted

    def targets(self, valuer: Valuer, weights: LaneWeights, clip: Array | None) -> Targets:
        values, largest_return = self.planted.targets(valuer, weights, clip)
        return Targets(
            sum_over_rows(values) / len(values), max_over_rows(merge_axes(largest_return, 2))
        )

    def largest_return(self, valuer: Valuer, weights: LaneWeights) -> PerPair:
        return self.targets(valuer, weights, None).largest_return


class Given(NamedTuple):
    """Targets that the source has worked out already."""

    found: Targets

    def targets(self, valuer: Valuer, weights: LaneWeights, clip: Array | None) -> Targets:
        return self.found

    def largest_return(self, valuer: Valuer, weights: LaneWeights) -> PerPair:
        return self.found.largest_return


def _unflatten(nodes: Any, roots: tuple[int, ...]) -> Any:
    return jax.tree.map(lambda x: x.reshape(len(x), *roots, *x.shape[2:]), nodes)
