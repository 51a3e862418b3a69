"""Steps that were really taken, as observed. They stand in for a simulator."""

from typing import NamedTuple, NoReturn

import equinox as eqx
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from mqjax._util.refusal import Refusal
from mqjax._xla.arrays import cast, over, where
from mqjax._xla.draws import Stream
from mqjax.envs.base import Environment, Observation, State, Transition, legal_in, simulate
from mqjax.envs.reading import has_masks


class Experience(NamedTuple):
    """What an action, which is kept beside it, led to. It takes a state's place in a pair."""

    observation: Observation
    reward: Float[Array, "*batch"]
    after: Observation
    terminated: Bool[Array, "*batch"]
    legal: Bool[Array, "*batch A"] | None = None  # after the step, if some actions are not


class Labelled(NamedTuple):
    """An observation whose target is known already. It takes a state's place in a pair."""

    observation: Observation  # with each of its arrays as one vector
    targets: Float[Array, "*batch"]  # or with a last axis, one for each action; −∞ where illegal
    largest_return: Float[Array, "*batch"]  # in size, among the rewards that went into those


def stored_observation(env: Environment, state: State, dtype: DTypeLike) -> Observation:
    """An environment whose floats hold only flags or small integers names their `narrow_dtype`."""
    narrow = getattr(env, "narrow_dtype", None)
    return (
        env.observe(state).astype(narrow) if narrow is not None else _observation(env, state, dtype)
    )


def _observation(env: Environment, state: State, dtype: DTypeLike) -> Observation:
    return cast(env.observe(state), dtype)


def restored(env: Environment, observation: Observation) -> Observation:
    return observation if getattr(env, "narrow_dtype", None) is None else observation.astype(float)


def record(
    env: Environment,
    state: State,
    transition: Transition,
    dtype: DTypeLike,
    is_narrow: bool = False,
) -> Experience:
    after, reward, terminated = transition
    legal = legal_in(env, after) if has_masks(env) else None
    observe = stored_observation if is_narrow else _observation
    before, after = observe(env, state, dtype), observe(env, after, dtype)
    after = where(terminated, before, after)  # the state in which an episode ends may be NaN
    return Experience(before, reward.astype(dtype), after, terminated, legal)


def try_out(
    env: Environment,
    streams: Stream,
    states: State,
    actions: Int[Array, "*batch"],
    dtype: DTypeLike,
    is_narrow: bool = False,
) -> Experience:
    """Take each pair's step in the environment."""

    def one(stream: Stream, state: State, action: Array) -> Experience:
        return record(env, state, simulate(env, stream, state, action), dtype, is_narrow)

    return over(actions.shape, one, streams, states, actions)


class Unsimulated(eqx.Module):
    """The place of an environment that is known only from its logs: shapes, but no steps."""

    example: Observation
    num_actions: int = eqx.field(static=True)
    num_observations: int | None = eqx.field(static=True)
    low: tuple[float, ...] | None = eqx.field(static=True)
    high: tuple[float, ...] | None = eqx.field(static=True)

    def reset(self, key: PRNGKeyArray) -> Observation:
        return self.example

    def step(self, key: PRNGKeyArray, state: State, action: Array) -> Transition:
        self.refuse()

    def refuse(self) -> NoReturn:
        raise Refusal(
            "logged transitions have no simulator to play, evaluate or look ahead in. Name the "
            "problem that they came from, and give the file as data."
        )

    def observe(self, state: State) -> Observation:
        return state
