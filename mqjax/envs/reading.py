"""What the trace of a user's environment shows about it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from mqjax._util.overrides import outranks
from mqjax._xla import jaxprs, reach, traces
from mqjax._xla.jaxprs import ClosedJaxpr, Equation

_DRAWS = frozenset({"random_bits", "random_gamma", "threefry2x32"})
_KEY, _STATE, _FORESEEN = (frozenset({source}) for source in ("key", "state", "foreseen"))
_NOTHING = frozenset[str]()

FORESEEN = (
    "env.step draws random numbers from its state and not from its key, so a tree sees what the "
    "real episode is about to draw. Draw from the key that env.step is given, and draw what is "
    "fixed for an episode in env.reset."
)


class Reading(NamedTuple):
    digest: str  # of all that it computes and declares, apart from the arrays among its leaves
    reads_key: bool
    is_foreseeable: bool  # whether a step's draws follow from its state
    has_loops: bool  # of unknown length, or Python's: from an ended state, they might never end
    never_ends: bool  # whether `terminated` is the constant false


def read(env: Any) -> Reading | None:
    """As its code stands now. None for a built-in environment, of which all this is known."""
    return reach.remembered(traced, env)


def takes_bits(env: Any) -> bool:
    """Whether `step_from_bits` stands for `step`: not once a subclass or wrapper replaces it."""
    return hasattr(env, "step_from_bits") and not outranks(env, "step", "step_from_bits")


def has_masks(env: Any) -> bool:
    """A class that may have `legal_actions` or not says which in `has_masks`."""
    if not (hasattr(type(env), "legal_actions") or hasattr(env, "legal_actions")):
        return False
    return getattr(env, "has_masks", True) or outranks(env, "legal_actions", "has_masks")


def traced(env: Any) -> Reading:
    """`read`, afresh, and for any environment."""
    key, bits, action = jax.eval_shape(lambda: (jax.random.key(0), jnp.uint32(0), jnp.int32(0)))
    reset, state = _method(env, "reset", key)
    observe, _ = _method(env, "observe", state)
    name, noise = ("step_from_bits", bits) if takes_bits(env) else ("step", key)
    step, _ = _method(env, name, noise, state, action)

    later = [_STATE] * (len(jax.tree.leaves(state)) + 1)  # with the action
    inputs = [*[_NOTHING] * (len(step.in_avals) - len(later) - 1), _KEY, *later]
    sources = _NOTHING.union(*jaxprs.interpret(step, inputs, _sources, lambda _: _NOTHING))
    programs = [reset, observe, step]
    if has_masks(env):
        programs.append(_method(env, "legal_actions", state)[0])
    return Reading(
        repr([*map(traces.digest, programs), *_declared(env)]),
        reads_key=sources >= _KEY,
        is_foreseeable=sources >= _FORESEEN,
        has_loops=any(
            traces.calls_back(x) or "while" in jaxprs.primitives(x.jaxpr) for x in programs[1:]
        ),
        never_ends=len(programs) == 3 and jaxprs.is_always_false(step, -1),
    )


def _declared(env: Any) -> list[Any]:
    """The members that shape a compiled program. `low` and `high` only reach it as features."""
    counts = (
        getattr(env, name, None) for name in ("num_actions", "num_states", "num_observations")
    )
    return [*(count and int(count) for count in counts), bool(getattr(env, "deterministic", False))]


def _method(env: Any, method: str, *arguments: Any) -> tuple[ClosedJaxpr, Any]:
    with traces.tracing(f"env.{method}"):
        return traces.trace(lambda env, *rest: getattr(env, method)(*rest), env, *arguments)


def _sources(equation: Equation, operands: list[frozenset[str]]) -> Sequence[frozenset[str]]:
    """What the results depend on. A draw that the state decides without the key is foreseen."""
    sources = _NOTHING.union(*operands)
    if _DRAWS & jaxprs.primitives_in(equation) and sources & (_KEY | _STATE) == _STATE:
        sources |= _FORESEEN
    return [sources] * len(equation.outvars)
