"""Choosing actions, and playing whole episodes side by side."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Bool, Float, Int

from mqjax._util import checks
from mqjax._util.refusal import Refusal
from mqjax._util.sums import Sum
from mqjax._xla.arrays import cast, largest, over, total, where
from mqjax._xla.draws import Stream, uniform
from mqjax._xla.hints import separately
from mqjax.envs.base import Environment, State, Transition, if_random, simulate


def greedy(
    q: Float[Array, "A *batch"], choice: Float[Array, "*batch"], explores: ArrayLike = False
) -> Int[Array, "*batch"]:
    """A uniform choice among the best actions, or among all when exploring or when q is NaN."""
    best = largest(q)
    allowed = [(explores | ~(value < best)).astype(q.dtype) for value in q]
    rank = jnp.floor(choice * total(allowed))
    passed = (rank >= count for count in accumulate(allowed[:-1]))
    return sum((flag.astype(jnp.int32) for flag in passed), jnp.zeros(rank.shape, jnp.int32))


def reset(env: Environment, streams: Stream, dtype: DTypeLike) -> State:
    return cast(over(streams.first.shape, env.reset, streams.keys()), dtype)


class ActingDraws(NamedTuple):
    """The random part of a step of ε-greedy play, which can be drawn before q is known."""

    explores: Bool[Array, "*batch"]
    choice: Float[Array, "*batch"]  # among the actions that are left
    noise: Stream | None  # for the environment
    restarts: State  # for an episode that ends

    @classmethod
    def at(
        cls, env: Environment, streams: Stream, steps: Array, epsilon: Array, dtype: DTypeLike
    ) -> "ActingDraws":
        choice, noise, restart = (streams.fork(part).fork(steps) for part in range(3))
        explores, among = uniform(choice.first, dtype) < epsilon, uniform(choice.second, dtype)
        return cls(explores, among, if_random(env, noise), reset(env, restart, dtype))


class Actors(NamedTuple):
    """Episodes under way. One that ends is followed by another."""

    states: State
    ages: Int[Array, "*batch"]
    returns: Sum

    @classmethod
    def starting_in(cls, states: State, batch: tuple[int, ...], dtype: DTypeLike) -> "Actors":
        return cls(states, jnp.zeros(batch, jnp.int32), Sum.starting_at(jnp.zeros(batch, dtype)))

    def move(
        self, env: Environment, q: Float[Array, "A *batch"], draws: ActingDraws, limit: int | None
    ) -> "Move":
        actions = separately(greedy, q, draws.choice, draws.explores)
        step: Any = partial(simulate, env)
        for _ in actions.shape:
            step = jax.vmap(step)
        states, rewards, ended = transition = step(draws.noise, self.states, actions)
        dtype = self.returns.total.dtype
        going_on = Actors(states, self.ages + 1, self.returns.plus(rewards.astype(dtype)))
        if limit is not None:
            ended |= going_on.ages >= limit
        fresh = Actors.starting_in(draws.restarts, actions.shape, dtype)
        return Move(
            where(ended, fresh, going_on), actions, transition, ended, going_on.returns.total
        )


class Move(NamedTuple):
    actors: Actors  # afterwards
    actions: Int[Array, "*batch"]
    transition: Transition
    ended: Bool[Array, "*batch"]  # by termination, or at the time limit
    returns: Float[Array, "*batch"]  # of the episodes so far


def episode_limit(env: Environment, time_limit: int | None) -> int | None:
    """`time_limit`, or else the environment's own."""
    if (limit := getattr(env, "time_limit", None) if time_limit is None else time_limit) is None:
        return None
    return checks.count("time_limit", limit, "Use the steps in an episode.", most=2**31 - 1)


def required_limit(env: Environment, time_limit: int | None) -> int:
    if (limit := episode_limit(env, time_limit)) is None:
        raise Refusal(
            "time_limit=None, and a greedy episode might never end. Set time_limit to evaluate."
        )
    return limit


def greedy_returns(
    env: Environment,
    values: Callable[[State, Stream], Float[Array, "A *batch"]],
    streams: Stream,
    time_limit: int,
    dtype: DTypeLike,
) -> Float[Array, "*batch"]:
    """The undiscounted return of one episode for each stream, acting greedily on `values`.

    Where those are NaN there is no greedy action, and so no return.
    """
    batch = streams.first.shape

    def step(now: tuple[Any, ...]) -> tuple[Any, ...]:
        age, states, alive, scores = now
        choice, noise, planning = (streams.fork(part).fork(age) for part in range(3))
        q = values(states, planning)
        actions = separately(greedy, q, uniform(choice.first, dtype))
        after, rewards, ended = over(batch, partial(simulate, env), noise, states, actions)
        rewards = jnp.where(jnp.isnan(largest(q)), jnp.nan, rewards.astype(dtype))
        scores = scores.plus(jnp.where(alive, rewards, 0))
        return age + 1, where(alive & ~ended, after, states), alive & ~ended, scores

    scores = Sum.starting_at(jnp.zeros(batch, dtype))
    start = reset(env, streams.fork(3), dtype), jnp.ones(batch, bool), scores
    return lax.while_loop(
        lambda now: (now[0] < time_limit) & now[2].any(), step, (jnp.int32(0), *start)
    )[-1].total
