"""When the trees of a block's pairs grow. The draws are the same each way.

Full trees do not depend on the weights, so small ones all grow at once, outside the sequential
updates. Others grow when their turn comes, and depth-first if they have too many leaves.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from mqjax._xla import layout
from mqjax._xla.arrays import Slices, merge_axes
from mqjax._xla.draws import Stream
from mqjax.envs.base import State, first_state, if_random, step_size
from mqjax.envs.episodes import legal_over
from mqjax.envs.experience import Labelled
from mqjax.envs.reading import has_masks
from mqjax.features.batched.base import Actions, Code
from mqjax.lookahead import looped, search, tree
from mqjax.lookahead.nodes import Trees
from mqjax.lookahead.paths import Targets
from mqjax.lookahead.shape import Shape
from mqjax.lookahead.simulators import OfEnvironment, Simulator
from mqjax.models.base import Fit, OfModel
from mqjax.training.experiment import Experiment
from mqjax.training.roots import Roots
from mqjax.training.targets import EveryAction, Given, Grown, Planted
from mqjax.training.values import Valuer


class Pairs(NamedTuple):
    """One step's pairs, and what can be known of their targets without weights."""

    code: Code
    actions: Actions | None  # None stands for every action
    trees: Grown | Planted | EveryAction | Given
    illegal: Bool[Array, "*A batch lanes"] | None = None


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
        roots, experiment = ahead[position], self.experiment
        if isinstance(roots.states, Labelled):
            return self._given(roots.states, roots.actions)
        if experiment.learns_all:
            batch, depth = roots.actions.shape, experiment.lookahead.depth
            legal = legal_over(experiment.env, roots.states, batch)
            return Pairs(
                Valuer.of(experiment).encode(roots.states, batch),
                None,
                self.for_every_action(roots.states, roots.streams, batch, depth),
                None if legal is None else ~jnp.moveaxis(legal, -1, 0),
            )
        code, actions, planted = self._plant(roots)
        trees = planted.grown(Valuer.of(experiment)) if self._fits(roots) else planted
        return Pairs(code, actions, trees)

    def for_every_action(
        self, states: State, streams: Stream | None, batch: tuple[int, ...], depth: int
    ) -> EveryAction:
        """With a model, the states are observations."""
        experiment, world = self.experiment, self.experiment.world
        lookahead = experiment.lookahead.at_depth(depth)
        streams = streams if experiment.model is not None else if_random(world, streams)
        roots = search.roots_of_every_action(world, lookahead, states, streams, batch)
        nodes = lookahead.root_draws(world), world.num_actions, *batch
        return EveryAction(
            self._planted(lookahead.shape(world), roots, nodes, experiment.model is not None)
        )

    def _given(self, seen: Labelled, actions: Actions) -> Pairs:
        experiment = self.experiment
        unravel = lambda row, one: row.reshape(*actions.shape, *one.shape)  # noqa: E731
        observations = jax.tree.map(unravel, seen.observation, first_state(experiment.env)[1])
        code = Valuer.of(experiment).encode(observations, actions.shape, observed=True)
        targets = jnp.moveaxis(seen.targets, -1, 0) if experiment.learns_all else seen.targets
        illegal = targets == -jnp.inf if has_masks(experiment.env) else None
        given = Given(Targets(targets, seen.largest_return))
        return Pairs(code, None if experiment.learns_all else actions, given, illegal)

    def _fits(self, roots: Roots) -> bool:
        experiment, shape = self.experiment, self.experiment.shape
        if shape.prunes or experiment.learns_all or experiment.source.gives_targets:
            return False
        return roots.actions.size * shape.leaves <= self.max_leaves

    def _plant(self, roots: Roots) -> tuple[Code, Actions, Planted]:
        batch, here = (
            roots.actions.shape,
            roots.states.observation if roots.observed else roots.states,
        )
        states, actions, streams = merge_axes(roots, len(batch))
        flat = search.FirstSteps(streams, states, actions, None)
        code = Valuer.of(self.experiment).encode(here, batch, roots.observed)
        return (
            code,
            roots.actions,
            self._planted(self.experiment.shape, flat, batch, roots.observed),
        )

    def _planted(
        self, shape: Shape, roots: search.FirstSteps, batch: tuple[int, ...], observed: bool
    ) -> Planted:
        count, discount = len(roots.actions), jnp.broadcast_to(self.experiment.discount, batch)
        trees = Trees(shape, self._simulator(), roots.streams, discount.ravel())
        first = trees.first_level(roots.states, roots.actions, roots.stratum)
        grow, max_leaves = self._order(shape, count), max(self.max_leaves // count, 1)
        return Planted(trees, first, grow, batch, observed, max_leaves)

    def _simulator(self) -> Simulator:
        if (model := self.experiment.model) is not None:
            return OfModel(model, self.fit)
        return OfEnvironment(self.experiment.env, self.experiment.rule.differentiates_target)

    def _order(self, shape: Shape, roots: int) -> tree.Grow:
        if self.experiment.model is not None or shape.depth <= 2:
            return tree.grow
        is_long = layout.grows_in_a_loop(roots, *step_size(self.experiment.env))
        return looped.grow if is_long else tree.grow
