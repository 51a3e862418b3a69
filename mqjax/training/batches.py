"""One step's training pairs in every lane, as functions of the weights."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool

from mqjax._xla.arrays import pick
from mqjax.features.batched.base import PerPair
from mqjax.lookahead.paths import Targets
from mqjax.q.base import Adder, LaneWeights
from mqjax.training.growing import Pairs
from mqjax.training.values import Valuer


class LaneBatch(NamedTuple):
    """`rules.base.Batch` for all lanes at once; `one_run` shows a rule one of them.

    A pair whose action the q-function masks as illegal teaches nothing, and is left out.
    """

    valuer: Valuer
    pairs: Pairs
    weights: LaneWeights  # before this step
    values: PerPair  # q(s, a) at those weights
    along_gradient: Adder
    masked: Bool[Array, "batch lanes"] | None

    @classmethod
    def at(cls, weights: LaneWeights, valuer: Valuer, pairs: Pairs) -> "LaneBatch":
        values, add = valuer.q.linearized(weights, pairs.code, pairs.actions)
        masked = valuer.q.masked(weights, pairs.code, values)
        masked = None if masked is None else pick(masked, pairs.actions)
        return cls(valuer, pairs, weights, _unless(masked, values), add, masked)

    def differentiable(self) -> "LaneBatch":
        return self._replace(valuer=self.valuer._replace(is_differentiated=True))

    def value(self, weights: LaneWeights) -> PerPair:
        return _unless(self.masked, self.valuer.taken(weights, self.pairs.code, self.pairs.actions))

    def search(self, weights: LaneWeights, clip: Array | None = None) -> Targets:
        return self.pairs.trees.targets(self.valuer, weights, clip)

    def target(self, weights: LaneWeights, clip: Array | None = None) -> PerPair:
        return self.search(weights, clip).values

    def add(self, weights: LaneWeights, amounts: PerPair) -> LaneWeights:
        return self.along_gradient(weights, _unless(self.masked, amounts) / len(amounts))

    def largest_return(self, found: PerPair | None) -> PerPair:
        """What the rule `found`, if it asked for targets, saves growing the trees again."""
        if found is not None:
            return found
        return self.pairs.trees.largest_return(self.valuer, self.weights)


def _unless(masked: Array | None, values: PerPair) -> PerPair:
    return values if masked is None else jnp.where(masked, 0, values)
