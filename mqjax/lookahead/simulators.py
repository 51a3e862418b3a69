"""What takes the steps of a tree: an environment, or a learned model."""

from functools import partial
from typing import NamedTuple, Protocol

import jax
from jaxtyping import Array, Bool, Int

from mqjax._xla.arrays import where
from mqjax._xla.draws import Stream
from mqjax.envs.base import Environment, State, simulate

Actions = Int[Array, "children #parents roots"]


class Outcome(NamedTuple):
    """A step from each node of a level to each of its children: [children, parents, roots]."""

    states: State
    reward: Array
    terminated: Array  # a flag, or a learned model's probability
    known: Bool[Array, "..."] | None = None  # false where a learned model has never seen the pair


class Simulator(Protocol):
    @property
    def has_gaps(self) -> bool:
        """Whether it may say that it does not know a pair. It then leaves the state as it was."""

    def step(self, streams: Stream | None, states: State, actions: Actions) -> Outcome: ...


class OfEnvironment(NamedTuple):
    env: Environment
    # The state in which an episode ends may be NaN. No value reads it, but a gradient would, so
    # for those the last live state is kept in its place.
    is_differentiated: bool = False

    @property
    def has_gaps(self) -> bool:
        return False

    def step(self, streams: Stream | None, states: State, actions: Actions) -> Outcome:
        shared = actions.shape[1] == 1
        for_roots = jax.vmap(partial(simulate, self.env))
        for_parents = jax.vmap(for_roots, (0, 0, None if shared else 0))
        # Children share their parent's state, so what no action changes is computed once.
        for_children = jax.vmap(for_parents, (0, None, 0))
        after, reward, ended = for_children(streams, states, actions[:, 0] if shared else actions)
        if self.is_differentiated:
            after = where(~ended, after, jax.tree.map(lambda x: x[None], states))
        return Outcome(after, reward, ended)
