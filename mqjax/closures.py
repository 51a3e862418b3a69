"""Plain functions as arguments of compiled code.

`jit` caches on a function's identity, so a lambda that closes over changing weights would
silently keep the first ones. Capturing it afresh for each call makes those weights arguments.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax.extend.core import Jaxpr
from jaxtyping import Array, PyTree


@dataclass(frozen=True)
class _Program:
    """Equal to another if the same function traced to the same operations and literals."""

    identity: int
    text: str
    function: Callable[..., Any] = field(compare=False)  # keeps its identity from being reused
    jaxpr: Jaxpr = field(compare=False)


class Captured(eqx.Module):
    """A function of one pytree to one array, with the arrays that it closes over as leaves."""

    constants: list[Any]
    program: _Program = eqx.field(static=True)

    def __init__(self, function: Callable[[PyTree], Any], example: PyTree) -> None:
        traced = jax.make_jaxpr(lambda argument: jax.numpy.asarray(function(argument)))(example)
        self.constants = [c if isinstance(c, jax.Array) else np.asarray(c) for c in traced.consts]
        self.program = _Program(id(function), str(traced.jaxpr), function, traced.jaxpr)

    def __call__(self, argument: PyTree) -> Array:
        return jax.core.eval_jaxpr(self.program.jaxpr, self.constants, *jax.tree.leaves(argument))[
            0
        ]
