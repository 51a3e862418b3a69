"""The choice among the ways to visit a tree."""

from functools import partial

from jaxtyping import Array, Float, Int

from mqjax._xla.draws import Stream
from mqjax.envs.base import Environment, State, if_random
from mqjax.lookahead import beam, depth_first, tree
from mqjax.lookahead.nodes import ActionValues, Level, Stratum, Trees
from mqjax.lookahead.paths import Targets
from mqjax.lookahead.shape import Lookahead
from mqjax.lookahead.simulators import OfEnvironment
from mqjax.q.base import QFunction
from mqjax.q.calling import values_in


def targets(
    trees: Trees, first: Level, q: ActionValues, max_leaves: int, grow: tree.Grow = tree.grow
) -> Targets:
    """τ_n of each root, pruned if the shape says so, and with bounded memory."""
    shape = trees.shape
    if shape.beam is not None:
        found = beam.search(trees, first, q, shape.beam)
    else:
        grow = partial(beam.grow_best_actions, q=q) if shape.prunes else grow
        found = depth_first.targets(trees, first, shape.depth - 1, q, grow, max_leaves)
    return found._replace(values=found.values[0])


def targets_in(
    env: Environment,
    q: QFunction,
    lookahead: Lookahead,
    discount: Float[Array, ""],
    streams: Stream,
    states: State,
    actions: Int[Array, " roots"],
    max_leaves: int,
    stratum: Stratum = None,
) -> Float[Array, " roots"]:
    """`targets`, for an environment and any q."""
    trees = Trees(lookahead.shape(env), OfEnvironment(env), if_random(env, streams), discount)
    first = trees.first_level(states, actions, stratum)
    return targets(trees, first, partial(values_in, env, q), max_leaves).values
