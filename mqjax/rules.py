"""How the weights move, given a batch of pairs and their targets."""

from collections.abc import Callable
from typing import Any, Protocol

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, PyTree

from mqjax import checks
from mqjax.features.base import Weights

Schedule = Callable[[Int[Array, ""]], ArrayLike]
PerPair = Float[Array, "batch lanes"]


class Batch(Protocol):
    """One step's pairs, as functions of whichever weights a rule wants to ask about."""

    def value(self, weights: Weights) -> PerPair:
        """q(s, a)."""

    def target(self, weights: Weights) -> PerPair:
        """τ_n(s, a)."""

    def add(self, weights: Weights, amounts: PerPair) -> Weights:
        """weights + the mean over the batch of amount · φ(s, a)."""


class Decaying(eqx.Module):
    """The step size α / (1 + t / steps). Unlike an optax schedule, its numbers are traced."""

    initial: Float[Array, ""]
    steps: Float[Array, ""]

    def __init__(self, initial: ArrayLike, steps: ArrayLike = 300) -> None:
        self.initial = _step_size(initial)
        self.steps = checks.scalar("decay_steps", steps, "(0, inf)", "Use a number such as 300.")

    def __call__(self, step: Int[Array, ""]) -> Float[Array, ""]:
        return self.initial / (1 + step / self.steps)


class QLearning(eqx.Module):
    """w ← w + α (δ φ(s, a) − η w), with δ = τ_n(s, a) − q(s, a).

    With η > 0 this is Regularized Q-learning (Lim and Lee, arXiv:2202.05404): every weight
    shrinks on every step, even where φ is zero.

    Args:
        learning_rate: α, as a number or a function of the step, such as an optax schedule.
        optimizer: a function from α to an optax optimiser, such as `optax.adam` itself. It is
            given η w − δ φ as the gradient. By default the step is the plain one above.
    """

    learning_rate: Float[Array, ""] | Schedule
    eta: Float[Array, ""] | None
    optimizer: Callable[[Array], Any] | None = eqx.field(static=True)

    def __init__(
        self,
        learning_rate: ArrayLike | Schedule,
        eta: ArrayLike = 0.0,
        optimizer: Callable[[Array], Any] | None = None,
    ) -> None:
        self.learning_rate = learning_rate if callable(learning_rate) else _step_size(learning_rate)
        self.eta = checks.scalar("eta", eta, "[0, inf)", "Use eta=0 for no regularization.")
        if optimizer is not None and not callable(optimizer):
            raise ValueError(
                f"optimizer={type(optimizer).__name__}(…) is not a function of the learning rate. "
                "Pass optax.adam, not optax.adam(0.001), and give the rate as learning_rate."
            )
        self.optimizer = optimizer

    def simplified(self) -> "QLearning":
        """Drop the decay if it is 0 in every run, so that a sparse update stays sparse."""
        if self.eta is None or checks.is_traced(self.eta) or np.any(self.eta):
            return self
        return eqx.tree_at(lambda rule: rule.eta, self, None)

    def init(self, weights: Weights) -> PyTree:
        if (optimizer := self.optimizer) is None:
            return None
        rates = self._rates(jnp.int32(0), weights)
        return jax.vmap(lambda rate, w: optimizer(rate).init(w), -1, -1)(rates, weights)

    def update(
        self, weights: Weights, state: PyTree, batch: Batch, step: Int[Array, ""]
    ) -> tuple[Weights, PyTree]:
        rates = self._rates(step, weights)
        errors = batch.target(weights) - batch.value(weights)
        if (optimizer := self.optimizer) is None:
            shrunk = weights if self.eta is None else weights - rates * self.eta * weights
            return batch.add(shrunk, rates * errors), state

        decay = jnp.zeros_like(weights) if self.eta is None else self.eta * weights
        update = jax.vmap(lambda rate, *rest: optimizer(rate).update(*rest), -1, -1)
        change, state = update(rates, batch.add(decay, -errors), state, weights)
        return weights + change, state

    def _rates(self, step: Int[Array, ""], weights: Weights) -> Float[Array, " lanes"]:
        rate = self.learning_rate(step) if callable(self.learning_rate) else self.learning_rate
        return jnp.broadcast_to(jnp.asarray(rate, weights.dtype), weights.shape[-1:])


def _step_size(value: ArrayLike) -> Float[Array, ""]:
    return checks.scalar("learning_rate", value, "[0, inf)", "Use a step size such as 0.01.")
