"""The values by which a q chooses its actions: its own, or those of a tree."""

from collections.abc import Hashable
from typing import NamedTuple

import jax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, PRNGKeyArray

from mqjax._util import checks
from mqjax._xla import layout
from mqjax._xla.arrays import as_jax
from mqjax._xla.closures import as_argument
from mqjax._xla.draws import Stream, uniform
from mqjax.envs.adapters.gymnax import as_environment, as_states
from mqjax.envs.base import (
    Environment,
    State,
    check_pairs,
    check_states,
    first_state,
    widened,
)
from mqjax.envs.check import refuse_unsound
from mqjax.envs.episodes import Legal, greedy, legal_over, without_illegal
from mqjax.envs.precision import for_present_mode
from mqjax.lookahead.search import roots_of_every_action, targets_in
from mqjax.lookahead.shape import Lookahead
from mqjax.q.base import QFunction
from mqjax.q.calling import digest_in, dtype_of, needs_capture, numbers_per_leaf, values_in

_BY_Q_ALONE = "Use depth=0 to act by q alone."


class Start(NamedTuple):
    """One state to act in, as a batch of one, with the draws that its key gives."""

    states: State
    legal: Legal
    planning: Stream
    ties: Stream

    def choice(self, values: Float[Array, "A 1"]) -> tuple[Int[Array, ""], Float[Array, " A"]]:
        """The action, and the values among which it was chosen."""
        values = without_illegal(values, self.legal)
        action = greedy(values, uniform(self.ties.first, values.dtype), False, self.legal)
        return action[0], values[:, 0]


class Policy(NamedTuple):
    env: Environment
    q: QFunction
    lookahead: Lookahead | None
    discount: Array | None
    digest: Hashable  # of the user's code in `env` and `q`, which `jit` knows by identity

    @property
    def trees(self) -> int:
        """For one state: each action's root is drawn as often as the nodes below it."""
        draws = 1 if self.lookahead is None else self.lookahead.root_draws(self.env)
        return self.env.num_actions * draws

    def checked(self, state: State) -> State:
        state = checks.as_arrays(state)
        state = as_states(self.env, state, (), must_observe=self.lookahead is None)
        check_pairs(self.env, state, 0)
        return state

    def start(self, key: PRNGKeyArray, state: State) -> Start:
        check_states("state", self.env, state, ())
        stream, states = jax.tree.map(
            lambda x: x[None], (Stream.from_keys(key), widened(self.env, as_jax(state)))
        )
        return Start(states, legal_over(self.env, states, (1,)), stream.fork(0), stream.fork(1))

    def values(self, states: State, streams: Stream) -> Float[Array, "A states"]:
        env, q, lookahead, discount, _ = self
        (count,), dtype = streams.first.shape, dtype_of(env, q, states)
        if lookahead is None or discount is None:
            return values_in(env, q, states, (count,)).astype(dtype)
        noise, states, actions, stratum = roots_of_every_action(
            env, lookahead, states, streams, (count,)
        )
        max_leaves = layout.leaves_each(
            len(actions), numbers_per_leaf(env, q, states, len(actions))
        )
        targets = targets_in(
            env, q, lookahead, discount.astype(dtype), noise, states, actions, max_leaves, stratum
        )
        return targets.reshape(-1, env.num_actions, count).mean(0)


def checked_policy(
    env: Environment,
    q: QFunction,
    depth: int,
    breadth: int,
    discount: ArrayLike | None,
    beam: int | None,
    estimator: str,
    sampling: str,
) -> Policy:
    env, depth = (
        for_present_mode(as_environment(env)),
        checks.count("depth", depth, _BY_Q_ALONE, least=0),
    )
    refuse_unsound(env, looks_ahead=depth > 0)
    if needs_capture(q):
        q = as_argument(q, lambda: first_state(env)[1])
    if not depth:
        return Policy(env, q, None, None, digest_in(env, q))
    lookahead = Lookahead(depth, breadth, beam, estimator, sampling)
    lookahead.check_size(env)
    fix = "Looking ahead needs the one that q was trained with."
    checked = checks.scalar("discount", discount, "[0, 1]", fix)
    return Policy(env, q, lookahead, checked, digest_in(env, q))
