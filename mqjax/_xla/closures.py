"""Plain functions as arguments of compiled code."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax.extend.core import Jaxpr, Literal, jaxprs_in_params
from jaxtyping import Array, PyTree

from mqjax._xla import reach
from mqjax._xla.packed import Packed, fingerprint


def as_argument(function: Callable[[PyTree], Any], example: Callable[[], PyTree]) -> Any:
    """`function` as it stands now, in a form by which `jit` finds what it compiled before."""
    packed = Packed.of(function)
    if packed.arrays and (snapshot := reach.apart_from_leaves(function)) is not None:
        return Parameterised(packed.arrays, _Code(snapshot, packed.rest))
    return Captured(function, example())


@dataclass(frozen=True)
class _Code:
    snapshot: Hashable
    rest: tuple[Any, ...] = field(compare=False)  # of `Packed`; it may hold a new lambda each time


@jax.tree_util.register_dataclass
@dataclass
class Parameterised:
    """A pytree, such as a network, that reads no arrays but its leaves. It needs no tracing."""

    arrays: list[Any]
    code: _Code = field(metadata={"static": True})

    def __call__(self, argument: PyTree) -> Any:
        return Packed(self.arrays, self.code.rest).unpacked()(argument)


@dataclass(frozen=True)
class _Program:
    text: str
    hidden: tuple[Any, ...]  # the constants that `text` does not show
    jaxpr: Jaxpr = field(compare=False)


class Captured(eqx.Module):
    """A function of one pytree to one array, as it stands now.

    `jit` caches on identity, so a function that closes over changing weights would silently keep
    the first ones, and each new lambda would compile again. A captured function is known by what
    it computes, and the arrays that it closes over become arguments.
    """

    constants: list[Any]
    program: _Program = eqx.field(static=True)

    def __init__(self, function: Callable[[PyTree], Any], example: PyTree) -> None:
        traced = jax.make_jaxpr(lambda argument: jax.numpy.asarray(function(argument)))(example)
        self.constants = list(map(_as_array, traced.consts))
        # JAX remembers how it converted a NumPy array for as long as the result lives, and would
        # miss `weights += change`. So keep only copies, and a program that takes them as arguments.
        evaluate = partial(jax.core.eval_jaxpr, traced.jaxpr)
        jaxpr = jax.make_jaxpr(evaluate)(self.constants, *jax.tree.leaves(example)).jaxpr
        self.program = _Program(
            str(jaxpr), tuple(map(fingerprint, _nested_constants(jaxpr))), jaxpr
        )

    def __call__(self, argument: PyTree) -> Array:
        operands = *self.constants, *jax.tree.leaves(argument)
        return jax.core.eval_jaxpr(self.program.jaxpr, (), *operands)[0]


def _as_array(constant: Any) -> Any:
    return constant if isinstance(constant, jax.Array) else np.array(constant)


def _nested_constants(jaxpr: Jaxpr) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        literals = (operand.val for operand in equation.invars if isinstance(operand, Literal))
        yield from (np.asarray(value) for value in literals if np.ndim(value))
        for parameter in jax.tree.leaves(equation.params):
            yield from map(_as_array, getattr(parameter, "consts", ()))
        for inner in jaxprs_in_params(equation.params):
            yield from _nested_constants(inner)
