"""Maps of a state number. Few states are chosen among by selects, and many are looked up."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from mqjax._util.state_numbers import if_in_range, state_number
from mqjax._xla.arrays import FEW_ROWS, add_columns, columns, pick, total
from mqjax.features.batched.base import Amounts, Batched, Weights, spread

States = Int[Array, "*batch"]


class _OfStateNumbers(Batched):
    @property
    def is_wide(self) -> bool:
        return self.features.num_states > FEW_ROWS

    def unpack(self, observation: Int[Array, ""]) -> States:
        return state_number(observation)


class OneHot(_OfStateNumbers):
    def products(self, num_actions: int) -> int:
        return num_actions

    def values(self, weights: Weights, code: States) -> Float[Array, "A *batch"]:
        return if_in_range(code, self.features.num_states, _look_up(weights, code))

    def add(self, weights: Weights, code: States, amounts: Amounts) -> Weights:
        if self.is_wide:
            return add_columns(weights, code, amounts)
        visited = jnp.arange(self.features.num_states)[:, None, None] == code
        return weights + jnp.where(visited, amounts[:, None], 0).sum(2)


class Listed(_OfStateNumbers):
    def values(self, weights: Weights, code: States) -> Float[Array, "A *batch"]:
        table = jnp.asarray(self.features.table)
        # Work out q in every state, or only where it is asked for: whichever is less.
        if not self.is_wide or len(table) * weights.shape[-1] <= code.size:
            q = _look_up((table.swapaxes(0, 1)[..., None] * weights).sum(2), code)
        else:
            q = jnp.moveaxis((table[code] * weights.T[:, None]).sum(-1), -1, 0)
        return if_in_range(code, len(table), q)

    def add(self, weights: Weights, code: States, amounts: Amounts) -> Weights:
        table = jnp.asarray(self.features.table)
        if self.is_wide:
            return weights + (table[code] * jnp.moveaxis(amounts, 0, -1)[..., None]).sum((0, 2)).T
        by_action = zip(pick(table[..., None, None], code), amounts, strict=True)
        return weights + total(phi * amount for phi, amount in by_action).sum(1)


def _look_up(q: Float[Array, "A S lanes"], states: States) -> Float[Array, "A *batch"]:
    if q.shape[1] <= FEW_ROWS:
        return pick(spread(q.swapaxes(0, 1), states.ndim), states)
    return columns(q, states)
