"""Q-functions: callables from one observation to its action values."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from mqjax import checks
from mqjax.envs.base import Environment, Observation, first_state
from mqjax.features import Features, Table


class LinearQ(eqx.Module):
    """q(s, a) = φ(s) · weights[a], or φ(s, a) · weights where the features take the action."""

    features: Features
    weights: Float[Array, "*A K"]

    def __init__(self, features: Features, weights: Any) -> None:
        if not isinstance(features, Features):
            raise ValueError(
                f"features={features!r} is not a feature map. Use one from mq.features; "
                "an array [S, A, K] goes in mq.features.Table."
            )
        self.features = features
        self.weights = (
            weights if eqx.is_inexact_array(weights) else checks.finite_array("weights", weights)
        )
        if self.weights.ndim != self._weight_axes or self.weights.shape[-1] != features.size:
            axes = "[K]" if features.takes_action else "[A, K], one row per action,"
            raise ValueError(
                f"weights has shape {list(self.weights.shape)}. "
                f"Give it shape {axes} with K = {features.size} features."
            )

    @classmethod
    def zeros(cls, features: Features, num_actions: int) -> "LinearQ":
        shape = (features.size,) if features.takes_action else (num_actions, features.size)
        return cls(features, np.zeros(shape))

    @property
    def num_actions(self) -> int:
        return (
            self.features.table.shape[1] if isinstance(self.features, Table) else len(self.weights)
        )

    @property
    def _weight_axes(self) -> int:
        return 1 if self.features.takes_action else 2

    def __call__(self, observation: Observation) -> Float[Array, "*runs A"]:
        """The action values; one row per run, if this q came from a batch of keys."""
        return _action_values(self, jnp.asarray(observation))

    def batched(self, unpacked: PyTree) -> Float[Array, "A *batch"]:
        """The action values of many unpacked observations, with the actions first."""
        weights = jnp.asarray(self.weights)[..., None]
        return self.features.values(weights, self.features.encode(unpacked))

    def check_fits(self, env: Environment) -> None:
        if self.weights.ndim != self._weight_axes:
            raise ValueError(
                f"q holds the weights of several runs, with shape {list(self.weights.shape)}. "
                "Take one with jax.tree.map(lambda x: x[0], q), or use jax.vmap."
            )
        if self.num_actions != env.num_actions:
            raise ValueError(
                f"q has {self.num_actions} actions, but the environment has {env.num_actions}. "
                "Give the weights, or the table of features, one row per action."
            )
        self.features.check_fits(first_state(env)[1], getattr(env, "num_states", None))


@jax.jit
def _action_values(q: LinearQ, observation: Array) -> Array:
    if q.weights.ndim > q._weight_axes:
        return jax.vmap(_action_values, (0, None))(q, observation)
    q.features.check_fits(observation, None)
    return q.batched(jax.vmap(q.features.unpack)(observation[None]))[:, 0]
