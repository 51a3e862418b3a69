"""Observations that are one integer, which indexes a table."""

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int


def state_number(observation: ArrayLike) -> Int[Array, "*batch"]:
    """As int32, since arithmetic on an index wraps around in a narrower dtype."""
    return jnp.asarray(observation).astype(jnp.int32)


def if_in_range(states: Int[Array, "*batch"], count: int, values: Float[Array, "..."]) -> Array:
    """NaN for a state that has no row, where JAX would have read the nearest one."""
    return jnp.where((states >= 0) & (states < count), values, jnp.nan)


def out_of_range(lowest: int, highest: int, count: int) -> str | None:
    """The fault, if observations as low and as high as these have no row."""
    if lowest >= 0 and highest < count:
        return None
    return (
        f"env.observe returned {lowest if lowest < 0 else highest}, but the environment declares "
        f"{count} observations. Number them from 0 to {count - 1}, or raise num_observations."
    )
