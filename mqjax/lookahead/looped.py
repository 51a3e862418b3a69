"""The full tree, grown one parent at a time, so that a long simulator step compiles only once."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from mqjax._xla.arrays import repeat, take
from mqjax._xla.hints import separately
from mqjax.lookahead import tree
from mqjax.lookahead.nodes import Level, Trees


def grow(trees: Trees, level: Level, depth: int) -> Level:
    """The same nodes as `tree.grow`, by a breadth-first search with a queue of fixed size."""
    if depth < 2:
        return tree.grow(trees, level, depth)
    fan, first = trees.shape.fan, level.size
    parents = first * sum(fan**above for above in range(depth))

    def expand(index: Array, queue: Level) -> Level:
        parent = jax.tree.map(lambda x: x[None], take(queue, index))
        place: Any = {"start_index": first + index * fan, "allow_negative_indices": False}
        append = partial(lax.dynamic_update_slice_in_dim, axis=0, **place)
        return jax.tree.map(append, queue, trees.children(parent))

    def padded(x: Array) -> Array:
        return jnp.concatenate([x, jnp.zeros_like(x, shape=(parents * fan, *x.shape[1:]))])

    queue = repeat(parents, expand, jax.tree.map(padded, level))
    leaves = np.arange(first)
    for _ in range(depth):  # the queue keeps siblings together, and a `Level` does not
        leaves = (first + leaves * fan + np.arange(fan)[:, None]).ravel()
    return separately(jax.tree.map, lambda x: x[leaves], queue)
