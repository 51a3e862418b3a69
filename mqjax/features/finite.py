"""Features for observations that are state numbers."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from mqjax._util import checks
from mqjax._util.refusal import Refusal
from mqjax._util.state_numbers import state_number
from mqjax.features.base import Features
from mqjax.features.batched.base import Batched
from mqjax.features.batched.finite import Listed, OneHot
from mqjax.features.box import MAX_FEATURES


class Tabular(Features):
    """One weight per state and action: φ(s) is one-hot, and the weights [A, S] are q itself."""

    num_states: int = eqx.field(static=True)

    def __init__(self, num_states: int) -> None:
        self.num_states = checks.count(
            "num_states", num_states, "Pass env.num_states.", most=MAX_FEATURES
        )

    @property
    def size(self) -> int:
        return self.num_states

    def __call__(self, observation: Int[Array, ""]) -> Float[Array, " S"]:
        return jax.nn.one_hot(state_number(observation), self.num_states)

    def check_fits(self, observation: Any, num_states: int | None) -> None:
        _check_state_numbers(observation, num_states, self.num_states)

    def batched(self) -> Batched:
        return OneHot(self)


class Table(Features):
    """Any features of state and action, listed in an array [S, A, K]. The weights are [K]."""

    table: Float[Array, "S A K"]

    def __init__(self, table: Any) -> None:
        self.table = checks.finite_array("features", table)
        if self.table.ndim != 3 or not self.table.size:
            raise Refusal(
                f"features has shape {list(self.table.shape)}. "
                "Give it shape [S, A, K]: state, action, feature."
            )

    @property
    def size(self) -> int:
        return self.table.shape[-1]

    @property
    def num_actions(self) -> int:
        return self.table.shape[-2]

    @property
    def num_states(self) -> int:
        return self.table.shape[-3]

    def __call__(self, observation: Int[Array, ""]) -> Float[Array, "A K"]:
        return jnp.asarray(self.table)[state_number(observation)]

    def check_fits(self, observation: Any, num_states: int | None) -> None:
        _check_state_numbers(observation, num_states, len(self.table))

    def batched(self) -> Batched:
        return Listed(self)


def _check_state_numbers(observation: Any, num_states: int | None, rows: int) -> None:
    if jnp.shape(observation) != () or not jnp.issubdtype(
        jnp.result_type(observation), jnp.integer
    ):
        raise Refusal(
            f"the observation has shape {list(jnp.shape(observation))} and dtype "
            f"{jnp.result_type(observation)}, but these features need a state number. "
            "Use Gaussian or Tile features for a vector of real numbers."
        )
    if num_states not in (None, rows):
        raise Refusal(
            f"features has {rows} states, but the environment has {num_states}. "
            "Give the features one row per state."
        )
