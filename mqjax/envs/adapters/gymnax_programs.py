"""A gymnax environment with its parameters, as three programs: reset, step and observe."""

import copy
import dataclasses
import threading
import warnings
from collections.abc import Hashable
from functools import lru_cache
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, PyTree

from mqjax._xla.packed import fingerprint
from mqjax._xla.programs import Program
from mqjax._xla.reach import snapshot
from mqjax._xla.tracing import outside_any_trace
from mqjax.envs.base import Observation, State, like

# Catching warnings changes global state, and worker threads trace too.
_ONE_AT_A_TIME = threading.RLock()


class Observed(NamedTuple):
    """A gymnax state, with an observation that cannot be recomputed from it."""

    state: State
    observation: Observation


class Adapted:
    """What to adapt. Unlike gymnax's own objects it compares by value, so `jit` can cache it."""

    def __init__(self, env: Any, params: Any, grid: np.ndarray | None) -> None:
        self.env, self.params, self.grid = copy.copy(env), params, grid
        self._token = object()
        # The fields by name, since the parameters' class need not be a pytree.
        parts = vars(env), vars(params), grid
        self._identity = type(env), type(params), jax.tree.structure(parts), fingerprint(parts)

    def snapshot(self) -> Hashable:
        """Tracing is slow, so code that no snapshot covers is traced only once for each adapted."""
        present = snapshot(self.env, self.params)
        return present if isinstance(present, tuple) else self._token

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Adapted) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def __repr__(self) -> str:
        return f"{type(self.env).__name__}({self.params})"


class Programs(NamedTuple):
    reset: Program
    step: Program
    observe: Program


@lru_cache(256)
def programs(adapted: Adapted, x64: bool, snapshot: Hashable) -> Programs:
    """In 64 bits if `x64` and the environment's code allows it, and otherwise in 32.

    A new `snapshot` of that code has it traced anew.
    """
    if not x64:
        with jax.enable_x64(False):
            return _trace(adapted)
    try:
        # Code that assumes 32 bits fails on mixed dtypes, or is warned that it will.
        strict = warnings.catch_warnings(action="error", category=FutureWarning)
        with _ONE_AT_A_TIME, strict, jax.enable_x64(True):
            return _trace(adapted)
    except (TypeError, FutureWarning):
        return programs(adapted, False, snapshot)


def canonical(tree: PyTree) -> PyTree:
    """Strongly typed arrays, with the floats of the mode that JAX is in."""

    def convert(leaf: Any) -> Array:
        leaf = jnp.asarray(leaf)
        return leaf.astype(jnp.result_type(float) if eqx.is_inexact_array(leaf) else leaf.dtype)

    return jax.tree.map(convert, tree)


def _trace(adapted: Adapted) -> Programs:
    env, params = _narrowed(adapted.env), _narrowed(adapted.params)
    key = jax.eval_shape(lambda: jax.random.key(0, impl="threefry2x32"))
    action = jax.ShapeDtypeStruct((), jnp.result_type(int))
    state = jax.eval_shape(lambda key: canonical(env.reset_env(key, params)[1]), key)

    def advance(key: Array, state: State, action: Array) -> tuple[Any, ...]:
        chosen = action if adapted.grid is None else jnp.asarray(adapted.grid, float)[action]
        return env.step_env(key, state, chosen, params)[:4]

    def recompute(key: Array, state: State) -> Observation:
        return env.observe(key, state, None, params)

    def both_ways(key: Array, other: Array, state: State, action: Array) -> list[Any]:
        seen, states = zip(env.reset_env(key, params), advance(key, state, action)[:2], strict=True)
        return [seen, [recompute(other, state) for state in states]]

    try:
        formulas = Program(both_ways, key, key, state, action).formulas()
        keep = formulas != 2 * formulas[: len(formulas) // 2]  # the two halves differ
    except (NotImplementedError, TypeError):  # `observe` is missing, or needs the action
        keep = True

    def reset(key: Array) -> State:
        seen, state = env.reset_env(key, params)
        return canonical(Observed(state, seen) if keep else state)

    def step(key: Array, state: State, action: Array) -> tuple[State, Array, Array]:
        seen, after, reward, done = advance(key, state.state if keep else state, action)
        terminated = jnp.asarray(done, bool) & ~_only_out_of_time(env, after, params)
        after = jax.tree.map(like, state, Observed(after, seen) if keep else after)
        return after, jnp.reshape(reward, ()), terminated.reshape(())

    def observe(state: State) -> Observation:
        return state.observation if keep else recompute(jax.random.key(0), state)

    start = Program(reset, key)
    return Programs(start, Program(step, key, start.shapes, action), Program(observe, start.shapes))


def _narrowed(holder: Any) -> Any:
    """A copy that suits the present mode: what was made in 64-bit mode holds 64-bit tables."""
    result = copy.copy(holder)
    with outside_any_trace():
        for name, value in vars(holder).items():
            if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jnp.number):
                vars(result)[name] = jnp.asarray(np.asarray(value))
    return result


def _only_out_of_time(env: Any, state: State, params: Any) -> Bool[Array, ""]:
    """Environments written for older gymnax fold the time limit into `step_env`'s flag."""
    unlimited = dataclasses.replace(params, max_steps_in_episode=2**31 - 1)
    try:
        return env.is_truncated(state, params) & ~jnp.asarray(
            env.is_terminal(state, unlimited), bool
        )
    except NotImplementedError:
        return jnp.array(False)
