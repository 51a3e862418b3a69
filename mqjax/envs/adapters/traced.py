"""What the pgx and Jumanji adapters share: a library's task, traced once and then replayed."""

import copy
from collections.abc import Callable, Hashable
from functools import lru_cache
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from mqjax._util import checks
from mqjax._xla import jaxprs, traces
from mqjax._xla.draws import Stream, as_keys
from mqjax._xla.programs import Program
from mqjax._xla.reach import snapshot
from mqjax._xla.tracing import outside_any_trace
from mqjax.envs.adapters.widths import canonical, narrowed
from mqjax.envs.base import Observation, State, Transition, like

_CODE = type, FunctionType, ModuleType, type(jax.jit(abs))


class Functions(NamedTuple):
    """A task in mqjax's terms. The last two are None if it has no masks, or no board to draw."""

    reset: Any
    step: Any
    observe: Any
    legal_actions: Any
    picture: Any


class Translation:
    """A library's environment with the function that translates it, called with `options`.

    Unlike the library's own object it compares by value, so `jit` can cache it.
    """

    def __init__(self, translate: Callable[..., Functions], env: Any, *options: Hashable) -> None:
        self.translate, self.env, self.options = translate, copy.copy(env), options
        self._token = object()
        self._identity = translate, _by_value(self.env, ()), options
        self._hash = hash(self._identity)

    def programs(self) -> Functions:
        """Code that no snapshot covers is traced only once for each task, as tracing is slow."""
        present = snapshot(self.env)
        return _programs(self, present if isinstance(present, tuple) else self._token)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Translation) and self._identity == other._identity

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:  # hashes differ between processes
        return Translation, (self.translate, self.env, *self.options)

    def __repr__(self) -> str:
        return type(self.env).__name__


class Traced(eqx.Module):
    """It computes in 32 bits, as both libraries assume, and returns floats of the present mode."""

    task: Translation = eqx.field(static=True)
    num_actions: int = eqx.field(static=True)
    time_limit: int | None = eqx.field(static=True)
    _ignores_key: bool = eqx.field(static=True)
    _has_masks: bool = eqx.field(static=True)

    def __init__(
        self,
        task: Translation,
        num_actions: int,
        time_limit: int | None,
        *,
        wastes_draws: bool = False,
    ) -> None:
        """`wastes_draws` says that the step draws, but that no draw changes its results."""
        if time_limit is not None:
            time_limit = checks.count("time_limit", time_limit, "Use 1000, say.", most=2**31 - 1)
        self.task, self.num_actions, self.time_limit = task, num_actions, time_limit
        self._ignores_key = wastes_draws or not _draws(task.programs().step)
        self._has_masks = task.programs().legal_actions is not None

    # As members of the class, these two give way to a subclass's `step` or `legal_actions`.
    @property
    def deterministic(self) -> bool:
        return self._ignores_key

    @property
    def has_masks(self) -> bool:
        return self._has_masks

    def reset(self, key: PRNGKeyArray) -> State:
        return canonical(self.task.programs().reset.run(_threefry(key)))

    def step(self, key: PRNGKeyArray, state: State, action: Int[Array, ""]) -> Transition:
        state = jax.tree.map(jnp.asarray, state)
        after, reward, terminated = self.task.programs().step.run(_threefry(key), state, action)
        return jax.tree.map(like, state, after), reward.astype(float), terminated

    def observe(self, state: State) -> Observation:
        return canonical(self.task.programs().observe.run(state))

    def legal_actions(self, state: State) -> Bool[Array, " A"]:
        if not self.has_masks:
            return jnp.ones(self.num_actions, bool)
        return self.task.programs().legal_actions.run(state)

    @property
    def render(self) -> Callable[[State], np.ndarray]:
        """`render(state)` is the board as a 2-D array. A task with no board has no such member."""
        if (picture := self.task.programs().picture) is None:
            raise AttributeError(f"{self.task} has no board to render.")
        return lambda state: np.asarray(picture.run(state))


def example_key() -> jax.ShapeDtypeStruct:
    return jax.eval_shape(lambda: jax.random.key(0, impl="threefry2x32"))


def layers(grid: Array) -> Int[Array, "rows columns"]:
    """In each cell the number, from 1, of the last channel that is set; 0 if none is."""
    return jnp.max((grid != 0) * jnp.arange(1, grid.shape[-1] + 1), axis=-1)


@lru_cache(256)
def _programs(task: Translation, snapshot: Hashable) -> Functions:
    """Each of the task's functions as a `Program`. A new `snapshot` has them traced anew."""
    with jax.enable_x64(False):
        functions = task.translate(narrowed(task.env), *task.options)
        reset = Program(lambda key: canonical(functions.reset(key)), example_key())

        def step(key: PRNGKeyArray, state: State, action: Array) -> Transition:
            after, reward, terminated = functions.step(key, state, action)
            return jax.tree.map(like, state, after), jnp.reshape(reward, ()), terminated

        action = jax.ShapeDtypeStruct((), jnp.int32)
        readers = (function and Program(function, reset.shapes) for function in functions[2:])
        return Functions(reset, Program(step, example_key(), reset.shapes, action), *readers)


@lru_cache(256)
def _draws(step: Program) -> bool:
    """Whether the trace turns a key into numbers. Handing one through a branch does not."""
    with jax.enable_x64(False):
        action = jax.ShapeDtypeStruct((), jnp.int32)
        trace = jax.make_jaxpr(step.run)(example_key(), step.shapes[0], action)
    is_random = any(name.startswith("random_") for name in jaxprs.primitives(trace.jaxpr))
    reads_key = step.formulas("a key") != step.formulas("another")
    return traces.calls_back(trace) or (is_random and reads_key)


def _threefry(key: Any) -> PRNGKeyArray:
    return Stream.from_keys(as_keys(key)).keys()


def _by_value(value: Any, owners: tuple[int, ...]) -> Any:
    """Equal for objects of one class with equal attributes, however deeply they nest."""
    if id(value) in owners:
        return owners.index(id(value))
    inner = (*owners, id(value))
    if isinstance(value, np.ndarray | jax.Array):
        with outside_any_trace():
            is_key = jnp.issubdtype(value.dtype, jax.dtypes.prng_key)
            array = np.asarray(jax.random.key_data(value) if is_key else value)
        return array.dtype, array.shape, array.tobytes()
    if isinstance(value, dict):
        return frozenset((name, _by_value(item, inner)) for name, item in value.items())
    if isinstance(value, list | tuple):
        return type(value), *(_by_value(item, inner) for item in value)
    # A callable may hold more than its attributes show, as a partial or a bound method does.
    is_plain_object = type(value).__module__.partition(".")[0] not in ("builtins", "functools")
    if is_plain_object and hasattr(value, "__dict__") and not isinstance(value, _CODE):
        fields = dict(vars(value))
        if type(value).__module__ == "jumanji.specs":
            fields.pop("_constructor", None)  # a lambda of its own, which repeats the other fields
        return type(value), _by_value(fields, inner)
    return (type(value), value) if isinstance(value, Hashable) else id(value)
