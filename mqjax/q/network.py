"""A neural network in the place of a feature map: φ(s, a) is the gradient of q(s, a).

Its parameters are one flat vector, so rules, metrics and stored results treat it as any other.
"""

import math
from collections.abc import Callable
from functools import partial
from itertools import accumulate, pairwise
from operator import call
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from mqjax._util import checks
from mqjax._util.refusal import Refusal
from mqjax._xla.arrays import pick
from mqjax._xla.backend import Packed, separately
from mqjax._xla.draws import Stream
from mqjax._xla.products import written_out
from mqjax.envs.base import Observation
from mqjax.features.base import Actions, Adder, Amounts, Features, PerPair, Weights, per_action
from mqjax.q.mlp import MLP

_MASK = -1e6  # networks mark illegal actions with values such as -1e9 and -inf


class Inputs(eqx.Module):
    """Observations of any structure, as vectors after the batch axes."""

    flat: Float[Array, "*batch numbers"]
    unravel: Callable[[Array], Observation] = eqx.field(static=True)


class Network(Features):
    """A callable pytree, less its floating-point arrays. `make` draws those anew for each run."""

    skeleton: Packed
    shapes: tuple[tuple[int, ...], ...] = eqx.field(static=True)
    make: Callable[[PRNGKeyArray], PyTree] | None = eqx.field(static=True)

    def __init__(self, network: PyTree, make: Callable[[Array], PyTree] | None = None) -> None:
        held = Packed.of(checks.function("network", network))
        self.shapes = tuple(x.shape for x in held.arrays if eqx.is_inexact_array(x))
        self.skeleton, self.make = eqx.filter(held, eqx.is_inexact_array, inverse=True), make
        if not self.size:
            raise Refusal(
                f"network={network!r} holds no weights. Use an equinox module, or "
                "jax.tree_util.Partial(model.apply, parameters)."
            )

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes))

    @property
    def is_wide(self) -> bool:
        return True

    def weight_shape(self, num_actions: int) -> tuple[int, ...]:
        return (self.size,)

    def products(self, num_actions: int) -> int:
        return self.size

    def __call__(self, observation: Observation) -> Array:
        raise Refusal("a network has no fixed features. Call its q instead.")

    def check_fits(self, observation: Observation, num_states: int | None) -> None:
        """Only the network itself can tell."""

    def with_weights(self, weights: Float[Array | np.ndarray, " K"]) -> PyTree:
        return self._assembled(self._parts(weights))

    def initial(self, weights: Weights, streams: Stream) -> Weights:
        if (make := self.make) is None:
            return weights
        drawn = jax.vmap(lambda key: weights_of(make(key)), out_axes=-1)(streams.keys())
        return drawn.astype(weights.dtype)

    def fixed(self) -> Self:
        return type(self)(self.with_weights(np.zeros(self.size)))

    def unpack(self, observation: Observation) -> Inputs:
        return Inputs(*ravel_pytree(observation))

    def values(self, weights: Weights, code: Inputs) -> Float[Array, "A *batch"]:
        return written_out(self._forward, code, separately(self._parts, weights.T))

    def add(self, weights: Weights, code: Inputs, amounts: Amounts) -> Weights:
        return weights + self.gradient(weights, code, amounts)

    def gradient(self, weights: Weights, code: Inputs, amounts: Amounts) -> Weights:
        return self._with_gradient(weights, code)[1](amounts)

    def masked(self, weights: Weights, code: Inputs, values: Array) -> Array | None:
        """A mask is hugely negative even at zero weights, where a value that has diverged is 0."""
        if isinstance(self.skeleton.unpacked(), MLP):
            return None

        def at_zero() -> Array:
            return self.values(jnp.zeros_like(weights), code) <= _MASK

        shape = jax.eval_shape(at_zero).shape
        return lax.cond((values <= _MASK).any(), at_zero, lambda: jnp.zeros(shape, bool))

    def users_work(self, weights: Float[Array, " K"], observation: Observation) -> PyTree:
        def values(weights: Array) -> Array:
            return jnp.asarray(self.with_weights(weights)(observation))

        q, backward = jax.vjp(values, weights)
        return q, backward(q), self.make and weights_of(self.make(jax.random.key(0)))

    def taken(self, weights: Weights, code: Inputs, action: Actions) -> tuple[PerPair, Adder]:
        q, gradient = self._with_gradient(weights, code)
        return separately(
            pick, q, action
        ), lambda base, amounts: base + gradient(per_action(amounts, action, len(q)))

    def _with_gradient(self, weights: Weights, code: Inputs) -> tuple[Array, Callable[..., Array]]:
        """By part, and joined afterwards: autodiff would pad each part to full length."""
        parts = separately(self._parts, weights.T)
        q, backward = written_out(partial(jax.vjp, partial(self._forward, code)), parts)

        def gradient(amounts: Amounts) -> Weights:
            (by_part,) = written_out(call, backward, amounts)
            return separately(jnp.concatenate, by_part, 1).T

        return q, gradient

    def _forward(self, code: Inputs, parts: list[Array]) -> Float[Array, "A *batch"]:
        def one_lane(parts: list[Array], inputs: Array) -> Array:
            network = self._assembled(parts)
            return jax.vmap(lambda flat: jnp.asarray(network(code.unravel(flat))))(inputs)

        *batch, numbers = code.flat.shape
        q = over_lanes(one_lane, parts, code.flat.reshape(-1, len(parts[0]), numbers))
        return jnp.moveaxis(q, 2, 0).reshape(-1, *batch).astype(parts[0].dtype)

    def _parts(self, weights: Any) -> list[Array]:
        ends = accumulate(map(math.prod, self.shapes), initial=0)
        return [weights[..., start:end] for start, end in pairwise(ends)]

    def _assembled(self, parts: list[Array]) -> PyTree:
        trained = map(lambda x, shape: x.reshape(x.shape[:-1] + shape), parts, self.shapes)
        arrays = [next(trained) if x is None else x for x in self.skeleton.arrays]
        return Packed(arrays, self.skeleton.rest).unpacked()


def weights_of(network: PyTree) -> Float[Array, " K"]:
    return ravel_pytree(eqx.filter(network, eqx.is_inexact_array))[0]


def over_lanes(
    function: Callable[..., Any], parameters: PyTree, inputs: PyTree, out_axis: int = 1
) -> Any:
    """Map over the first axis of `parameters` and the second of `inputs`.

    One lane is not mapped at all, since XLA is slower at a batch of one matrix product.
    """
    if len(jax.tree.leaves(parameters)[0]) > 1:
        return jax.vmap(function, (0, 1), out_axis)(parameters, inputs)
    only = jax.tree.map(lambda x: x[0], parameters), jax.tree.map(lambda x: x[:, 0], inputs)
    return jax.tree.map(lambda x: jnp.expand_dims(x, out_axis), function(*only))
