"""Whole episodes of a greedy policy: many for their returns, or one with all that happened."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from mqjax._util.sums import Sum
from mqjax._xla.arrays import largest, over, where
from mqjax._xla.draws import Stream, uniform
from mqjax._xla.hints import separately
from mqjax.envs.base import Environment, Observation, State, simulate
from mqjax.envs.episodes import greedy, legal_over, reset, without_illegal

Values = Callable[[State, Stream], Float[Array, "A *batch"]]


class Rollout(NamedTuple):
    """One episode. Step t takes `actions[t]` in `states[t]`, and is paid `rewards[t]`.

    Arrays are as long as the time limit, and those of states one longer. From `length` on, states
    repeat the last one, actions are -1 and rewards are 0.
    """

    states: State
    observations: Observation
    actions: Int[Array, " limit"]
    rewards: Float[Array, " limit"]
    length: Int[Array, ""]
    terminated: Bool[Array, ""]  # false if the time limit ended it


class _Step(NamedTuple):
    actions: Int[Array, "*batch"]
    states: State
    rewards: Float[Array, "*batch"]
    ended: Bool[Array, "*batch"]


class GreedyPlay(NamedTuple):
    """An episode for each stream. Where `values` are NaN no action is best, and rewards are NaN."""

    env: Environment
    values: Values
    streams: Stream
    time_limit: Any
    dtype: DTypeLike

    def returns(self) -> Float[Array, "*batch"]:
        """Undiscounted."""

        def play_on(now: tuple[Any, ...]) -> tuple[Any, ...]:
            age, states, alive, returns = now
            _, after, rewards, ended = self._step(age, states)
            returns, alive = returns.plus(jnp.where(alive, rewards, 0)), alive & ~ended
            return age + 1, where(alive, after, states), alive, returns

        batch = self.streams.first.shape
        returns = Sum.starting_at(jnp.zeros(batch, self.dtype))
        start = jnp.int32(0), self._starts(), jnp.ones(batch, bool), returns
        goes_on = lambda now: (now[0] < self.time_limit) & now[2].any()  # noqa: E731
        return lax.while_loop(goes_on, play_on, start)[-1].total

    def rollout(self) -> Rollout:
        """For a batch of one stream."""
        limit = self.time_limit

        def play_on(now: Rollout) -> Rollout:
            age = now.length
            step = self._step(age, jax.tree.map(lambda x: x[age][None], now.states))
            return now._replace(
                states=jax.tree.map(
                    lambda x, new: x.at[age + 1].set(new[0]), now.states, step.states
                ),
                actions=now.actions.at[age].set(step.actions[0]),
                rewards=now.rewards.at[age].set(step.rewards[0]),
                length=age + 1,
                terminated=step.ended[0],
            )

        states = jax.tree.map(lambda x: jnp.repeat(x, limit + 1, 0), self._starts())
        actions, rewards = jnp.full(limit, -1, jnp.int32), jnp.zeros(limit, self.dtype)
        start = Rollout(states, None, actions, rewards, jnp.int32(0), jnp.array(False))
        end = lax.while_loop(lambda now: (now.length < limit) & ~now.terminated, play_on, start)
        states = jax.tree.map(
            lambda x: x[jnp.minimum(jnp.arange(limit + 1), end.length)], end.states
        )
        return end._replace(states=states, observations=jax.vmap(self.env.observe)(states))

    def _starts(self) -> State:
        return reset(self.env, self.streams.fork(3), self.dtype)

    def _step(self, age: Array, states: State) -> _Step:
        env, batch = self.env, self.streams.first.shape
        choice, noise, planning = (self.streams.fork(part).fork(age) for part in range(3))
        q, legal = self.values(states, planning), legal_over(env, states, batch)
        actions = separately(greedy, q, uniform(choice.first, self.dtype), False, legal)
        after, rewards, ended = over(batch, partial(simulate, env), noise, states, actions)
        is_blind = jnp.isnan(largest(without_illegal(q, legal)))
        return _Step(
            actions, after, jnp.where(is_blind, jnp.nan, rewards.astype(self.dtype)), ended
        )
