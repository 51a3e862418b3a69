"""Double Q-learning: one set of weights picks the action at a leaf, and another values it."""

from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp

from mqjax._util import trees
from mqjax._util.refusal import Refusal
from mqjax._xla.draws import Stream
from mqjax.rules.base import Batch, Proposal, Rule, Weights
from mqjax.rules.schedules import Step, checked_period, rate_at


class DoubleQ(Rule):
    """With a `target_period` it is Double DQN (van Hasselt, Guez and Silver, arXiv:1509.06461): w
    picks, and a copy of w that is taken that often values.

    Without one it is the original (van Hasselt, 2010). There are two estimates, and a coin says
    which of them picks and learns on each step. The run's weights are their mean, and the second
    weights half of their difference.
    """

    target_period: Any = eqx.field(kw_only=True, default=None)

    takes_eta: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.target_period is not None:
            self.target_period = checked_period(self.target_period)
        elif self.optimizer is not None:
            raise Refusal(
                "rule='double-q' with an optimizer needs a target_period, since its two estimates "
                "cannot share one optimiser's state. Use target_period=100, say."
            )

    def second_weights(self, weights: Weights) -> Weights:
        return trees.zeros_like(weights) if self.target_period is None else weights

    def propose(self, weights: Weights, second: Weights, batch: Batch, step: Step) -> Proposal:
        if self.target_period is not None:
            copy = trees.where(step % self.target_period == 0, weights, second)
            return Proposal(batch.target(copy, chooser=weights) - batch.value(weights), copy)

        # A hash of the step, since taking turns could keep time with the episodes.
        coin = Stream.from_seeds(step.astype(jnp.uint32)).fork(0).first & 1
        rate = rate_at(self.learning_rate, step, weights)
        sign = 2 * coin.astype(rate.dtype) - 1
        offset = trees.times(sign, second)
        learner, judge = trees.plus(weights, offset), trees.minus(weights, offset)
        halves = (batch.target(judge, chooser=learner) - batch.value(learner)) / 2
        return Proposal(halves, batch.add(second, sign * rate * halves))

    def needs_linear_q(self) -> bool:
        """The batch gives the gradient at the mean of the two estimates."""
        return self.target_period is None
