"""Features of which only a few are active at a time. Their length costs memory, but no time."""

import abc
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from mqjax._util import checks
from mqjax._xla.arrays import add_columns, columns, merge_axes, sum_over_rows
from mqjax._xla.backend import separately
from mqjax.envs.base import Observation
from mqjax.features.base import Amounts, Features, Weights

Active = tuple[Int[Array, "active *batch"], Float[Array, "active *batch"]]


class Sparse(Features):
    """A subclass gives `size` and `active`."""

    defined_by: ClassVar[str] = "active"

    @abc.abstractmethod
    def active(self, observation: Observation) -> Active:
        """A fixed number of indices into φ, and the values there. Repeated indices add up."""

    @property
    def batch_axis(self) -> int:
        return 1

    def products(self, num_actions: int) -> int:
        return 256 * num_actions  # a dozen lookups, each as slow as a vector of multiplications

    def __call__(self, observation: Observation) -> Float[Array, " K"]:
        indices, values = self._checked(checks.as_arrays(observation))
        return jnp.zeros(self.size, values.dtype).at[indices].add(values)

    def check_fits(self, observation: Observation, num_states: int | None) -> None:
        jax.eval_shape(self._checked, observation)

    def unpack(self, observation: Observation) -> Any:
        return self._checked(observation)

    def encode(self, unpacked: Any) -> Active:
        return separately(jax.tree.map, lambda x: jnp.moveaxis(x, -1, 0), unpacked)

    def values(self, weights: Weights, code: Active) -> Float[Array, "A *batch"]:
        indices, values = code
        terms = columns(weights, indices) * values.astype(weights.dtype)
        return sum_over_rows(terms.swapaxes(0, 1))

    def add(self, weights: Weights, code: Active, amounts: Amounts) -> Weights:
        indices, values = code
        changes = amounts[:, None] * values.astype(weights.dtype)
        lanes = indices.shape[-1]
        return add_columns(
            weights, merge_axes(indices, 2), changes.reshape(len(amounts), -1, lanes)
        )

    def _checked(self, observation: Observation) -> Active:
        indices, values = map(jnp.asarray, self.active(observation))
        checks.shape("the indices from features.active", indices, N=(indices.size,))
        checks.shape("the values from features.active", values, N=indices.shape)
        checks.indices("the indices from features.active", indices, self.size)
        # JAX would clamp an index that is out of range. This way the run shows as diverged.
        indices = indices.astype(jnp.promote_types(indices.dtype, jnp.int32))
        inside = (indices >= 0) & (indices < self.size)
        return jnp.where(inside, indices, 0).astype(jnp.int32), jnp.where(inside, values, jnp.nan)
