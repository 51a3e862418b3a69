"""What a feature map provides: φ of one observation."""

import abc
from typing import TYPE_CHECKING, Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mqjax._util import checks
from mqjax.envs.base import Observation
from mqjax.features.batched.base import Batched
from mqjax.features.batched.dense import WrittenOut


class Features(eqx.Module):
    """A map φ of the observation, with weights [A, K], or of observation and action, with [K].

    A subclass gives `size` and `__call__`. If φ depends on the action, it also gives `num_actions`.
    """

    if TYPE_CHECKING:

        @property
        def size(self) -> int: ...

    else:
        size: eqx.AbstractVar[int]  # K, the length of φ: a field, an attribute or a property

    # Settings that suit this map, in place of those that a problem has for its own features.
    training_defaults: ClassVar[dict[str, Any]] = {}

    @classmethod
    def derived_defaults(cls, settings: dict[str, Any], env: Any) -> dict[str, Any]:
        """For those of its parameters whose default follows from other settings."""
        return {}

    @property
    def num_actions(self) -> int | None:
        """A, if φ depends on the action."""
        return None

    @abc.abstractmethod
    def __call__(self, observation: Observation) -> Float[Array, "*A K"]:
        """φ for one observation, written out."""

    def weight_shape(self, num_actions: int) -> tuple[int, ...]:
        return (num_actions, self.size) if self.num_actions is None else (self.size,)

    def check_fits(self, observation: Observation, num_states: int | None) -> None:
        """Refuse an environment by the shape of its observation or its number of states."""
        phi = jax.eval_shape(lambda observation: jnp.asarray(self(observation)), observation)
        if self.num_actions is None:
            checks.shape("features(observation)", phi, K=(self.size,))
        else:
            checks.shape("features(observation)", phi, AK=(self.num_actions, self.size))

    def batched(self) -> Batched:
        """How to compute q for many states. A map with structure can do so without forming φ."""
        return WrittenOut(self)
