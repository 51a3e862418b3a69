"""Jumanji's single-agent tasks."""

import copy
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from mqjax._util import checks
from mqjax._util.refusal import Refusal
from mqjax._util.spelling import choice
from mqjax._xla.tracing import outside_any_trace
from mqjax.envs.adapters.gymnax_programs import Observed
from mqjax.envs.adapters.jumanji_tasks import ADVICE, REFUSED, facts
from mqjax.envs.adapters.traced import Functions, Traced, Translation, example_key
from mqjax.envs.base import Observation, State, Transition

_MOST_ACTIONS = 2**16


class Jumanji(Traced):
    """A Jumanji task. Multi-discrete actions are numbered in row-major order.

    Args:
        env: the instance, unwrapped, as from `jumanji.make`.
        time_limit: by default its own, or else the most steps that an episode can take.
        observation: the field of Jumanji's observation that q sees, or a list of them for a
            dict. By default it sees the whole observation.
    """

    def __init__(
        self,
        env: Any,
        *,
        time_limit: int | None = None,
        observation: str | Sequence[str] | None = None,
    ) -> None:
        _check(env)
        count = math.prod(_action_shape(env))
        if time_limit is None:
            time_limit = getattr(env, "time_limit", None) or facts(env).longest(env)
        task = Translation(_translate, _unlimited(_trimmed(env)), _field_names(env, observation))
        super().__init__(task, count, time_limit)


def _check(env: Any) -> None:
    import jumanji
    from jumanji.wrappers import Wrapper

    checks.instance("env", env, jumanji.Environment, 'Jumanji(jumanji.make("Snake-v1")), say')
    name = type(env).__name__
    if isinstance(env, Wrapper):
        raise Refusal(
            f"env={name} is a wrapper, which may reset or batch the task. Pass env.unwrapped, or "
            "subclass that."
        )
    for kind in type(env).__mro__:
        if kind.__module__.startswith("jumanji.") and kind.__name__ in REFUSED:
            raise Refusal(f"env={name} {REFUSED[kind.__name__]}. {ADVICE}")
    if env.reward_spec.shape:
        raise Refusal(f"env={name} has a reward for each of several agents. {ADVICE}")


def _action_shape(env: Any) -> tuple[int, ...]:
    """The number of values of each part of an action."""
    name = type(env).__name__
    if not hasattr(env.action_spec, "num_values"):
        raise Refusal(
            f"env={name} has continuous actions, and Q-learning needs a finite set. Give it a "
            "DiscreteArray or a MultiDiscreteArray as its action_spec."
        )
    with outside_any_trace():
        shape = tuple(np.ravel(np.asarray(env.action_spec.num_values)).tolist())
    if math.prod(shape) > _MOST_ACTIONS:
        raise Refusal(
            f"env={name} has {math.prod(shape):,} joint actions, and q holds a value for each. "
            f"Use a smaller task, with at most {_MOST_ACTIONS:,}."
        )
    return shape


def _field_names(env: Any, given: Any) -> str | tuple[str, ...] | None:
    if given is None:
        return None
    with jax.enable_x64(False):
        seen = jax.eval_shape(env.reset, example_key())[1].observation
    names = getattr(seen, "_fields", None) or list(getattr(seen, "__dataclass_fields__", ()))
    if isinstance(given, list | tuple) and given:
        return tuple(choice("observation", name, names) for name in given)
    return choice("observation", given, names)


def _trimmed(env: Any) -> Any:
    """A copy without what no step reads, and would keep a snapshot from knowing it as built in."""
    from jumanji.environments.routing.pac_man.generator import AsciiGenerator

    env = copy.copy(env)
    for name in [name for name in vars(env) if name.endswith("viewer")]:
        delattr(env, name)  # it holds matplotlib's objects
    if type(getattr(env, "generator", None)) is AsciiGenerator:
        env.generator = copy.copy(env.generator)
        del env.generator.map_data, env.generator.reachable_spaces  # thousands of small lists
    return env


def _unlimited(env: Any) -> Any:
    """A copy that never runs out of time, which Jumanji reports as a termination."""
    env = copy.copy(env)
    if getattr(env, "time_limit", None):
        env.time_limit = 2**31 - 1
        if type(env).__module__.startswith("jumanji."):
            vars(env).pop("observation_spec", None)  # a cache, which may hold the old limit
    return env


def _translate(env: Any, fields: str | tuple[str, ...] | None) -> Functions:
    first, timestep = jax.eval_shape(env.reset, example_key())
    shape, spec = _action_shape(env), env.action_spec
    is_builtin = type(env).__module__.startswith("jumanji.")
    # A subclass may show anything, so its observation is stored.
    recompute = facts(env).observe if is_builtin else None
    has_key = hasattr(first, "key")

    def small(state: State, seen: Observation) -> State:
        # With its key, a state would tell a tree what the real episode is about to draw.
        state = _replaced(state, key=None) if has_key else state
        return state if recompute else Observed(state, seen)

    def own(state: State) -> State:
        # Jumanji assigns to the fields of the state that it is given.
        return jax.tree.map(lambda x: x, state if recompute else state.state)

    def reset(key: PRNGKeyArray) -> State:
        state, timestep = env.reset(key)
        return small(state, timestep.observation)

    def step(key: PRNGKeyArray, state: State, action: Array) -> Transition:
        if spec.shape:
            action = jnp.stack(jnp.unravel_index(action, shape)).reshape(spec.shape)
        state = _replaced(own(state), key=key) if has_key else own(state)
        after, timestep = env.step(state, action.astype(spec.dtype))
        terminated = timestep.last() & (timestep.discount == 0)  # a truncation keeps its discount
        return small(after, timestep.observation), timestep.reward, terminated

    def whole(state: State) -> Observation:
        if recompute is None:
            return state.observation
        return recompute(env, own(state), type(timestep.observation))

    def observe(state: State) -> Observation:
        seen = whole(state)
        if isinstance(fields, tuple):
            return {name: getattr(seen, name) for name in fields}
        return getattr(seen, fields) if fields else seen

    def legal_actions(state: State) -> Array:
        return whole(state).action_mask.ravel().astype(bool)

    draw = facts(env).picture if is_builtin else None
    picture: Callable[[State], Array] | None = draw and (lambda state: draw(whole(state)))
    has_masks = _has_masks(env, timestep.observation, shape)
    return Functions(reset, step, observe, legal_actions if has_masks else None, picture)


def _has_masks(env: Any, observation: Observation, shape: tuple[int, ...]) -> bool:
    mask = getattr(observation, "action_mask", None)
    if mask is not None and mask.shape not in (shape, (math.prod(shape),)):
        raise Refusal(
            f"env={type(env).__name__} has an action_mask of shape {list(mask.shape)}. Give it "
            f"shape {list(shape)}, with an entry for each joint action."
        )
    return mask is not None


def _replaced(state: State, **changes: Any) -> State:
    if isinstance(state, tuple):
        return state._replace(**changes)  # type: ignore[attr-defined]
    return dataclasses.replace(state, **changes)
