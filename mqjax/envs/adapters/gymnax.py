"""gymnax's environments, without their automatic reset."""

import copy
import reprlib
from collections.abc import Callable, Collection, Hashable
from functools import lru_cache
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray

from mqjax._util import checks
from mqjax._util.refusal import Refusal
from mqjax._xla.draws import Stream, as_keys
from mqjax._xla.tracing import is_tracing, outside_any_trace
from mqjax.envs.adapters.gymnax_programs import Adapted, Observed, Programs, Traced, programs
from mqjax.envs.adapters.widths import canonical
from mqjax.envs.base import Environment, Observation, State, Transition, check_interface, like

Range = tuple[float, ...]

DOWNLOADS = "MNISTBandit-bsuite downloads its data, so it is not supported. Use another task."

# These draw from their key, but under these parameters the draw changes no live state.
_DETERMINISTIC: dict[str, Callable[[Any], bool]] = {
    "Acrobot": lambda params: params.torque_noise_max == 0,
    "Catch": lambda params: True,
    "DeepSea": lambda params: params.deterministic,
}
# These leave their own observation spaces.
_STRAYS: dict[str, Callable[[Any], bool]] = {
    "BernoulliBandit": lambda params: params.max_steps_in_episode > params.t_max,
    "GaussianBandit": lambda params: True,
    "MemoryChain": lambda params: True,
    "MetaMaze": lambda params: True,
}


class Gymnax(eqx.Module):
    """A gymnax environment with its parameters.

    Args:
        env: the instance, unwrapped.
        params: its `EnvParams`; the defaults if left out. Fields that are being traced stay
            traced, and the others are compiled in as constants.
        actions: for continuous actions, the grid to choose from, with a row for each action.
        ranges: `(low, high)` for grid features to cover, in place of the observation space's.
        traced: more fields to hold as arrays, so that other values need no new compilation.

    `low` and `high` are None unless the observation is a vector with finite bounds that are not
    traced, and `num_observations` is None unless it is one integer.
    """

    adapted: Adapted = eqx.field(static=True)
    traced: Traced
    num_actions: int = eqx.field(static=True)
    deterministic: bool = eqx.field(static=True)
    low: Range | None = eqx.field(static=True)
    high: Range | None = eqx.field(static=True)
    num_observations: int | None = eqx.field(static=True)

    def __init__(
        self,
        env: Any,
        params: Any = None,
        *,
        actions: Any = None,
        ranges: tuple[Range, Range] | None = None,
        traced: Collection[str] = (),
    ) -> None:
        from gymnax.environments import spaces

        with outside_any_trace():
            params = _checked_params(env, params)
        self.traced = {
            name: checks.as_arrays(value)
            for name, value in vars(params).items()
            if name in traced or checks.is_traced(value)
        }
        # Spaces hold arrays, which can be read unless they follow from traced parameters.
        with jax.ensure_compile_time_eval():
            action_space, space = env.action_space(params), env.observation_space(params)
            grid = _grid(env.name, action_space, actions)
        self.adapted = Adapted(env, params, grid, self.traced)
        known = type(env).__name__ if type(env).__module__.startswith("gymnax.") else ""
        self.num_actions = _size(env, action_space) if grid is None else len(grid)
        if known == "Acrobot":  # its action space says 3 whatever the torques
            self.num_actions = len(params.available_torque)

        *_, observe, ignores_key = self._programs()
        self.deterministic = ignores_key or _holds(_DETERMINISTIC, known, params, unsure=False)
        is_vector = isinstance(space, spaces.Box) and observe.shapes.ndim == 1
        is_bounded = is_vector and not _holds(_STRAYS, known, params, unsure=True)
        bounds = _bounds(space, observe.shapes.size) if is_bounded else None
        self.low, self.high = [tuple(map(float, x)) for x in ranges or bounds or ()] or (None, None)
        is_index = isinstance(space, spaces.Discrete) and observe.shapes.ndim == 0
        self.num_observations = _size(env, space) if is_index else None

    @property
    def narrow_dtype(self) -> Any:
        """Which holds an observation exactly, if its code shows that: MinAtar's are flags."""
        return self._programs().observe.widened_from()

    @property
    def time_limit(self) -> Any:
        limit = self.traced.get("max_steps_in_episode", self.adapted.params.max_steps_in_episode)
        return limit if checks.is_traced(limit) else int(limit)

    def reset(self, key: PRNGKeyArray) -> State:
        return canonical(self._programs().reset.run(_threefry(key), self.traced))

    def step(self, key: PRNGKeyArray, state: State, action: Int[Array, ""]) -> Transition:
        state = jax.tree.map(jnp.asarray, state)
        after, reward, terminated = self._programs().step.run(
            _threefry(key), state, action, self.traced
        )
        return jax.tree.map(like, state, after), reward.astype(float), terminated

    def observe(self, state: State) -> Observation:
        dtype = jnp.result_type(jnp.int32 if self.num_observations else float)
        return jax.tree.map(
            lambda x: x.astype(dtype), self._programs().observe.run(state, self.traced)
        )

    def _programs(self) -> Programs:
        return programs(self.adapted, jax.enable_x64.value, self.adapted.snapshot())


def as_environment(env: Any) -> Environment:
    """What a public function was given: an environment, or gymnax's pair `(env, params)`."""
    if type(env) is tuple and len(env) == 2:
        if is_tracing():
            return Gymnax(*env)
        pair = Adapted(env[0], copy.copy(_checked_params(*env)), None, {})
        return _of_pair(pair, pair.snapshot(), jax.enable_x64.value)
    check_interface(env)
    return env


@lru_cache(64)  # since reading its spaces takes longer than a small batch of targets
def _of_pair(pair: Adapted, snapshot: Hashable, x64: bool) -> Gymnax:
    return Gymnax(pair.env, pair.params)


def as_states(env: Any, states: State, batch: tuple[int, ...], must_observe: bool = False) -> State:
    """Accept gymnax's own states also where ours carry an observation. No tree reads a root's."""
    if not isinstance(env, Gymnax) or isinstance(states, Observed):
        return states
    if not isinstance(own := env._programs().reset.shapes, Observed):
        return states
    if must_observe:
        raise Refusal(
            f"the observation of {env.adapted.env.name} does not follow from its state, so q "
            "cannot be asked about a state alone. Call q on the observation, or look ahead."
        )
    blank = jax.tree.map(lambda x: np.zeros(batch + x.shape, x.dtype), own.observation)
    return Observed(states, blank)


def _threefry(key: Any) -> PRNGKeyArray:
    return Stream.from_keys(as_keys(key)).keys()


def _holds(facts: dict[str, Callable[[Any], bool]], name: str, params: Any, unsure: bool) -> bool:
    """`unsure` is the answer where it depends on a traced parameter."""
    with jax.ensure_compile_time_eval():
        fact = name in facts and facts[name](params)
    return unsure if checks.is_traced(fact) else bool(fact)


def _size(env: Any, space: Any) -> int:
    if checks.is_traced(space.n):
        raise Refusal(
            f"the size of a space of {env.name} follows from a parameter that is traced. Give that "
            "one as a plain number: params.replace(name=value) inside your function."
        )
    return int(space.n)


def _checked_params(env: Any, params: Any) -> Any:
    from gymnax.environments import MNISTBandit, environment

    if not isinstance(env, environment.Environment) and hasattr(env, "_env"):
        raise Refusal(
            f"env={type(env).__name__} is a wrapper. The lookahead calls step_env, which wrappers "
            "leave unwrapped. Pass the environment inside it, or subclass that and change step_env."
        )
    example = "env, params = gymnax.make(name), then Gymnax(env, params)"
    checks.instance("env", env, environment.Environment, example)
    if isinstance(env, MNISTBandit):
        raise Refusal(DOWNLOADS)
    defaults = env.default_params
    if params is None:
        return defaults
    if not isinstance(params, type(defaults)):
        raise Refusal(
            f"params={reprlib.repr(params)} are not parameters of {env.name}. "
            "Use env.default_params.replace(...)."
        )
    return params


def _grid(name: str, space: Any, actions: Any) -> np.ndarray | None:
    """The continuous action that each integer stands for, if actions are continuous."""
    from gymnax.environments import spaces

    if isinstance(space, spaces.Discrete):
        if actions is not None:
            raise Refusal(f"actions={actions!r} has no use: {name} is discrete. Leave it out.")
        return None
    checks.instance(f"{name}.action_space", space, spaces.Box, "Discrete or Box actions")
    bounds = -1, 1
    if is_known := not checks.is_traced(space.low, space.high):
        bounds = space.low, space.high
    low, high = (np.broadcast_to(np.float32(x), space.shape) for x in bounds)
    rows = np.array([low, (low + high) / 2, high], float).round(6)
    fix = f"Give a grid such as actions={(rows.ravel() if low.size == 1 else rows).tolist()}."
    if actions is None:
        raise Refusal(f"{name} has continuous actions, and Q-learning needs a finite set. {fix}")
    grid = checks.finite_array("actions", actions)
    if grid.ndim == 1 and low.size == 1:
        grid = grid.reshape(-1, *low.shape)
    if not grid.size or not grid.ndim or grid.shape[1:] != low.shape:
        raise Refusal(f"actions={actions!r} is not rows of shape {list(low.shape)}. {fix}")
    if is_known and ((np.float32(grid) < low) | (np.float32(grid) > high)).any():
        raise Refusal(f"actions={actions!r} is outside the bounds of {name}'s actions. {fix}")
    return grid


def _bounds(space: Any, size: int) -> tuple[np.ndarray, np.ndarray] | None:
    if checks.is_traced(space.low, space.high):
        return None
    low, high = (np.broadcast_to(np.asarray(x, float), size) for x in (space.low, space.high))
    # gymnax writes "unbounded" as the largest float32.
    return (low, high) if ((low > -1e30) & (low < high) & (high < 1e30)).all() else None
