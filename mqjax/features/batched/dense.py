"""Any feature map, with φ written out in full."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from mqjax._xla.hints import separately
from mqjax.envs.base import Observation
from mqjax.features.batched.base import Amounts, Batched, Weights, spread

_NARROW = 64  # features up to which the batch, not φ, is the axis to vectorise


class WrittenOut(Batched):
    """A code is [A or 1, K, *batch], or if the map is wide, [A or 1, *batch, K]."""

    def __init__(self, features: Any) -> None:
        super().__init__(features)
        self.batch_axis, self._feature_axis = (1, -1) if self.is_wide else (2, 1)

    @property
    def is_wide(self) -> bool:
        return self.features.size > _NARROW

    def unpack(self, observation: Observation) -> Float[Array, "#A K"]:
        return jnp.atleast_2d(jnp.asarray(self.features(observation)))

    def encode(self, unpacked: Float[Array, "*batch #A K"]) -> Array:
        return separately(jnp.moveaxis, unpacked, (-2, -1), (0, self._feature_axis))

    def values(self, weights: Weights, code: Array) -> Float[Array, "A *batch"]:
        rows = spread(weights.reshape(-1, self.features.size, weights.shape[-1]), code.ndim - 2)
        rows = jnp.moveaxis(rows, 1, self._feature_axis)
        return (rows * code.astype(rows.dtype)).sum(self._feature_axis)

    def add(self, weights: Weights, code: Array, amounts: Amounts) -> Weights:
        terms = jnp.moveaxis(code.astype(weights.dtype), self._feature_axis, 1) * amounts[:, None]
        return weights + terms.sum(2 if self.features.num_actions is None else (0, 2))
