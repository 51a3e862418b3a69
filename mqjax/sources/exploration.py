"""Schedules for ε, the probability of a random action."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from mqjax._util import checks
from mqjax._xla.packed import Packed

Schedule = Callable[[Array], Any]


class Exploration(eqx.Module):
    """ε falls linearly from `start` to `end` over `steps` steps, and stays there."""

    start: Float[Array, ""]
    end: Float[Array, ""]
    steps: Float[Array, ""]

    def __init__(self, *, start: ArrayLike = 1.0, end: ArrayLike = 0.05, steps: ArrayLike) -> None:
        fix = "Use the probability of a random action."
        self.start = checks.scalar("epsilon_start", start, "[0, 1]", fix)
        self.end = checks.scalar("epsilon_end", end, "[0, 1]", fix)
        self.steps = checks.scalar("steps", steps, "[0, inf)", "Use the length of ε's fall.")

    def __call__(self, step: Int[Array, "..."]) -> Float[Array, "..."]:
        falling = self.start + (self.end - self.start) * (step / jnp.maximum(self.steps, 1))
        return jnp.where(step < self.steps, falling, self.end)


def as_schedule(epsilon: Schedule | float) -> Schedule:
    return epsilon if callable(epsilon) else Exploration(end=epsilon, steps=0)


def by_lane(schedule: Schedule, steps: Int[Array, " steps"], lanes: int) -> Array:
    """ε as [steps, lanes], from a schedule whose arrays lead with an axis of lanes."""

    def of_one_run(packed: Packed) -> Array:
        return jax.vmap(packed.unpacked())(steps)

    return jax.vmap(of_one_run, out_axes=1, axis_size=lanes)(Packed.of(schedule))
