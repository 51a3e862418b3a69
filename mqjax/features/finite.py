"""Features for observations that are state numbers."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from mqjax._util import checks
from mqjax._util.refusal import Refusal
from mqjax._util.state_numbers import if_in_range, state_number
from mqjax._xla.arrays import FEW_ROWS, add_columns, columns, pick, total
from mqjax.features.base import Amounts, Features, Weights, spread
from mqjax.features.box import MAX_FEATURES

States = Int[Array, "*batch"]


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

    @property
    def is_wide(self) -> bool:
        return self.num_states > FEW_ROWS

    def products(self, num_actions: int) -> int:
        return num_actions

    def __call__(self, observation: Int[Array, ""]) -> Float[Array, " S"]:
        return jax.nn.one_hot(state_number(observation), self.num_states)

    def check_fits(self, observation: Any, num_states: int | None) -> None:
        _check_state_numbers(observation, num_states, self.num_states)

    def unpack(self, observation: Int[Array, ""]) -> States:
        return state_number(observation)

    def values(self, weights: Weights, code: States) -> Float[Array, "A *batch"]:
        return if_in_range(code, self.num_states, _look_up(weights, code))

    def add(self, weights: Weights, code: States, amounts: Amounts) -> Weights:
        if self.is_wide:
            return add_columns(weights, code, amounts)
        visited = jnp.arange(self.num_states)[:, None, None] == code
        return weights + jnp.where(visited, amounts[:, None], 0).sum(2)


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
    def is_wide(self) -> bool:
        return len(self.table) > FEW_ROWS

    def __call__(self, observation: Int[Array, ""]) -> Float[Array, "A K"]:
        return jnp.asarray(self.table)[state_number(observation)]

    def check_fits(self, observation: Any, num_states: int | None) -> None:
        _check_state_numbers(observation, num_states, len(self.table))

    def unpack(self, observation: Int[Array, ""]) -> States:
        return state_number(observation)

    def values(self, weights: Weights, code: States) -> Float[Array, "A *batch"]:
        table = jnp.asarray(self.table)
        # Work out q in every state, or only where it is asked for: whichever is less.
        if not self.is_wide or len(table) * weights.shape[-1] <= code.size:
            q = _look_up((table.swapaxes(0, 1)[..., None] * weights).sum(2), code)
        else:
            q = jnp.moveaxis((table[code] * weights.T[:, None]).sum(-1), -1, 0)
        return if_in_range(code, len(table), q)

    def add(self, weights: Weights, code: States, amounts: Amounts) -> Weights:
        table = jnp.asarray(self.table)
        if self.is_wide:
            return weights + (table[code] * jnp.moveaxis(amounts, 0, -1)[..., None]).sum((0, 2)).T
        rows = pick(table[..., None, None], code)
        return weights + total(row * amount for row, amount in zip(rows, amounts, strict=True)).sum(
            1
        )


def _look_up(q: Float[Array, "A S lanes"], states: States) -> Float[Array, "A *batch"]:
    if q.shape[1] <= FEW_ROWS:
        return pick(spread(q.swapaxes(0, 1), states.ndim), states)
    return columns(q, states)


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
