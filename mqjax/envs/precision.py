"""An environment that was written for float32, in JAX's 64-bit mode."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray, PyTree

from mqjax._xla import reach, traces
from mqjax._xla.arrays import as_jax, cast
from mqjax._xla.programs import Program
from mqjax.envs.base import Environment, Observation, State, Transition
from mqjax.envs.reading import has_masks


class InFloat32(eqx.Module):
    """It computes as `env` does in 32-bit mode, and takes and returns floats of any width."""

    env: Any

    def __getattr__(self, name: str) -> Any:
        if name == "env" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.env, name)

    def reset(self, key: PRNGKeyArray) -> State:
        return self._call("reset", key)

    def step(self, key: PRNGKeyArray, state: State, action: Array) -> Transition:
        return self._call("step", key, state, action)

    def observe(self, state: State) -> Observation:
        return self._call("observe", state)

    @property
    def has_masks(self) -> bool:
        return has_masks(self.env)

    def legal_actions(self, state: State) -> Array:
        return self._call("legal_actions", state)

    def _call(self, method: str, *arguments: PyTree) -> Any:
        arrays, rest = eqx.partition(as_jax(self.env), eqx.is_array)

        def call(arrays: PyTree, *arguments: PyTree) -> PyTree:
            return jax.tree.map(jnp.asarray, getattr(eqx.combine(arrays, rest), method)(*arguments))

        with jax.enable_x64(False):
            program = Program(call, *jax.tree.map(_narrow_shape, (arrays, *arguments)))
        return cast(program.run(arrays, *arguments), jnp.result_type(float))


def for_present_mode(env: Environment) -> Any:
    """`env` itself, unless JAX is in 64-bit mode and the user's code cannot run in it."""
    if jax.enable_x64.value and reach.remembered(_mixes_widths, env):
        return InFloat32(env)
    return env


def _narrow_shape(array: Array) -> jax.ShapeDtypeStruct:
    dtype = jax.dtypes.canonicalize_dtype(array.dtype, allow_extended_dtype=True)
    return jax.ShapeDtypeStruct(array.shape, dtype)


def _mixes_widths(env: Environment) -> bool:
    """As `lax.cond` does with a float32 constant in one branch and the state in the other."""

    def play(env: Environment, key: PRNGKeyArray) -> Any:
        state = cast(jax.tree.map(jnp.asarray, env.reset(key)), "float64")
        return env.observe(state), env.step(key, state, jnp.int32(0))

    try:
        traces.trace(play, env, jax.eval_shape(jax.random.key, 0))
    except TypeError:  # if the cause is another, it is raised again in 32 bits
        return True
    return False
