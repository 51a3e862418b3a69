"""Where training pairs come from: a distribution, a fixed buffer, or play with replay."""

import abc
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, UInt32

from mqjax import checks
from mqjax.arrays import cast, largest, over, take, total, where
from mqjax.backend import Compiled, separately
from mqjax.categorical import Categorical
from mqjax.draws import Stream, below, uniform
from mqjax.envs.base import Environment, State, check_pairs, check_states, simulate

MAX_BUFFER, MAX_COLLECTED = 2**29, 10**7

Bits = UInt32[Array, "steps batch lanes"]
Pairs = tuple[State, Int[Array, "*batch"]]


class Source(eqx.Module):
    @abc.abstractmethod
    def check_fits(self, env: Environment) -> None: ...

    @abc.abstractmethod
    def sample(self, player: Any, bits: Bits, step: Int[Array, ""]) -> Pairs:
        """The pairs of the block that begins at `step`, one for each word of `bits`."""


class Distribution(Source):
    """Independent pairs of a finite problem, from probabilities μ of shape [S, A]."""

    probabilities: Float[Array, "S A"]
    _pairs: Categorical

    def __init__(self, probabilities: Any) -> None:
        table = checks.finite_array("distribution", probabilities)
        self.probabilities = checks.probabilities("distribution", table, table.ndim)
        self._pairs = Categorical(self.probabilities.reshape(1, -1))

    def check_fits(self, env: Environment) -> None:
        if not hasattr(env, "num_states"):
            raise ValueError(
                f"source=Distribution needs a finite problem, and {type(env).__name__} is not one. "
                "Use a Buffer or Replay."
            )
        checks.shape("distribution", self.probabilities, SA=(env.num_states, env.num_actions))

    def sample(self, player: None, bits: Bits, step: Int[Array, ""]) -> Pairs:
        pairs, actions = self._pairs.draw(bits), jnp.int32(self.probabilities.shape[1])
        return lax.div(pairs, actions), lax.rem(pairs, actions)


class Buffer(Source):
    """Uniform draws from a fixed list of pairs, as in Algorithm 1 of multi Q-learning's paper.

    `states` are the simulator's own, stacked on a leading axis. Each draw simulates afresh.
    """

    states: State
    actions: Int[Array, " pairs"]

    def __init__(self, states: State, actions: Any) -> None:
        self.states, self.actions = checks.as_arrays(states), checks.as_arrays(actions)
        if jnp.ndim(self.actions) != 1 or not len(self.actions):
            raise ValueError(
                f"actions has shape {list(jnp.shape(self.actions))}. "
                "Give one action for each state, and at least one pair."
            )

    @classmethod
    def from_distribution(
        cls, key: PRNGKeyArray, distribution: Distribution, size: int
    ) -> "Buffer":
        size = _buffer_size(size, MAX_COLLECTED)
        return cls(*_draw_pairs(Stream.from_keys(key), distribution, size))

    @classmethod
    def from_random_play(cls, key: PRNGKeyArray, env: Environment, size: int) -> "Buffer":
        """The first `size` pairs that a uniformly random policy visits."""
        source = Replay(_buffer_size(size, MAX_COLLECTED), epsilon=1.0)
        source.check_fits(env)
        with jax.enable_x64(False):  # the same pairs, whichever mode the caller is in
            return cls(*_random_play(Stream.from_keys(key[None]), env, source))

    def check_fits(self, env: Environment) -> None:
        check_pairs(env, self.states, self.actions)
        check_states("states", env, self.states, self.actions.shape)

    def sample(self, player: None, bits: Bits, step: Int[Array, ""]) -> Pairs:
        rows = below(bits, len(self.actions))
        return jax.tree.map(lambda x: jnp.asarray(x)[rows], (self.states, self.actions))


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
    score: Float[Array, " lanes"]
    ring: Pairs


class Luck(NamedTuple):
    """The random part of an acting step, drawn for a block at a time."""

    explores: Bool[Array, "*steps lanes"]
    choice: Float[Array, "*steps lanes"]
    noise: Stream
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
        self.capacity = _buffer_size(capacity)
        self.epsilon = epsilon if callable(epsilon) else Exploration(end=epsilon, steps=0)

    def check_fits(self, env: Environment) -> None:
        if (limit := getattr(env, "time_limit", None)) is not None:
            checks.count("time_limit", limit, "Use None for no limit.", most=2**31 - 1)

    def start(self, env: Environment, streams: Stream, block: int, dtype: DTypeLike) -> Player:
        """The ring has a block of spare slots, so a block never overwrites what it draws from."""
        forks = streams.fork(jnp.arange(1 + block)[:, None])
        pairs = _reset(env, forks.fork(0), dtype), below(forks.fork(1).first, env.num_actions)

        def ring(pairs: Array) -> Array:
            empty = jnp.zeros_like(pairs, shape=(self.capacity + block, *pairs.shape[1:]))
            return lax.dynamic_update_slice_in_dim(empty, pairs[1:], self.capacity, 0)

        state, lanes = jax.tree.map(lambda x: x[0], pairs[0]), streams.first.shape
        age, score = jnp.zeros(lanes, jnp.int32), jnp.zeros(lanes, dtype)
        return Player(state, age, score, jax.tree.map(ring, pairs))

    def sample(self, player: Player, bits: Bits, step: Int[Array, ""]) -> Pairs:
        filled = jnp.minimum(jnp.maximum(step, len(bits)), self.capacity)
        # Negative slots count from the ring's end.
        place = (step - 1) % len(player.ring[1]) - below(bits, filled), jnp.arange(bits.shape[-1])
        return jax.tree.map(lambda x: x.at[place].get(mode="promise_in_bounds"), player.ring)

    def luck(
        self, env: Environment, streams: Stream, steps: Int[Array, " steps"], dtype: DTypeLike
    ) -> Luck:
        choice, noise, restart = (streams.fork(part).fork(steps[:, None]) for part in range(3))
        epsilon = jax.vmap(self.epsilon)(steps).reshape(len(steps), -1)
        explores = uniform(choice.first, dtype) < epsilon
        return Luck(explores, uniform(choice.second, dtype), noise, _reset(env, restart, dtype))

    def play(
        self,
        env: Environment,
        player: Player,
        q: Float[Array, "A lanes"],
        luck: Luck,
        step: Int[Array, ""],
    ) -> tuple[Player, Bool[Array, " lanes"], Float[Array, " lanes"]]:
        """Take one step in every lane. Also return which episodes ended, and their returns."""
        action = separately(_epsilon_greedy, q, luck)
        state, reward, ended = jax.vmap(partial(simulate, env))(luck.noise, player.state, action)
        age, score = player.age + 1, player.score + reward.astype(player.score.dtype)
        if (limit := getattr(env, "time_limit", None)) is not None:
            ended |= age >= limit
        slot = lax.rem(step, jnp.int32(len(player.ring[1])))
        ring = jax.tree.map(
            lambda ring, x: lax.dynamic_update_index_in_dim(ring, x, slot, 0),
            player.ring,
            (player.state, action),
        )
        fresh = luck.restart, jnp.zeros_like(age), jnp.zeros_like(score)
        state, age, carried = where(ended, fresh, (state, age, score))
        return Player(state, age, carried, ring), ended, score


@Compiled
def _draw_pairs(stream: Stream, distribution: Distribution, size: int) -> Pairs:
    return distribution.sample(None, stream.fork(jnp.arange(size)).first, jnp.int32(0))


@Compiled
def _random_play(streams: Stream, env: Environment, source: Replay) -> Pairs:
    def play(step: Array, player: Player) -> Player:
        luck = take(source.luck(env, streams.fork(1), step[None], float), jnp.int32(0))
        return source.play(env, player, jnp.zeros((env.num_actions, 1)), luck, step)[0]

    player = source.start(env, streams.fork(0), 1, float)
    player = lax.fori_loop(jnp.int32(0), jnp.int32(source.capacity), play, player)
    return jax.tree.map(lambda x: x[: source.capacity, 0], player.ring)


def _buffer_size(size: int, most: int = MAX_BUFFER) -> int:
    fix = "Use the number of pairs to keep, such as a fifth of the steps."
    return checks.count("buffer_size", size, fix, most=most)


def _epsilon_greedy(q: Float[Array, "A lanes"], luck: Luck) -> Int[Array, " lanes"]:
    """A uniform choice among the best actions, or among all when exploring or when q is NaN."""
    best = largest(q)
    allowed = [(luck.explores | ~(value < best)).astype(q.dtype) for value in q]
    rank = jnp.floor(luck.choice * total(allowed))
    passed = (rank >= count for count in accumulate(allowed[:-1]))
    return sum((flag.astype(jnp.int32) for flag in passed), jnp.zeros(rank.shape, jnp.int32))


def _reset(env: Environment, streams: Stream, dtype: DTypeLike) -> State:
    return cast(over(streams.first.shape, env.reset, streams.keys()), dtype)
