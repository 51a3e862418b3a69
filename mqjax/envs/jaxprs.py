"""Other people's JAX code, read as a jaxpr: to speed it up, and to prove things about it."""

import re
from collections.abc import Callable, Sequence
from functools import reduce
from operator import and_
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jaxtyping import PyTree

from mqjax.backend import fingerprint
from mqjax.envs.trigonometry import sincos

# Up to here, selecting over a whole array beats a scatter, which also splits the kernel.
_FEW_ELEMENTS = 512


class Program:
    """`function`, traced once. It computes in the dtypes of that trace, in either JAX mode."""

    def __init__(self, function: Callable[..., Any], *examples: PyTree) -> None:
        self._jaxpr, self.shapes = jax.make_jaxpr(function, return_shape=True)(*examples)
        self._examples = examples
        self.run = jax.jit(self._run)

    def _run(self, *arguments: PyTree) -> PyTree:
        inputs = jax.tree.map(_converted, arguments, self._examples)
        results = self._interpret(jax.tree.leaves(inputs), lambda value: value, _compute)
        return jax.tree.unflatten(jax.tree.structure(self.shapes), results)

    def formulas(self, first: str = "") -> tuple[Any, ...]:
        """A digest of how each array of the result follows from the arguments.

        Arrays with equal digests are equal. `first` is a name for the first argument: an array
        ignores that argument if its digest is the same under two names.
        """
        names = [first, *map(str, range(1, len(self._jaxpr.in_avals)))]
        return tuple(self._interpret(names, lambda value: repr(fingerprint(value)), _digest))

    def _interpret(self, inputs: list[Any], constant: Callable, apply: Callable) -> list[Any]:
        def call(closed: core.ClosedJaxpr, arguments: Sequence[Any]) -> list[Any]:
            jaxpr = closed.jaxpr
            known = dict(zip(jaxpr.invars, arguments, strict=True))
            known.update(zip(jaxpr.constvars, map(constant, closed.consts), strict=True))

            def read(atom: Any) -> Any:
                is_literal = isinstance(atom, core.Literal)
                return (
                    constant(np.asarray(atom.val, atom.aval.dtype)) if is_literal else known[atom]
                )

            for equation in jaxpr.eqns:
                operands = list(map(read, equation.invars))
                is_jit = equation.primitive.name == "jit"
                inner = equation.params.get("jaxpr" if is_jit else "call_jaxpr")
                results = call(inner, operands) if inner else apply(equation, operands)
                known.update(zip(equation.outvars, results, strict=True))
            return list(map(read, jaxpr.outvars))

        return call(self._jaxpr, inputs)


def _converted(value: Any, example: Any) -> Any:
    return value if value.dtype == example.dtype else value.astype(example.dtype)


def _sets_one_of_few(equation: core.JaxprEqn) -> bool:
    avals: list[Any] = [atom.aval for atom in equation.invars]
    array, _, value = avals
    drops = equation.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    return drops and value.shape == () and array.size <= _FEW_ELEMENTS


def _compute(equation: core.JaxprEqn, operands: list[Any]) -> Sequence[Any]:
    """One operation, in a form that XLA vectorises if there is one."""
    primitive = equation.primitive
    if primitive.name in ("sin", "cos"):
        return [sincos(jnp.asarray(operands[0]))[primitive.name == "cos"]]
    if primitive.name == "scatter" and _sets_one_of_few(equation):
        array, place, value = operands
        axes = equation.params["dimension_numbers"].scatter_dims_to_operand_dims
        hits = (
            lax.broadcasted_iota(place.dtype, array.shape, axis) == place[i]
            for i, axis in enumerate(axes)
        )
        return [jnp.where(reduce(and_, hits, True), value, array)]
    results = primitive.bind(*operands, **equation.params)
    return results if primitive.multiple_results else [results]


def _digest(equation: core.JaxprEqn, operands: list[Any]) -> Sequence[Any]:
    if equation.primitive.name == "stop_gradient":
        return operands
    # Each trace makes its own function objects, and their text has their addresses.
    text = re.sub("0x[0-9a-f]+", "", f"{equation.primitive.name} {equation.params} {operands}")
    return [hash(f"{text} {index}") for index in range(len(equation.outvars))]
