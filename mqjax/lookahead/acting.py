"""Using a trained q: choosing actions with it, and scoring its greedy policy."""

import math
from collections.abc import Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, PRNGKeyArray

from mqjax._util import checks
from mqjax._util.refusal import Refusal
from mqjax._xla import layout
from mqjax._xla.arrays import as_jax, merge_axes
from mqjax._xla.closures import Captured
from mqjax._xla.compiled import Compiled
from mqjax._xla.draws import Stream, as_key, uniform
from mqjax._xla.tracing import is_tracing
from mqjax.envs.base import (
    Environment,
    State,
    check_interface,
    check_pairs,
    check_states,
    first_state,
    is_deterministic,
    widened,
)
from mqjax.envs.check import refuse_unsound
from mqjax.envs.episodes import greedy, greedy_returns, required_limit
from mqjax.envs.precision import for_present_mode
from mqjax.lookahead.search import targets_in
from mqjax.lookahead.shape import Lookahead
from mqjax.q.base import QFunction, TrainableQ
from mqjax.q.calling import digest_in, dtype_of, needs_capture, numbers_per_leaf, values_in

MAX_EPISODES = 2**20
_BY_Q_ALONE = "Use depth=0 to act by q alone."


def act(
    key: PRNGKeyArray,
    env: Environment,
    q: QFunction,
    state: State,
    *,
    depth: int = 0,
    breadth: int = 1,
    discount: ArrayLike | None = None,
    beam: int | None = None,
    estimator: str = "mean",
) -> Int[Array, ""]:
    """The best action in one state, with ties broken at random.

    At depth 0 that is by q alone. At depth n it is by the mean of `breadth` draws of each
    action's target τ_n, which needs the `discount` that q was trained with.
    """
    policy = _policy(env, q, depth, breadth, discount, beam, estimator)
    state = checks.as_arrays(state)
    check_pairs(env, state, 0)
    action, is_blind = _act(as_key(key), policy, state)
    if not is_tracing() and is_blind:
        raise Refusal(
            "q is NaN in this state or below it, so no action is best. Its run has diverged, or "
            "the observation is one that its features do not cover."
        )
    return action


def evaluate(
    key: PRNGKeyArray,
    env: Environment,
    q: QFunction,
    *,
    episodes: int = 100,
    time_limit: int | None = None,
    depth: int = 0,
    breadth: int = 1,
    discount: ArrayLike | None = None,
    beam: int | None = None,
    estimator: str = "mean",
) -> Float[Array, "*runs episodes"]:
    """The undiscounted return of each of some fresh episodes, played as `act` would.

    If q came from a batch of keys, each of its runs plays from the same starts. An episode in
    which q is NaN, or whose weights are not finite, has the return NaN.
    """
    policy = _policy(env, q, depth, breadth, discount, beam, estimator)
    episodes = checks.count("episodes", episodes, "Use 100, say.", most=MAX_EPISODES)
    return _evaluate(as_key(key), policy, episodes, required_limit(env, time_limit))


class _Policy(NamedTuple):
    env: Environment
    q: QFunction
    lookahead: Lookahead | None
    discount: Array | None
    digest: Hashable  # of the user's code in `env` and `q`, which `jit` knows by identity

    @property
    def trees(self) -> int:
        """For one state: each action's root is drawn as often as the nodes below it."""
        if self.lookahead is None or is_deterministic(self.env):
            return self.env.num_actions
        return self.env.num_actions * self.lookahead.breadth

    def values(self, states: State, streams: Stream) -> Float[Array, "A states"]:
        env, q, lookahead, discount, _ = self
        (count,), dtype = streams.first.shape, dtype_of(env, q, states)
        if lookahead is None or discount is None:
            return values_in(env, q, states, (count,)).astype(dtype)
        root = lax.broadcasted_iota(jnp.int32, (self.trees, count), 0)
        states = jax.tree.map(lambda x: jnp.broadcast_to(x, (len(root), *x.shape)), states)
        noise, states, actions = merge_axes((streams.fork(root), states, root % env.num_actions), 2)
        max_leaves = layout.leaves_each(root.size, numbers_per_leaf(env, q, states, root.size))
        targets = targets_in(
            env, q, lookahead, discount.astype(dtype), noise, states, actions, max_leaves
        )
        return targets.reshape(-1, env.num_actions, count).mean(0)


def _policy(
    env: Environment,
    q: QFunction,
    depth: int,
    breadth: int,
    discount: ArrayLike | None,
    beam: int | None,
    estimator: str,
) -> _Policy:
    check_interface(env)
    env, depth = for_present_mode(env), checks.count("depth", depth, _BY_Q_ALONE, least=0)
    refuse_unsound(env, looks_ahead=depth > 0)
    if needs_capture(q):
        q = Captured(q, first_state(env)[1])
    if not depth:
        return _Policy(env, q, None, None, digest_in(env, q))
    lookahead = Lookahead(depth, breadth, beam, estimator)
    lookahead.check_size(env)
    fix = "Looking ahead needs the one that q was trained with."
    checked = checks.scalar("discount", discount, "[0, 1]", fix)
    return _Policy(env, q, lookahead, checked, digest_in(env, q))


@Compiled
def _act(key: PRNGKeyArray, policy: _Policy, state: State) -> tuple[Array, Array]:
    """The action, and whether any value was NaN."""
    policy = as_jax(policy)
    check_states("state", policy.env, state, ())
    stream, states = jax.tree.map(
        lambda x: x[None], (Stream.from_keys(key), widened(policy.env, as_jax(state)))
    )
    values = policy.values(states, stream.fork(0))
    return greedy(values, uniform(stream.fork(1).first, values.dtype))[0], jnp.isnan(values).any()


@Compiled
def _evaluate(key: PRNGKeyArray, policy: _Policy, episodes: int, time_limit: int) -> Array:
    policy, streams = as_jax(policy), Stream.from_keys(key).fork(jnp.arange(episodes))

    def returns(q: QFunction) -> Array:
        values = policy._replace(q=q).values
        scores = greedy_returns(policy.env, values, streams, time_limit, jnp.result_type(float))
        is_finite = jnp.isfinite(q.weights).all() if isinstance(q, TrainableQ) else True
        return jnp.where(is_finite, scores, jnp.nan)

    if not (runs := policy.q.runs if isinstance(policy.q, TrainableQ) else ()):
        return returns(policy.q)
    env, q, lookahead, *_ = policy
    leaves = episodes * (policy.trees * lookahead.shape(env).leaves if lookahead else 1)
    numbers = numbers_per_leaf(env, q, first_state(env)[0], 1)
    at_once = layout.runs_at_once(math.prod(runs), leaves, numbers)
    return lax.map(returns, merge_axes(q, len(runs)), batch_size=at_once).reshape(*runs, episodes)
