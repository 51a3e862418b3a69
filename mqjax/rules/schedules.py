"""Step sizes: a number, or a function of the step."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, PyTree

from mqjax._util import checks

Step = Int[Array, ""]
Rate = ArrayLike | Callable[[Step], ArrayLike]


class Decaying(eqx.Module):
    """The step size α / (1 + t / steps). Unlike an optax schedule, its numbers are traced."""

    initial: Float[Array, ""]
    steps: Float[Array, ""]

    def __init__(self, initial: ArrayLike, steps: ArrayLike = 300) -> None:
        self.initial = checked_rate("learning_rate", initial)
        self.steps = checks.scalar("decay_steps", steps, "(0, inf)", "Use a number such as 300.")

    def __call__(self, step: Step) -> Float[Array, ""]:
        return self.initial / (1 + step / self.steps)


class Linear(eqx.Module):
    """The step size α (1 − t / steps), which reaches 0 at the end of a run of that length."""

    initial: Float[Array, ""]
    steps: Float[Array, ""]

    def __init__(self, initial: ArrayLike, steps: ArrayLike) -> None:
        self.initial = checked_rate("learning_rate", initial)
        self.steps = checks.scalar("steps", steps, "(0, inf)", "Use the length of the run.")

    def __call__(self, step: Step) -> Float[Array, ""]:
        return self.initial * jnp.maximum(1 - step / self.steps, 0)


def checked_period(period: int) -> np.ndarray:
    """As an array, so that its values share a compilation."""
    return np.array(checks.count("target_period", period, "Use 100, say.", most=2**31 - 1), "i4")


def checked_rate(name: str, rate: Any) -> Any:
    if callable(rate):
        return rate
    return checks.scalar(name, rate, "[0, inf)", "Use a step size such as 0.01.")


def rate_at(rate: Rate, step: Step, weights: PyTree) -> Float[Array, ""]:
    """In the dtype of the weights."""
    return jnp.asarray(rate(step) if callable(rate) else rate, jax.tree.leaves(weights)[0].dtype)
