"""gymnax's environments, without their automatic reset."""

import reprlib
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray

from mqjax._util import checks
from mqjax._util.refusal import Refusal
from mqjax._xla.draws import Stream, as_keys
from mqjax._xla.tracing import outside_any_trace
from mqjax.envs.adapters.gymnax_programs import Adapted, Programs, canonical, programs
from mqjax.envs.base import Observation, State, Transition, like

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
    """A gymnax environment with its parameters, which are compiled in as constants.

    Args:
        env: the instance, unwrapped.
        params: its `EnvParams`; the defaults if left out.
        actions: for continuous actions, the grid to choose from, with a row for each action.
        ranges: `(low, high)` for grid features to cover, in place of the observation space's.

    `low` and `high` are None unless the observation is a vector with finite bounds, and
    `num_observations` is None unless it is one integer.
    """

    adapted: Adapted = eqx.field(static=True)
    num_actions: int = eqx.field(static=True)
    time_limit: int | None = eqx.field(static=True)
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
    ) -> None:
        from gymnax.environments import spaces

        with outside_any_trace():  # spaces hold arrays, which must be readable
            params = _checked_params(env, params)
            grid = _grid(env.name, env.action_space(params), actions)
            space = env.observation_space(params)
            self.adapted = Adapted(env, params, grid)
            self.num_actions = int(env.action_space(params).n) if grid is None else len(grid)
        known = type(env).__name__ if type(env).__module__.startswith("gymnax.") else ""
        if known == "Acrobot":  # its action space says 3 whatever the torques
            self.num_actions = len(params.available_torque)
        self.time_limit = int(params.max_steps_in_episode)

        _, step, observe = self._programs()
        ignores_key = step.formulas("a key") == step.formulas("another")
        self.deterministic = ignores_key or _holds(_DETERMINISTIC, known, params)
        is_vector = isinstance(space, spaces.Box) and observe.shapes.ndim == 1
        is_bounded = is_vector and not _holds(_STRAYS, known, params)
        bounds = _bounds(space, observe.shapes.size) if is_bounded else None
        self.low, self.high = [tuple(map(float, x)) for x in ranges or bounds or ()] or (None, None)
        is_index = isinstance(space, spaces.Discrete) and observe.shapes.ndim == 0
        self.num_observations = int(space.n) if is_index else None

    def reset(self, key: PRNGKeyArray) -> State:
        return canonical(self._programs().reset.run(_threefry(key)))

    def step(self, key: PRNGKeyArray, state: State, action: Int[Array, ""]) -> Transition:
        state = jax.tree.map(jnp.asarray, state)
        after, reward, terminated = self._programs().step.run(_threefry(key), state, action)
        return jax.tree.map(like, state, after), reward.astype(float), terminated

    def observe(self, state: State) -> Observation:
        dtype = jnp.result_type(jnp.int32 if self.num_observations else float)
        return jax.tree.map(lambda x: x.astype(dtype), self._programs().observe.run(state))

    def _programs(self) -> Programs:
        return programs(self.adapted, jax.enable_x64.value, self.adapted.snapshot())


def _threefry(key: Any) -> PRNGKeyArray:
    return Stream.from_keys(as_keys(key)).keys()


def _holds(facts: dict[str, Callable[[Any], bool]], name: str, params: Any) -> bool:
    return name in facts and bool(facts[name](params))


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
    if not isinstance(params, type(defaults)) or checks.is_traced(params):
        raise Refusal(
            f"params={reprlib.repr(params)} are not fixed parameters of {env.name}. "
            "Use env.default_params.replace(...), with values that are not traced."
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
    low, high = (np.broadcast_to(np.float32(x), space.shape) for x in (space.low, space.high))
    rows = np.array([low, (low + high) / 2, high], float).round(6)
    fix = f"Give a grid such as actions={(rows.ravel() if low.size == 1 else rows).tolist()}."
    if actions is None:
        raise Refusal(f"{name} has continuous actions, and Q-learning needs a finite set. {fix}")
    grid = checks.finite_array("actions", actions)
    if grid.ndim == 1 and low.size == 1:
        grid = grid.reshape(-1, *low.shape)
    if not grid.size or not grid.ndim or grid.shape[1:] != low.shape:
        raise Refusal(f"actions={actions!r} is not rows of shape {list(low.shape)}. {fix}")
    if (np.float32(grid) < low).any() or (np.float32(grid) > high).any():
        raise Refusal(f"actions={actions!r} is outside the bounds of {name}'s actions. {fix}")
    return grid


def _bounds(space: Any, size: int) -> tuple[np.ndarray, np.ndarray] | None:
    low, high = (np.broadcast_to(np.asarray(x, float), size) for x in (space.low, space.high))
    # gymnax writes "unbounded" as the largest float32.
    return (low, high) if ((low > -1e30) & (low < high) & (high < 1e30)).all() else None
