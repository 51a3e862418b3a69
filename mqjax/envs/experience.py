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


def record(env: Environment, state: State, transition: Transition, dtype: DTypeLike) -> Experience:
    after, reward, terminated = transition
    legal = legal_in(env, after) if has_masks(env) else None
    before, after = cast((env.observe(state), env.observe(after)), dtype)
    after = where(terminated, before, after)  # the state in which an episode ends may be NaN
    return Experience(before, reward.astype(dtype), after, terminated, legal)


def try_out(
    env: Environment,
    streams: Stream,
    states: State,
    actions: Int[Array, "*batch"],
    dtype: DTypeLike,
) -> Experience:
    """Take each pair's step in the environment."""

    def one(stream: Stream, state: State, action: Array) -> Experience:
        return record(env, state, simulate(env, stream, state, action), dtype)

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
