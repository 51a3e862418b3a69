"""Features that are written out in full, such as a user's function."""

from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mqjax._util import checks
from mqjax._util.refusal import Refusal
from mqjax._xla import traces
from mqjax._xla.backend import Packed, separately
from mqjax.envs.base import Environment, Observation, first_state
from mqjax.features.base import Amounts, Features, Weights, spread

_NARROW = 64  # features up to which the batch, not φ, is the axis to vectorise


class Dense(Features):
    """A subclass gives `size` and `__call__`, which returns φ of one observation as [K].

    If φ depends on the action too, it also gives `num_actions`, and returns [A, K].
    """

    defined_by: ClassVar[str] = "__call__"

    @property
    def is_wide(self) -> bool:
        return self.size > _NARROW

    @property
    def batch_axis(self) -> int:
        return 1 if self.is_wide else 2

    def check_fits(self, observation: Observation, num_states: int | None) -> None:
        phi = jax.eval_shape(lambda observation: jnp.asarray(self(observation)), observation)
        if self.num_actions is None:
            checks.shape("features(observation)", phi, K=(self.size,))
        else:
            checks.shape("features(observation)", phi, AK=(self.num_actions, self.size))

    def unpack(self, observation: Observation) -> Float[Array, "#A K"]:
        return jnp.atleast_2d(jnp.asarray(self(observation)))

    def encode(self, unpacked: Float[Array, "*batch #A K"]) -> Array:
        """As [A or 1, K, *batch], or if the map is wide, [A or 1, *batch, K]."""
        return separately(jnp.moveaxis, unpacked, (-2, -1), (0, self._axis))

    def values(self, weights: Weights, code: Array) -> Float[Array, "A *batch"]:
        rows = spread(weights.reshape(-1, self.size, weights.shape[-1]), code.ndim - 2)
        return (jnp.moveaxis(rows, 1, self._axis) * code.astype(rows.dtype)).sum(self._axis)

    def add(self, weights: Weights, code: Array, amounts: Amounts) -> Weights:
        terms = jnp.moveaxis(code.astype(weights.dtype), self._axis, 1) * amounts[:, None]
        return weights + terms.sum(2 if self.num_actions is None else (0, 2))

    @property
    def _axis(self) -> int:
        """Of the features, in a code."""
        return -1 if self.is_wide else 1


class Function(Dense):
    """Any function from one observation to a vector; with `of_action`, from it and an action."""

    function: Packed
    shape: tuple[int, ...] = eqx.field(static=True)

    def __init__(
        self, function: Callable[..., Any], env: Environment, *, of_action: bool = False
    ) -> None:
        self.function = Packed.of(checks.function("features", function))
        arguments = (first_state(env)[1], jnp.int32(0))[: 1 + of_action]
        with traces.tracing("the feature map"):
            phi = jax.eval_shape(lambda *given: jnp.asarray(function(*given)), *arguments)
        if len(phi.shape) != 1 or not phi.size:
            raise Refusal(
                f"the feature function returned shape {list(phi.shape)}. Return one vector."
            )
        self.shape = (env.num_actions,) * of_action + phi.shape

    @property
    def size(self) -> int:
        return self.shape[-1]

    @property
    def num_actions(self) -> int | None:
        return self.shape[0] if len(self.shape) == 2 else None

    def __call__(self, observation: Observation) -> Float[Array, "*A K"]:
        function = self.function.unpacked()
        if self.num_actions is None:
            return jnp.asarray(function(observation))
        of_action = jax.vmap(lambda action: jnp.asarray(function(observation, action)))
        return of_action(jnp.arange(self.num_actions))
