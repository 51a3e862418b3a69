"""A small convolutional network, for observations that hold a grid or an image."""

from dataclasses import dataclass
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from mqjax._util.refusal import Refusal
from mqjax.envs.base import Environment, Observation, first_state
from mqjax.q.mlp import MLP, Layer, Norm, activated, checked_sizes, drawn_layer, new_norm, product

_FILTERS = 16
_LARGEST_GRID = 32  # on a side. Beyond that it is an image, and takes a wider window with a stride


class CNN(eqx.Module):
    """One convolution of 16 filters and then an MLP, as in MinAtar's and PQN's networks.

    The grid is the observation's largest array [height, width, *channels]. Its other arrays join
    the convolution's output.
    """

    filters: Layer
    norm: Norm | None
    head: MLP

    def __init__(
        self, key: PRNGKeyArray, patch: int, sizes: tuple[int, ...], layer_norm: bool = False
    ) -> None:
        """`patch` is the numbers under one window, and `sizes` are the MLP's."""
        first, second = jax.random.split(key)
        self.filters = drawn_layer(first, (patch, _FILTERS), layer_norm)
        self.norm = new_norm(_FILTERS) if layer_norm else None
        self.head = MLP(second, sizes, layer_norm=layer_norm)

    def __call__(self, observation: Observation) -> Float[Array, " outputs"]:
        (weights, biases), (grid, others) = self.filters, split_off_grid(observation)
        x = product(_patches(grid).astype(weights.dtype), weights) + biases
        return self.head([activated(x, self.norm), *others])


@dataclass(frozen=True)
class MakeCNN:
    patch: int
    sizes: tuple[int, ...]
    layer_norm: bool

    @classmethod
    def suiting(
        cls, env: Environment, hidden_units: int, hidden_layers: int, layer_norm: bool
    ) -> "MakeCNN":
        grid, others = split_off_grid(observation := first_state(env)[1])
        if grid is None:
            raise Refusal(
                f"network='cnn' needs a grid of at least 3 × 3 in the observation, which has shape "
                f"{jax.tree.map(jnp.shape, observation)}. Use network='mlp'."
            )
        windows, patch = jax.eval_shape(_patches, grid).shape
        inputs = windows * _FILTERS + sum(x.size for x in others)
        sizes = checked_sizes(inputs, hidden_units, hidden_layers, env.num_actions)
        return cls(patch, sizes, layer_norm)

    def __call__(self, key: PRNGKeyArray) -> CNN:
        return CNN(key, self.patch, self.sizes, self.layer_norm)


def has_image(env: Environment) -> bool:
    """Whether its observation holds a grid with channels."""
    grid, _ = split_off_grid(first_state(env)[1])
    return grid is not None and grid.ndim == 3


def split_off_grid(observation: Observation) -> tuple[Any, list[Any]]:
    arrays = jax.tree.leaves(observation)
    grids = [i for i, x in enumerate(arrays) if x.ndim in (2, 3) and min(x.shape[:2]) >= 3]
    if not grids:
        return None, arrays
    return arrays.pop(max(grids, key=lambda i: arrays[i].size)), arrays


def _patches(grid: Array) -> Float[Array, "windows patch"]:
    """A convolution is a product with these. Inside a loop on CPU, XLA's own is far slower."""
    grid = jnp.atleast_3d(grid)
    window, stride = 3, 1
    if min(grid.shape[:2]) > _LARGEST_GRID:
        window, stride, grid = 8, 4, grid / 255 if grid.dtype == jnp.uint8 else grid
    height, width = (side - window + 1 for side in grid.shape[:2])
    offsets = [(i, j) for i in range(window) for j in range(window)]
    shifted = [grid[i : i + height : stride, j : j + width : stride] for i, j in offsets]
    return jnp.concatenate(shifted, -1).reshape(-1, len(offsets) * grid.shape[2])
