"""The interface between the training loop and a rule."""

import abc
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, PyTree

from mqjax._util import checks
from mqjax._util.refusal import Refusal
from mqjax._util.sums import Sum
from mqjax.features.base import PerPair, Weights

Step = Int[Array, ""]
Rate = ArrayLike | Callable[[Step], ArrayLike]


class Batch(Protocol):
    """One step's pairs, as functions of whichever weights a rule wants to ask about."""

    def value(self, weights: Weights) -> PerPair:
        """q(s, a)."""

    def target(self, weights: Weights, clip: Array | None = None) -> PerPair:
        """τ_n(s, a), with q at the leaves kept within ±clip."""

    def add(self, weights: Weights, amounts: PerPair) -> Weights:
        """weights + the mean over the batch of amount · φ(s, a); a network's φ is its gradient."""


class Decaying(eqx.Module):
    """The step size α / (1 + t / steps). Unlike an optax schedule, its numbers are traced."""

    initial: Float[Array, ""]
    steps: Float[Array, ""]

    def __init__(self, initial: ArrayLike, steps: ArrayLike = 300) -> None:
        self.initial = checked_rate("learning_rate", initial)
        self.steps = checks.scalar("decay_steps", steps, "(0, inf)", "Use a number such as 300.")

    def __call__(self, step: Step) -> Float[Array, ""]:
        return self.initial / (1 + step / self.steps)


class Proposal(NamedTuple):
    """What a rule wants of one step: w ← w + α (errors · φ + correction − η w)."""

    errors: PerPair
    second: Weights | None = None  # the rule's second weights, after the step
    correction: Weights | None = None
    second_change: Weights | None = None  # to add to `second`, if it may be too small for float32


class Memory(NamedTuple):
    """What taking a step keeps for the next."""

    moments: PyTree = None  # an optimiser's state
    lost: Weights | None = None  # to rounding, of the weights' changes; see `sums`
    lost_of_second: Weights | None = None


class Rule(eqx.Module):
    """A rule says what it wants in `propose`, from old values only; `update` takes the step.

    Args:
        learning_rate: α, as a number or a function of the step, such as an optax schedule.
        eta: η. Every weight shrinks on every step, even where φ is zero.
        optimizer: a function from α to an optax optimiser, such as `optax.adam` itself. By
            default the step is the plain one.
    """

    learning_rate: Rate
    eta: Any = 0.0
    optimizer: Callable[[Array], Any] | None = eqx.field(static=True, default=None)

    differentiates_target: ClassVar[bool] = False  # whether `propose` takes gradients of the batch
    needs_linear: ClassVar[bool] = False  # a linear q, with |φ| ≤ 1
    takes_eta: ClassVar[bool] = True  # from the settings

    def __post_init__(self) -> None:
        self.learning_rate = checked_rate("learning_rate", self.learning_rate)
        self.eta = checks.scalar("eta", self.eta, "[0, inf)", "Use eta=0 for no regularization.")
        if self.optimizer is not None and not callable(self.optimizer):
            raise Refusal(
                f"optimizer={type(self.optimizer).__name__}(…) is not a function of the learning "
                "rate. Pass optax.adam, not optax.adam(0.001), and give the rate as learning_rate."
            )

    def second_weights(self, weights: Weights) -> Weights | None:
        """Their value at the start, if the rule has any."""
        return None

    @abc.abstractmethod
    def propose(self, weights: Weights, second: Any, batch: Batch, step: Step) -> Proposal: ...

    @property
    def bound(self) -> Any:
        """On the size of q, if the rule's estimate is truncated."""
        return None

    @property
    def second_step(self) -> Rate | None:
        """β, if the second weights move by small steps."""
        return None

    def simplified(self) -> Self:
        """Make η a constant if it is 0 in every run, so that a sparse update stays sparse."""
        if checks.is_traced(self.eta) or np.any(self.eta):
            return self
        return eqx.tree_at(lambda rule: rule.eta, self, 0.0)

    def init(self, weights: Weights, compensated: bool = False) -> PyTree:
        moments = None
        if (optimizer := self.optimizer) is not None:
            rates = rates_at(self.learning_rate, jnp.int32(0), weights)
            moments = jax.vmap(lambda rate, w: optimizer(rate).init(w), -1, -1)(rates, weights)
        lost = jnp.zeros_like(weights) if compensated else None
        memory = Memory(moments, lost, None if self.second_step is None else lost)
        return self.second_weights(weights), memory

    def update(
        self, weights: Weights, state: PyTree, batch: Batch, step: Step
    ) -> tuple[Weights, PyTree]:
        moments, lost, lost_of_second = state[1] or Memory()
        rates = rates_at(self.learning_rate, step, weights)
        errors, second, drift, second_change = self.propose(weights, state[0], batch, step)
        if eqx.is_array(self.eta) or self.eta:
            drift = -self.eta * weights if drift is None else drift - self.eta * weights
        if second is not None and second_change is not None:
            second, lost_of_second = _moved(second, second_change, lost_of_second)

        if self.optimizer is None and lost is None:  # in place, so it costs only what is active
            drifted = weights if drift is None else weights + rates * drift
            return batch.add(drifted, rates * errors), (second, Memory())

        direction = batch.add(jnp.zeros_like(weights) if drift is None else drift, errors)
        if self.optimizer is None:
            change = rates * direction
        else:
            optimize = jax.vmap(partial(_optimized, self.optimizer), -1, -1)
            change, moments = optimize(rates, -direction, moments, weights)
        weights, lost = _moved(weights, change, lost)
        return weights, (second, Memory(moments, lost, lost_of_second))


def _moved(weights: Weights, change: Weights, lost: Weights | None) -> tuple[Weights, Any]:
    return (weights + change, None) if lost is None else Sum(weights, lost).plus(change)


def _optimized(
    make: Callable[[Array], Any], rate: Array, gradient: Array, moments: PyTree, weights: Array
) -> tuple[Array, PyTree]:
    """One run's step. `optax.inject_hyperparams` reads the rate from its state, so renew that."""

    def injects(state: Any) -> bool:
        return hasattr(state, "hyperparams")

    def renewed(old: Any, new: Any) -> Any:
        return old._replace(hyperparams=new.hyperparams) if injects(old) else old

    optimizer = make(rate)
    moments = jax.tree.map(renewed, moments, optimizer.init(weights), is_leaf=injects)
    return optimizer.update(gradient, moments, weights)


def checked_rate(name: str, rate: Any) -> Any:
    if callable(rate):
        return rate
    return checks.scalar(name, rate, "[0, inf)", "Use a step size such as 0.01.")


def rates_at(rate: Rate, step: Step, weights: Weights) -> Float[Array, " lanes"]:
    value = rate(step) if callable(rate) else rate
    return jnp.broadcast_to(jnp.asarray(value, weights.dtype), weights.shape[-1:])
