"""The multilayer perceptron behind the built-in q-network and the learned model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from mqjax._util import checks
from mqjax._util.refusal import Refusal
from mqjax._util.state_numbers import if_in_range, state_number
from mqjax.envs.base import Environment, count_observations, first_state
from mqjax.features.box import MAX_FEATURES, checked_box


class MLP(eqx.Module):
    """ReLU layers of the given `sizes`, from the input's to the output's.

    The input is flattened and mapped from `box` to [-1, 1], or is a state number if `one_hot`.
    """

    layers: list[tuple[Float[Array, "inputs outputs"], Float[Array, " outputs"]]]
    box: tuple[tuple[float, ...], tuple[float, ...]] | None = eqx.field(static=True)
    one_hot: bool = eqx.field(static=True)

    def __init__(
        self,
        key: PRNGKeyArray,
        sizes: Sequence[int],
        box: Sequence[Sequence[float]] | None = None,
        one_hot: bool = False,
    ) -> None:
        self.layers = []
        for index, shape in enumerate(pairwise(sizes)):
            # LeCun's variance. Drawn in float32, so that every dtype starts from the same weights.
            noise = jax.random.uniform(jax.random.fold_in(key, index), shape, jnp.float32, -1, 1)
            self.layers.append((noise * (3 / shape[0]) ** 0.5, jnp.zeros(shape[1], jnp.float32)))
        self.box = None if box is None else (tuple(box[0]), tuple(box[1]))
        self.one_hot = one_hot

    def __call__(self, observation: Array) -> Float[Array, " outputs"]:
        (weights, biases), *rest = self.layers
        # Left to itself, a GPU would round the operands to 10 bits.
        product = partial(jnp.matmul, precision=jax.default_matmul_precision.value or "highest")
        if self.one_hot:
            state = state_number(observation)
            x = if_in_range(state, len(weights), weights[state]) + biases
        else:
            x = jnp.concatenate(jax.tree.map(jnp.ravel, jax.tree.leaves(observation)))
            if self.box is not None:
                low, high = np.array(self.box, weights.dtype)
                x = (x - (low + high) / 2) * (2 / (high - low))
            x = product(x.astype(weights.dtype), weights) + biases
        for weights, biases in rest:
            x = product(jnp.where(x <= 0, 0, x), weights) + biases
        return x


@dataclass(frozen=True)
class MakeMLP:
    """Unlike a lambda, it equals another of the same shape, which saves a compilation."""

    sizes: tuple[int, ...]
    box: Any
    one_hot: bool

    @classmethod
    def suiting(
        cls, env: Environment, hidden_units: int, hidden_layers: int, low: Any, high: Any
    ) -> "MakeMLP":
        states, leaves = count_observations(env), jax.tree.leaves(first_state(env)[1])
        units = checks.count("hidden_units", hidden_units, "Use 64, say.")
        layers = checks.count("hidden_layers", hidden_layers, "Use 2, say.", least=0, most=64)
        sizes = (states or sum(leaf.size for leaf in leaves), *[units] * layers, env.num_actions)
        if (weights := sum(map(math.prod, pairwise(sizes)))) > MAX_FEATURES:
            raise Refusal(
                f"hidden_units={units} and hidden_layers={layers} make {weights:,} weights, past "
                f"the limit of {MAX_FEATURES:,}. Use a smaller network."
            )
        box = None if states or (low is None and high is None) else checked_box(low, high)
        if box is not None:
            checks.shape("low", box[0], D=sizes[:1])
        return cls(sizes, box, states is not None)

    def __call__(self, key: PRNGKeyArray) -> MLP:
        return MLP(key, self.sizes, self.box, self.one_hot)
