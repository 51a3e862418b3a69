"""The multilayer perceptron behind the built-in q-network and the learned model."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from mqjax._util.state_numbers import if_in_range, state_number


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
