"""ε-greedy play, and replay of what it leaves behind."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Bool, Float, Int

from mqjax._util import checks
from mqjax._util.sums import Sum
from mqjax._xla.arrays import where
from mqjax._xla.backend import separately
from mqjax._xla.draws import Stream, below, uniform
from mqjax.envs.base import Environment, State, if_random, simulate
from mqjax.envs.episodes import greedy, reset
from mqjax.envs.experience import Experience, record, try_out
from mqjax.sources.base import Bits, Pairs, Source

MAX_BUFFER = 2**29


class Exploration(eqx.Module):
    """ε falls linearly from `start` to `end` over `steps` steps, and stays there."""

    start: Float[Array, ""]
    end: Float[Array, ""]
    steps: Float[Array, ""]

    def __init__(self, *, start: ArrayLike = 1.0, end: ArrayLike = 0.05, steps: ArrayLike) -> None:
        fix = "Use the probability of a random action."
        self.start = checks.scalar("epsilon_start", start, "[0, 1]", fix)
        self.end = checks.scalar("epsilon_end", end, "[0, 1]", fix)
        self.steps = checks.scalar("steps", steps, "[0, inf)", "Use the length of ε's fall.")

    def __call__(self, step: Int[Array, "..."]) -> Float[Array, "..."]:
        falling = self.start + (self.end - self.start) * (step / jnp.maximum(self.steps, 1))
        return jnp.where(step < self.steps, falling, self.end)


class Player(NamedTuple):
    """The episode under way in each lane, and the ring of pairs that it has left behind."""

    state: State
    age: Int[Array, " lanes"]
    score: Sum
    ring: Pairs


class Luck(NamedTuple):
    """The random part of an acting step, drawn for a block at a time."""

    explores: Bool[Array, "*steps lanes"]
    choice: Float[Array, "*steps lanes"]
    noise: Stream | None
    restart: State


class Replay(Source):
    """ε-greedy play, with uniform draws from the last `capacity` pairs played.

    A block of steps draws from the buffer as it stood when the block began. The first block,
    which has no past, draws from fresh start states with uniformly random actions.

    `epsilon` is an `Exploration`, a constant, or a function of the step.
    """

    capacity: int = eqx.field(static=True)
    epsilon: Callable[[Array], Any]

    def __init__(self, capacity: int, epsilon: Callable[[Array], ArrayLike] | float) -> None:
        self.capacity = checked_size(capacity)
        self.epsilon = epsilon if callable(epsilon) else Exploration(end=epsilon, steps=0)

    def start(
        self, env: Environment, streams: Stream, block: int, dtype: DTypeLike, records: bool = False
    ) -> Player:
        """The ring has a block of spare slots, so a block never overwrites what it draws from.

        It keeps the simulator's states, or with `records`, what was seen to happen.
        """
        forks = streams.fork(jnp.arange(1 + block)[:, None])
        states, actions = (
            reset(env, forks.fork(0), dtype),
            below(forks.fork(1).first, env.num_actions),
        )
        state, lanes = jax.tree.map(lambda x: x[0], states), streams.first.shape
        noise, states, actions = jax.tree.map(lambda x: x[1:], (forks.fork(2), states, actions))
        kept = try_out(env, noise, states, actions, dtype) if records else states

        def ring(pairs: Array) -> Array:
            empty = jnp.zeros_like(pairs, shape=(self.capacity + block, *pairs.shape[1:]))
            return lax.dynamic_update_slice_in_dim(empty, pairs, self.capacity, 0)

        age, score = jnp.zeros(lanes, jnp.int32), Sum.starting_at(jnp.zeros(lanes, dtype))
        return Player(state, age, score, jax.tree.map(ring, (kept, actions)))

    def played(self, player: Player, steps: Int[Array, " steps"]) -> Pairs:
        """What these steps, which are still in the ring, left in it."""
        return jax.tree.map(lambda x: x[steps % len(x)], player.ring)

    def sample(self, player: Player, bits: Bits, step: Int[Array, ""]) -> Pairs:
        return self.draw(player, bits, step, least=len(bits))

    def draw(self, player: Player, bits: Array, step: Int[Array, ""], least: int = 1) -> Pairs:
        """From the pairs before `step`, of which there are taken to be at `least` so many."""
        filled = jnp.minimum(jnp.maximum(step, least), self.capacity)
        # Negative slots count from the ring's end.
        place = (step - 1) % len(player.ring[1]) - below(bits, filled), jnp.arange(bits.shape[-1])
        return jax.tree.map(lambda x: x.at[place].get(mode="promise_in_bounds"), player.ring)

    def luck(
        self, env: Environment, streams: Stream, steps: Int[Array, " steps"], dtype: DTypeLike
    ) -> Luck:
        choice, noise, restart = (streams.fork(part).fork(steps[:, None]) for part in range(3))
        epsilon = jax.vmap(self.epsilon)(steps).reshape(len(steps), -1)
        explores = uniform(choice.first, dtype) < epsilon
        among, restarts = uniform(choice.second, dtype), reset(env, restart, dtype)
        return Luck(explores, among, if_random(env, noise), restarts)

    def play(
        self,
        env: Environment,
        player: Player,
        q: Float[Array, "A lanes"],
        luck: Luck,
        step: Int[Array, ""],
        time_limit: int | None,
    ) -> tuple[Player, Bool[Array, " lanes"], Float[Array, " lanes"]]:
        """Take one step in every lane. Also return which episodes ended, and their returns."""
        action = separately(greedy, q, luck.choice, luck.explores)
        transition = jax.vmap(partial(simulate, env))(luck.noise, player.state, action)
        (state, reward, ended), kept, dtype = transition, player.state, player.score.total.dtype
        if isinstance(player.ring[0], Experience):
            kept = jax.vmap(partial(record, env, dtype=dtype))(kept, transition)
        age, score = player.age + 1, player.score.plus(reward.astype(dtype))
        if time_limit is not None:
            ended |= age >= time_limit
        slot = lax.rem(step, jnp.int32(len(player.ring[1])))
        ring = jax.tree.map(
            lambda ring, x: lax.dynamic_update_index_in_dim(ring, x, slot, 0),
            player.ring,
            (kept, action),
        )
        fresh = luck.restart, *jax.tree.map(jnp.zeros_like, (age, score))
        state, age, carried = where(ended, fresh, (state, age, score))
        return Player(state, age, carried, ring), ended, score.total


def checked_size(size: int, most: int = MAX_BUFFER) -> int:
    fix = "Use the number of pairs to keep, such as a fifth of the steps."
    return checks.count("buffer_size", size, fix, most=most)
