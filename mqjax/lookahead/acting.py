"""Using a trained q: choosing actions with it, and scoring its greedy policy."""

import math
from collections.abc import Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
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
from mqjax.envs.adapters.gymnax import as_environment, as_states
from mqjax.envs.base import (
    Environment,
    State,
    check_pairs,
    check_states,
    first_state,
    is_deterministic,
    widened,
)
from mqjax.envs.check import refuse_unsound
from mqjax.envs.episodes import greedy, legal_over, required_limit, without_illegal
from mqjax.envs.greedy_play import GreedyPlay, Rollout
from mqjax.envs.precision import for_present_mode
from mqjax.lookahead.search import targets_in
from mqjax.lookahead.shape import Lookahead
from mqjax.q.base import QFunction, TrainableQ
from mqjax.q.calling import digest_in, dtype_of, needs_capture, numbers_per_leaf, values_in

MAX_EPISODES, MAX_ROLLOUT = 2**20, 2**20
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
    sampling: str = "independent",
) -> Int[Array, ""]:
    """The best action in one state, with ties broken at random.

    At depth 0 that is by q alone. At depth n it is by the mean of `breadth` draws of each
    action's target τ_n, which needs the `discount` that q was trained with.
    """
    policy = _policy(env, q, depth, breadth, discount, beam, estimator, sampling)
    action, values = _act(as_key(key), policy, policy.checked(state))
    if not is_tracing() and np.isnan(values).any():
        raise Refusal(
            "q is NaN in this state or below it, so no action is best. Its run has diverged, or "
            "the observation is one that its features do not cover."
        )
    return action


def action_values(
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
    sampling: str = "independent",
) -> Float[Array, " A"]:
    """What `act` maximises with the same arguments: −∞ where an action is illegal."""
    policy = _policy(env, q, depth, breadth, discount, beam, estimator, sampling)
    return _act(as_key(key), policy, policy.checked(state))[1]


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
    sampling: str = "independent",
) -> Float[Array, "*runs episodes"]:
    """The undiscounted return of each of some fresh episodes, played as `act` would.

    If q came from a batch of keys, each of its runs plays from the same starts. An episode in
    which q is NaN, or whose weights are not finite, has the return NaN.
    """
    policy = _policy(env, q, depth, breadth, discount, beam, estimator, sampling)
    episodes = checks.count("episodes", episodes, "Use 100, say.", most=MAX_EPISODES)
    return _evaluate(as_key(key), policy, episodes, required_limit(policy.env, time_limit))


def rollout(
    key: PRNGKeyArray,
    env: Environment,
    q: QFunction,
    *,
    time_limit: int | None = None,
    depth: int = 0,
    breadth: int = 1,
    discount: ArrayLike | None = None,
    beam: int | None = None,
    estimator: str = "mean",
    sampling: str = "independent",
) -> Rollout:
    """All that happens in the first episode that `evaluate` plays with the same arguments."""
    policy = _policy(env, q, depth, breadth, discount, beam, estimator, sampling)
    fix = "A rollout's arrays are as long as the time limit, so give it as a plain number."
    limit = checks.count(
        "time_limit", required_limit(policy.env, time_limit), fix, most=MAX_ROLLOUT
    )
    return _rollout(as_key(key), policy, limit)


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

    def checked(self, state: State) -> State:
        state = checks.as_arrays(state)
        state = as_states(self.env, state, (), must_observe=self.lookahead is None)
        check_pairs(self.env, state, 0)
        return state

    def values(self, states: State, streams: Stream) -> Float[Array, "A states"]:
        env, q, lookahead, discount, _ = self
        (count,), dtype = streams.first.shape, dtype_of(env, q, states)
        if lookahead is None or discount is None:
            return values_in(env, q, states, (count,)).astype(dtype)
        root = lax.broadcasted_iota(jnp.int32, (self.trees, count), 0)
        states = jax.tree.map(lambda x: jnp.broadcast_to(x, (len(root), *x.shape)), states)
        sampling = "independent" if is_deterministic(env) else lookahead.sampling_in(env)
        draws, actions = jnp.divmod(root, env.num_actions)
        noise = streams.fork(root if sampling == "independent" else draws)
        noise, states, actions, draws = merge_axes((noise, states, actions, draws), 2)
        stratum = (draws, lookahead.breadth) if sampling == "stratified" else None
        max_leaves = layout.leaves_each(root.size, numbers_per_leaf(env, q, states, root.size))
        targets = targets_in(
            env, q, lookahead, discount.astype(dtype), noise, states, actions, max_leaves, stratum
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
    sampling: str,
) -> _Policy:
    env, depth = (
        for_present_mode(as_environment(env)),
        checks.count("depth", depth, _BY_Q_ALONE, least=0),
    )
    refuse_unsound(env, looks_ahead=depth > 0)
    if needs_capture(q):
        q = Captured(q, first_state(env)[1])
    if not depth:
        return _Policy(env, q, None, None, digest_in(env, q))
    lookahead = Lookahead(depth, breadth, beam, estimator, sampling)
    lookahead.check_size(env)
    fix = "Looking ahead needs the one that q was trained with."
    checked = checks.scalar("discount", discount, "[0, 1]", fix)
    return _Policy(env, q, lookahead, checked, digest_in(env, q))


@Compiled
def _act(key: PRNGKeyArray, policy: _Policy, state: State) -> tuple[Array, Array]:
    """The action, and the values among which it was chosen."""
    policy = as_jax(policy)
    check_states("state", policy.env, state, ())
    stream, states = jax.tree.map(
        lambda x: x[None], (Stream.from_keys(key), widened(policy.env, as_jax(state)))
    )
    legal = legal_over(policy.env, states, (1,))
    values = without_illegal(policy.values(states, stream.fork(0)), legal)
    action = greedy(values, uniform(stream.fork(1).first, values.dtype), False, legal)
    return action[0], values[:, 0]


@Compiled
def _rollout(key: PRNGKeyArray, policy: _Policy, time_limit: int) -> Rollout:
    policy, streams = as_jax(policy), Stream.from_keys(key).fork(jnp.arange(1))
    return GreedyPlay(
        policy.env, policy.values, streams, time_limit, jnp.result_type(float)
    ).rollout()


@Compiled
def _evaluate(key: PRNGKeyArray, policy: _Policy, episodes: int, time_limit: int) -> Array:
    policy, streams = as_jax(policy), Stream.from_keys(key).fork(jnp.arange(episodes))

    def returns(q: QFunction) -> Array:
        values = policy._replace(q=q).values
        scores = GreedyPlay(
            policy.env, values, streams, time_limit, jnp.result_type(float)
        ).returns()
        is_finite = jnp.isfinite(q.weights).all() if isinstance(q, TrainableQ) else True
        return jnp.where(is_finite, scores, jnp.nan)

    if not (runs := policy.q.runs if isinstance(policy.q, TrainableQ) else ()):
        return returns(policy.q)
    env, q, lookahead, *_ = policy
    leaves = episodes * (policy.trees * lookahead.shape(env).leaves if lookahead else 1)
    numbers = numbers_per_leaf(env, q, first_state(env)[0], 1)
    at_once = layout.runs_at_once(math.prod(runs), leaves, numbers)
    return lax.map(returns, merge_axes(q, len(runs)), batch_size=at_once).reshape(*runs, episodes)
