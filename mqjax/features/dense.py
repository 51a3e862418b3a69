"""Features that are written out in full, such as a user's function."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mqjax._util import checks
from mqjax._util.refusal import Refusal
from mqjax._xla import traces
from mqjax._xla.packed import Packed
from mqjax.envs.adapters.gymnax import as_environment
from mqjax.envs.base import Environment, Observation, first_state
from mqjax.features.base import Features


class Dense(Features):
    """A subclass gives `size` and `__call__`, which returns φ of one observation as [K].

    If φ depends on the action too, it also gives `num_actions`, and returns [A, K].
    """


class Function(Dense):
    """Any function from one observation to a vector; with `of_action`, from it and an action."""

    function: Packed
    shape: tuple[int, ...] = eqx.field(static=True)

    def __init__(
        self, function: Callable[..., Any], env: Environment, *, of_action: bool = False
    ) -> None:
        env = as_environment(env)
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
