"""Returns along trajectories that may hold several episodes. Time is the first axis."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float


class Trajectory(NamedTuple):
    rewards: Float[Array, "time *batch"]
    # Of the state that each step led to, even if a time limit then began another episode.
    next_values: Float[Array, "time *batch"]
    terminated: Bool[Array, "time *batch"]
    ended: Bool[Array, "time *batch"]  # by termination, or at a time limit

    def backed_up(self, discount: ArrayLike, later: Array) -> Array:
        """r + γ · later, where an episode goes on. At a time limit, the next value stands in."""
        onward = jnp.where(self.ended, self.next_values, later)
        return self.rewards + jnp.where(self.terminated, 0, discount * onward)


def lambda_returns(steps: Trajectory, discount: ArrayLike, trace: ArrayLike) -> Array:
    """Peng's Q(λ): G_t = r_t + γ ((1 − λ) v_{t+1} + λ G_{t+1}), whatever actions were taken."""

    def earlier(later: Array, step: Trajectory) -> tuple[Array, Array]:
        returns = step.backed_up(discount, (1 - trace) * step.next_values + trace * later)
        return returns, returns

    return lax.scan(earlier, steps.next_values[-1], steps, reverse=True)[1]


def n_step_returns(steps: Trajectory, discount: ArrayLike, n: int) -> Array:
    """n rewards and then a value; fewer where the episode or the trajectory ends sooner."""

    def one_more(_: int, returns: Array) -> Array:
        return steps.backed_up(discount, jnp.concatenate([returns[1:], steps.next_values[-1:]]))

    one_step = steps.backed_up(discount, steps.next_values)
    return lax.fori_loop(1, n, one_more, one_step) if n > 1 else one_step
