"""The multi Q-learning target as a pure function, for any environment and any q."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PRNGKeyArray

from mqjax import backend, checks, layout, workers
from mqjax.arrays import as_jax, over
from mqjax.closures import Captured
from mqjax.draws import Stream, as_keys
from mqjax.envs.base import (
    Environment,
    Observation,
    State,
    check_interface,
    check_pairs,
    check_states,
    widened,
)
from mqjax.layout import Layout
from mqjax.lookahead import Forest, Lookahead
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
    request = Request(key, env, q, state, action, Lookahead(depth, breadth), discount)
    return _checked(request, batch_axes=0).targets()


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
    request = Request(key, env, q, states, actions, Lookahead(depth, breadth), discount)
    return _checked(request, batch_axes=1).targets()


class Request(NamedTuple):
    """Checked arguments: one root pair, or a vector of them."""

    key: PRNGKeyArray
    env: Environment
    q: QFunction
    states: State
    actions: Any
    lookahead: Lookahead
    discount: Any

    def targets(self) -> Array:
        shares, chunks, shape = self._layout()
        if shares == 1:
            return _all_targets(self, chunks, shape)
        jobs = [partial(_share, self, np.int32(i * chunks), chunks, shape) for i in range(shares)]
        return _join(workers.run_short(jobs), self.actions.size)

    def peak_bytes(self) -> int:
        """The memory that `targets` needs beyond the arguments."""
        shares, chunks, shape = self._layout()
        if shares == 1:
            return _all_targets.peak_bytes(self, chunks, shape)
        return shares * _share.peak_bytes(self, np.int32(0), chunks, shape)

    def _layout(self) -> tuple[int, int, Layout]:
        wide = isinstance(self.q, LinearQ) and self.q.features.is_wide
        shares, shape = layout.for_roots(self.actions.size, self.lookahead.leaves(self.env), wide)
        return shares, -(-self.actions.size // (shares * shape.lanes)), shape


def _checked(request: Request, batch_axes: int) -> Request:
    key, env, q, states, actions, lookahead, discount = request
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
    if not isinstance(q, LinearQ) and not backend.is_tracing():
        check_states("state", env, states, actions.shape)
        q = Captured(q, _observation.shapes(env, states, batch_axes))
    return Request(key, env, q, states, actions, lookahead, discount)


def _chunks(request: Request, first: ArrayLike, chunks: int, shape: Layout) -> Array:
    """The targets of consecutive chunks of roots. Lanes past the last root repeat it."""
    key, env, q, states, actions, lookahead, discount = as_jax(request)
    check_states("state", env, states, actions.shape)
    pairs = widened(env, states), actions.astype(jnp.int32)
    pairs = pairs if actions.ndim else jax.tree.map(lambda x: x[None], pairs)
    stream, discount = Stream.from_keys(key), discount.astype(_dtype(env, q, pairs[0]))

    def chunk(index: Array) -> Array:
        roots = jnp.minimum(index * shape.lanes + jnp.arange(shape.lanes), actions.size - 1)
        streams = stream.fork(roots) if actions.ndim else jax.tree.map(lambda x: x[None], stream)
        chosen = backend.separately(jax.tree.map, lambda x: x[roots], pairs)
        forest = Forest(lookahead, env, streams, chosen[0], chosen[1], discount)
        return forest.targets(partial(_action_values, env, q), max(shape.room // shape.lanes, 1))

    if not actions.size:
        return jnp.zeros(0, discount.dtype)
    return lax.stop_gradient(lax.map(chunk, first + jnp.arange(chunks)).ravel())


def _dtype(env: Environment, q: QFunction, states: State) -> np.dtype:
    """The dtype of q's values, once q is known to fit the environment."""
    if isinstance(q, LinearQ):
        q.check_fits(env)
    values = jax.eval_shape(jax.vmap(lambda state: jnp.asarray(q(env.observe(state)))), states)
    one = jax.ShapeDtypeStruct(values.shape[1:], values.dtype)
    checks.shape("q(observation)", one, A=(env.num_actions,))
    return jnp.promote_types(values.dtype, jnp.float32)


def _action_values(env: Environment, q: QFunction, states: State, batch: tuple[int, ...]) -> Array:
    if isinstance(q, LinearQ):
        unpacked = over(batch, lambda state: q.features.unpack(env.observe(state)), states)
        return backend.separately(q.batched, unpacked)
    return jnp.stack(over(batch, lambda state: list(jnp.asarray(q(env.observe(state)))), states))


@backend.Compiled
def _observation(env: Environment, states: State, batch_axes: int) -> Observation:
    """Of one of `states`, for its shapes."""
    return env.observe(
        jax.tree.map(lambda x: jnp.zeros_like(x, shape=x.shape[batch_axes:]), states)
    )


_share = backend.Compiled(_chunks)


@backend.Compiled
def _all_targets(request: Request, chunks: int, shape: Layout) -> Array:
    return _chunks(request, 0, chunks, shape)[: request.actions.size].reshape(request.actions.shape)


@partial(jax.jit, static_argnums=1)
def _join(shares: list[Array], roots: int) -> Array:
    return jnp.concatenate(shares)[:roots]
