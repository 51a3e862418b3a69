"""When the trees of a block's pairs grow. The draws are the same each way.

Full trees do not depend on the weights, so small ones all grow at once, outside the sequential
updates. Others grow when their turn comes, and depth-first if they have too many leaves.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from mqjax._xla import layout
from mqjax._xla.arrays import Slices, merge_axes
from mqjax._xla.hints import separately
from mqjax.envs.base import State, step_size
from mqjax.features.batched.base import Actions, Code, PerPair
from mqjax.lookahead import looped, search, tree
from mqjax.lookahead.nodes import Level, Trees
from mqjax.lookahead.paths import Paths, Targets
from mqjax.lookahead.shape import Shape
from mqjax.lookahead.simulators import OfEnvironment, Simulator
from mqjax.models.base import Fit, OfModel
from mqjax.q.base import LaneWeights
from mqjax.training.experiment import Experiment
from mqjax.training.roots import Roots
from mqjax.training.values import Valuer


class Grown(NamedTuple):
    """Full trees, of which only the leaves are left to value."""

    shape: Shape
    leaves: Code
    paths: Paths

    def targets(self, valuer: Valuer, weights: LaneWeights, clip: Array | None) -> Targets:
        q = valuer.values(weights, self.leaves, clip)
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
        def q(states: State, level: tuple[int, ...]) -> Array:
            states, nodes = _unflatten(states, self.batch), (level[0], *self.batch)
            code = valuer.encode(states, nodes, self.observed)
            return valuer.values(weights, code, clip).reshape(-1, *level)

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


class Pairs(NamedTuple):
    """One step's pairs, and what can be known of their targets without weights."""

    code: Code
    actions: Actions
    trees: Grown | Planted


Ahead = Slices | tuple[Slices, Slices]  # a block's roots, or its grown trees


class Grower(NamedTuple):
    experiment: Experiment
    fit: Fit  # of its model, if it has one
    max_leaves: int  # of all trees together

    def ahead(self, block: Roots) -> Ahead:
        """The work on a whole block."""
        if not (self._fits(block) and layout.grows_ahead(block.actions.shape[-1])):
            return Slices(block)
        code, actions, planted = self._plant(block)
        _, leaves, paths = planted.grown(Valuer.of(self.experiment))
        batch_axis = self.experiment.q.batched.batch_axis
        return Slices((code, leaves), batch_axis), Slices((actions, paths))

    def pairs(self, ahead: Ahead, position: Int[Array, ""]) -> Pairs:
        """The rest of it, for one step of the block."""
        if not isinstance(ahead, Slices):
            (code, leaves), (actions, paths) = (part[position] for part in ahead)
            return Pairs(code, actions, Grown(self.experiment.shape, leaves, paths))
        code, actions, planted = self._plant(roots := ahead[position])
        trees = planted.grown(Valuer.of(self.experiment)) if self._fits(roots) else planted
        return Pairs(code, actions, trees)

    def _fits(self, roots: Roots) -> bool:
        shape = self.experiment.shape
        return not shape.prunes and roots.actions.size * shape.leaves <= self.max_leaves

    def _plant(self, roots: Roots) -> tuple[Code, Actions, Planted]:
        experiment, batch, count = self.experiment, roots.actions.shape, roots.actions.size
        flat = merge_axes((*roots, jnp.broadcast_to(experiment.discount, batch)), len(batch))
        states, actions, streams, discount = flat
        trees = Trees(experiment.shape, self._simulator(), streams, discount)
        first, max_leaves = trees.first_level(states, actions), max(self.max_leaves // count, 1)
        here = roots.states.observation if roots.observed else roots.states
        code = Valuer.of(experiment).encode(here, batch, roots.observed)
        planted = Planted(trees, first, self._order(count), batch, roots.observed, max_leaves)
        return code, roots.actions, planted

    def _simulator(self) -> Simulator:
        if (model := self.experiment.model) is not None:
            return OfModel(model, self.fit)
        return OfEnvironment(self.experiment.env, self.experiment.rule.differentiates_target)

    def _order(self, roots: int) -> tree.Grow:
        experiment = self.experiment
        if experiment.model is not None or experiment.shape.depth <= 2:
            return tree.grow
        is_long = layout.grows_in_a_loop(roots, *step_size(experiment.env))
        return looped.grow if is_long else tree.grow


def _unflatten(nodes: Any, roots: tuple[int, ...]) -> Any:
    return jax.tree.map(lambda x: x.reshape(len(x), *roots, *x.shape[2:]), nodes)
