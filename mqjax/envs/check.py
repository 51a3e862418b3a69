"""What is wrong with an environment, in words that say how to fix it."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from mqjax._util import checks
from mqjax._util.refusal import Refusal
from mqjax._xla import reach, traces
from mqjax._xla.packed import fingerprint
from mqjax._xla.programs import Program
from mqjax._xla.tracing import is_tracing
from mqjax.envs.adapters.gymnax import as_environment
from mqjax.envs.base import check_interface, is_deterministic
from mqjax.envs.reading import FORESEEN, read, traced
from mqjax.envs.trials import NOT_DETERMINISTIC, play_twice, trial_faults

_PURE = "Take every random number from the key, keep counters in the state, and change nothing."
# Impurity shows as traces that differ. A coin that Python tosses needs several to show.
_TRACES = 8

_upheld: set[tuple[str, str]] = set()  # the environments whose `deterministic` has survived play


class _Report:
    """The faults so far, and whether any of them stops episodes from being played."""

    def __init__(self) -> None:
        self.faults: list[str] = []
        self.playable = True

    def stop(self, *faults: str) -> None:
        self.faults += faults
        self.playable &= not faults

    def attempt(self, check: Callable[..., Any], *arguments: Any) -> None:
        try:
            check(*arguments)
        except ValueError as error:
            self.stop(str(error))


def check_env(env: Any) -> None:
    """Raise one ValueError that lists what is wrong with `env`; return None if nothing is.

    It traces the code, then plays random episodes. Code that cannot be traced is not played,
    so fixing one fault may reveal another.
    """
    if isinstance(env, type):
        raise Refusal(f"env={env.__name__} is a class. Pass an instance: {env.__name__}().")
    env, report = as_environment(env) if type(env) is tuple else env, _Report()
    report.attempt(check_interface, env)
    if getattr(env, "time_limit", None) is not None:
        report.attempt(checks.count, "env.time_limit", env.time_limit, "Use None for no limit.")
    key, bits, action = jax.eval_shape(lambda: (jax.random.key(0), jnp.uint32(0), jnp.int32(0)))
    state = _traced(report, env, "reset", key)
    if state is not None:
        _traced(report, env, "observe", state)
        if (legal := _traced(report, env, "legal_actions", state)) is not None and report.playable:
            report.attempt(
                partial(checks.shape, A=(env.num_actions,)), "env.legal_actions(state)", legal
            )
        for name, noise in {"step": key, "step_from_bits": bits}.items():
            results = _traced(report, env, name, noise, state, action)
            if results is not None:
                report.stop(*(f"env.{name} {fault}" for fault in _result_faults(state, results)))
    if report.playable:
        report.faults += [FORESEEN] * traced(env).is_foreseeable
        report.faults += trial_faults(env)
    if report.faults:
        listed = "".join(f"\n- {fault}" for fault in report.faults)
        raise Refusal(f"env={type(env).__name__} is not a sound environment:{listed}")


def refuse_unsound(env: Any, *, looks_ahead: bool) -> None:
    """The part of `check_env` that every use runs: faults that are certain, and would be silent."""
    if (reading := read(env)) is None:
        return
    if looks_ahead and reading.is_foreseeable:
        raise Refusal(FORESEEN)
    if not reach.remembered(_traces_alike, env):
        check_env(env)
    # It may read its key only for what is never used, which play can tell.
    if reading.reads_key and is_deterministic(env) and not is_tracing():
        claim = reading.digest, traces.digest_of_arrays(env)
        if claim not in _upheld and play_twice(env)[0].differs.any():
            raise Refusal(NOT_DETERMINISTIC)
        _upheld.add(claim)


def _traces_alike(env: Any) -> bool:
    return traced(env) == read(env)


def _traced(report: _Report, env: Any, name: str, *examples: PyTree) -> PyTree:
    """The shapes that method `name` returns, or None if it is missing or cannot be traced."""
    if not hasattr(env, name):
        return None
    impurities: set[str] = set()
    # As in training, the environment's arrays are traced. The copy spares the caller's object.
    arrays, rest = eqx.partition(copy.copy(env), eqx.is_array)

    def call(arrays: PyTree, *arguments: PyTree) -> PyTree:
        env = eqx.combine(arrays, rest)
        watched = {"the state": arguments, "self": getattr(env, "__dict__", {})}
        before = {what: _snapshot(tree) for what, tree in watched.items()}
        results = getattr(env, name)(*arguments)
        changed = (what for what, tree in watched.items() if _snapshot(tree) != before[what])
        impurities.update(f"changes {what} in place" for what in changed)
        return jax.tree.map(jnp.asarray, results)

    try:
        # A new function each time, or JAX would reuse the first trace.
        programs = [Program(partial(call), arrays, *examples) for _ in range(_TRACES)]
        if not jax.tree.leaves(programs[0].shapes):
            report.stop(f"env.{name} returned no arrays. Return at least one, even a constant.")
            return None
        batch = jax.tree.map(lambda x: jax.ShapeDtypeStruct((2, *x.shape), x.dtype), examples)
        jax.eval_shape(lambda arrays, *rows: jax.vmap(partial(call, arrays))(*rows), arrays, *batch)
    except Exception as error:  # the user's code may raise anything
        report.stop(traces.untraceable(f"env.{name}", error))
        return None
    if len({program.formulas() for program in programs}) > 1:
        impurities.add("gives other results for the same arguments")
    if impurities:
        report.stop(f"env.{name} is impure: it {' and '.join(sorted(impurities))}. {_PURE}")
    return programs[0].shapes


def _snapshot(tree: PyTree) -> Any:
    """Something that changes when `tree` does. Plain objects count by identity."""
    return jax.tree.structure(tree), repr(fingerprint(tree))


def _result_faults(state: PyTree, results: Any) -> Iterator[str]:
    if not isinstance(results, tuple | list) or len(results) != 3:
        yield "did not return three values. Return (state, reward, terminated)."
        return
    after, reward, terminated = results
    for name, value in {"reward": reward, "terminated": terminated}.items():
        if getattr(value, "shape", None) != ():
            shape = jax.tree.map(jnp.shape, value)
            yield f"returned {name} of shape {shape}. Return a scalar."
    structures: Any = jax.tree.structure(state), jax.tree.structure(after)
    if structures[0] != structures[1]:
        yield (
            f"turned a state of structure {structures[0]} into {structures[1]}. "
            "Return the same fields as env.reset."
        )
        return
    fields = zip(jax.tree.leaves_with_path(state), jax.tree.leaves(after), strict=True)
    for (path, old), new in fields:
        turned = f"turned state{jax.tree_util.keystr(path)} of"
        if old.shape != new.shape:
            yield f"{turned} shape {list(old.shape)} into {list(new.shape)}. Keep the shape fixed."
        # A change of width alone is harmless: mqjax casts each state back.
        if _kind(new.dtype) != _kind(old.dtype):
            yield (
                f"{turned} dtype {old.dtype} into {new.dtype}. "
                "Keep the dtype that env.reset gives it, or change that: 0.0 instead of 0, say."
            )


def _kind(dtype: Any) -> int:
    return jnp.issubdtype(dtype, jnp.number) + jnp.issubdtype(dtype, jnp.inexact)
