"""The multi Q-learning target as a pure function, for any environment and any q."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PRNGKeyArray

from mqjax import backend, checks, layout
from mqjax.arrays import over
from mqjax.closures import Captured
from mqjax.draws import Stream, as_keys
from mqjax.envs.base import (
    Environment,
    Observation,
    State,
    check_interface,
    check_pairs,
    check_states,
)
from mqjax.lookahead import Lookahead
from mqjax.q_functions import LinearQ

QFunction = Callable[[Observation], Float[Array, " A"]]


def build_target(
    key: PRNGKeyArray,
    env: Environment,
    q: QFunction,
    state: State,
    action: ArrayLike,
    *,
    depth: int = 1,
    breadth: int = 1,
    discount: ArrayLike,
) -> Float[Array, ""]:
    """One draw of τ_n(state, action). No gradient flows through it.

    The root is simulated once. Below it, each of the `depth - 1` levels tries every action
    `breadth` times with independent draws, and keeps the best mean; q values the leaves. A
    branch that terminates is worth its rewards alone. Depth 1 is the target of Q-learning.

    `state` is the simulator's own, as `env.reset` and `env.step` return it.
    """
    return _build(key, env, q, state, action, Lookahead(depth, breadth), discount, batch_axes=0)


def build_targets(
    key: PRNGKeyArray,
    env: Environment,
    q: QFunction,
    states: State,
    actions: ArrayLike,
    *,
    depth: int = 1,
    breadth: int = 1,
    discount: ArrayLike,
) -> Float[Array, " roots"]:
    """`build_target` for a leading axis of pairs, in chunks that bound memory, on all cores.

    Pair i draws as `build_target` would with `jax.random.fold_in(key, i)`.
    """
    return _build(key, env, q, states, actions, Lookahead(depth, breadth), discount, batch_axes=1)


class _Request(NamedTuple):
    key: PRNGKeyArray
    env: Environment
    q: QFunction
    states: State
    actions: Array
    lookahead: Lookahead
    discount: Array


def _build(
    key: Any,
    env: Environment,
    q: QFunction,
    states: State,
    actions: Any,
    lookahead: Lookahead,
    discount: ArrayLike,
    batch_axes: int,
) -> Array:
    check_interface(env)
    lookahead.check_size(env)
    discount = checks.scalar("discount", discount, "[0, 1]", "Use one such as 0.99.")
    key, states, actions = as_keys(key), checks.as_arrays(states), checks.as_arrays(actions)
    if key.shape != ():
        raise ValueError(f"key has shape {list(key.shape)}. Pass one key, or use jax.vmap.")
    if jnp.ndim(actions) != batch_axes:
        raise ValueError(
            f"action has shape {list(jnp.shape(actions))}. Give build_target one action, "
            "and build_targets a vector of them."
        )
    check_pairs(env, states, actions)
    if not callable(q):
        raise ValueError(f"q is a {type(q).__name__}. Use a function of one observation.")
    if jax.tree_util.all_leaves([q]) and not backend.is_tracing():
        check_states("state", env, states, actions.shape)
        one = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[batch_axes:], x.dtype), states)
        q = Captured(q, jax.eval_shape(lambda state: env.observe(state), one))

    request = _Request(key, env, q, states, actions, lookahead, discount)
    wide = isinstance(q, LinearQ) and q.features.is_wide
    shares, chunks, lanes = layout.split_roots(actions.size, lookahead.leaves(env), wide)
    if shares == 1:
        return _all_targets(request, chunks, lanes)
    jobs = (partial(_share, request, np.int32(i * chunks), chunks, lanes) for i in range(shares))
    return _join(list(backend.in_parallel(jobs)), actions.size)


def _chunks(request: _Request, first: ArrayLike, chunks: int, lanes: int) -> Array:
    """The targets of consecutive chunks of roots. Lanes past the last root repeat it."""
    arrays, others = eqx.partition(request, eqx.is_array)
    request = eqx.combine(jax.tree.map(jnp.asarray, arrays), others)
    env, q, batch = request.env, request.q, request.actions.shape
    check_states("state", env, request.states, batch)
    pairs = request.states, request.actions.astype(jnp.int32)
    pairs = pairs if batch else jax.tree.map(lambda x: x[None], pairs)
    stream, discount = Stream.from_keys(request.key), request.discount.astype(_dtype(request))

    def chunk(index: Array) -> Array:
        roots = jnp.minimum(index * lanes + jnp.arange(lanes), request.actions.size - 1)
        streams = stream.fork(roots) if batch else jax.tree.map(lambda x: x[None], stream)
        states, actions = backend.separately(jax.tree.map, lambda x: x[roots], pairs)
        leaves, tree = request.lookahead.expand(streams, env, states, actions, discount)
        return tree.backup(_action_values(env, q, leaves, tree.gain.shape))

    if not request.actions.size:
        return jnp.zeros(0, discount.dtype)
    return lax.stop_gradient(lax.map(chunk, first + jnp.arange(chunks)).ravel())


def _dtype(request: _Request) -> np.dtype:
    """The dtype of q's values, once q is known to fit the environment."""
    env, q = request.env, request.q
    if isinstance(q, LinearQ):
        q.check_fits(env)
    values = jax.eval_shape(lambda: jnp.asarray(q(env.observe(env.reset(request.key)))))
    checks.shape("q(observation)", values, A=(env.num_actions,))
    return jnp.promote_types(values.dtype, jnp.float32)


def _action_values(env: Environment, q: QFunction, states: State, batch: tuple[int, ...]) -> Array:
    if isinstance(q, LinearQ):
        unpacked = over(batch, lambda state: q.features.unpack(env.observe(state)), states)
        return backend.separately(q.batched, unpacked)
    return jnp.stack(over(batch, lambda state: list(jnp.asarray(q(env.observe(state)))), states))


_share = backend.Compiled(_chunks)


@backend.Compiled
def _all_targets(request: _Request, chunks: int, lanes: int) -> Array:
    return _chunks(request, 0, chunks, lanes)[: request.actions.size].reshape(request.actions.shape)


@partial(jax.jit, static_argnums=1)
def _join(shares: list[Array], roots: int) -> Array:
    return jnp.concatenate(shares)[:roots]
