"""Trees that q prunes as they grow."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from mqjax._xla.arrays import best_rows, max_over_rows
from mqjax._xla.hints import separately
from mqjax.envs.base import State
from mqjax.lookahead import tree
from mqjax.lookahead.nodes import ActionValues, Level, Trees
from mqjax.lookahead.paths import Paths, Targets


def grow_best_actions(trees: Trees, level: Level, depth: int, q: ActionValues) -> Level:
    """In a random environment, each node tries only the actions that q ranks highest."""
    fan, tried = trees.shape.fan, trees.shape.actions
    for _ in range(depth):
        best = best_rows(level.paths.masked(q(level.states, level.paths)), tried)
        level = trees.children(level, separately(jnp.tile, best, (fan // tried, 1, 1)))
    return level


class _Beam(NamedTuple):
    states: State
    paths: Paths
    best_ended: Float[Array, " roots"]  # of the paths that have ended, and so take no slot
    best_leaf: Float[Array, " roots"]  # of the latest level, before it was pruned
    largest_return: Float[Array, " roots"]


def search(trees: Trees, first: Level, q: ActionValues, width: int) -> Targets:
    """In a deterministic environment, each level keeps only its `width` best nodes."""
    shape, roots = trees.shape, jnp.arange(first.paths.shape[-1])
    numbers = jnp.zeros((width, 1), jnp.uint32)  # no step of such a tree draws anything

    def deepen(beam: _Beam, _: None) -> tuple[_Beam, None]:
        states, paths = trees.children(Level(beam.states, beam.paths, numbers))[:2]
        worth = separately(paths.worth, q(states, paths))
        best = best_rows(jnp.where(paths.goes_on, worth, -jnp.inf), width)
        ended = max_over_rows(jnp.where(paths.goes_on, -jnp.inf, worth))
        kept = separately(jax.tree.map, lambda x: x[best, roots], (states, paths))
        return _Beam(
            states=kept[0],
            paths=kept[1],
            best_ended=jnp.maximum(beam.best_ended, ended),
            best_leaf=max_over_rows(worth),
            largest_return=jnp.maximum(beam.largest_return, paths.largest_return),
        ), None

    states, paths = _filled(tree.grow(trees, first, shape.full_levels - 1), width)
    nothing = jnp.full_like(paths.returns[0], -jnp.inf)
    start = _Beam(states, paths, nothing, nothing, paths.largest_return)
    beam, _ = lax.scan(deepen, start, length=shape.depth - shape.full_levels)
    return Targets(jnp.maximum(beam.best_ended, beam.best_leaf)[None], beam.largest_return)


def _filled(level: Level, width: int) -> tuple[State, Paths]:
    """Up to the beam's width, with paths that have ended and are worth −∞."""
    slots = jnp.arange(width)
    states, paths = jax.tree.map(lambda x: x[slots % level.size], (level.states, level.paths))
    spare = slots[:, None] >= level.size
    returns = jnp.where(spare, -jnp.inf, paths.returns)
    return states, paths._replace(returns=returns, alive=paths.alive & ~spare)
