"""Features of which only a few are active at a time. Their length costs memory, but no time."""

import abc

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mqjax._util import checks
from mqjax.envs.base import Observation
from mqjax.features.base import Features
from mqjax.features.batched.base import Batched
from mqjax.features.batched.sparse import Active, ByIndex


class Sparse(Features):
    """A subclass gives `size` and `active`."""

    @abc.abstractmethod
    def active(self, observation: Observation) -> Active:
        """A fixed number of indices into φ, and the values there. Repeated indices add up."""

    def __call__(self, observation: Observation) -> Float[Array, " K"]:
        indices, values = self.checked_active(checks.as_arrays(observation))
        return jnp.zeros(self.size, values.dtype).at[indices].add(values)

    def check_fits(self, observation: Observation, num_states: int | None) -> None:
        jax.eval_shape(self.checked_active, observation)

    def batched(self) -> Batched:
        return ByIndex(self)

    def checked_active(self, observation: Observation) -> Active:
        indices, values = map(jnp.asarray, self.active(observation))
        checks.shape("the indices from features.active", indices, N=(indices.size,))
        checks.shape("the values from features.active", values, N=indices.shape)
        checks.indices("the indices from features.active", indices, self.size)
        # JAX would clamp an index that is out of range. This way the run shows as diverged.
        indices = indices.astype(jnp.promote_types(indices.dtype, jnp.int32))
        inside = (indices >= 0) & (indices < self.size)
        return jnp.where(inside, indices, 0).astype(jnp.int32), jnp.where(inside, values, jnp.nan)
