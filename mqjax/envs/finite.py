"""Markov decision processes given as tables."""

from collections.abc import Iterator
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, UInt32

from mqjax._util import checks
from mqjax._util.refusal import Refusal
from mqjax._xla.arrays import lookup
from mqjax._xla.categorical import Categorical
from mqjax.envs import optimal
from mqjax.envs.base import Transition


class FiniteMDP(eqx.Module):
    """States and observations are the integers 0 … S-1.

    Args:
        transitions: [S, A, S], the probability of each next state. Rows that miss 1 only by
            rounding are renormalised.
        rewards: [S, A], or [S, A, S] if they depend on the next state.
        terminal: [S], true where arriving ends the episode. Such a state absorbs and pays
            nothing, whatever its own rows say.
        start: [S], the distribution of `reset`; uniform over the other states by default.
        time_limit: steps after which the acting loop starts a new episode.
        legal: [S, A], true where an action may be taken. The rows of the others are never read,
            and a state with no legal action is terminal.
    """

    transitions: Float[Array, "S A S"]
    rewards: Float[Array, "S A *next"]
    terminal: Bool[Array, " S"]
    start: Float[Array, " S"]
    legal: Bool[Array, "S A"] | None  # None if every action is; all true in a terminal state
    time_limit: int | None = eqx.field(static=True)
    assumptions: tuple[str, ...] = eqx.field(static=True)  # made in reading the arrays
    _successors: Categorical
    _start: Categorical

    draws_by_quantile: ClassVar[bool] = True

    def __init__(
        self,
        transitions: Any,
        rewards: Any,
        terminal: Any = None,
        start: Any = None,
        time_limit: int | None = None,
        legal: Any = None,
    ) -> None:
        xp: Any = jnp if checks.is_traced(transitions, rewards, terminal, start, legal) else np
        transitions = checks.numbers_in("transitions", transitions)
        if (
            transitions.ndim != 3
            or transitions.shape[0] != transitions.shape[2]
            or not transitions.size
        ):
            raise Refusal(
                f"transitions has shape {list(transitions.shape)}. Give it shape [S, A, S]: state, "
                "action, next state. An [A, S, S] array needs .transpose(1, 0, 2)."
            )
        states, actions, _ = transitions.shape
        rewards = checks.numbers_in("rewards", rewards)
        checks.shape("rewards", rewards, SA=(states, actions), SAS=transitions.shape)
        if legal is not None:  # an illegal action is given a harmless row: it stays put
            legal = checks.flags("legal", legal, SA=(states, actions))
            transitions = xp.where(legal[..., None], transitions, np.eye(states)[:, None])
            rewards = xp.where(legal[..., None] if rewards.ndim == 3 else legal, rewards, 0.0)
        self.terminal, self.legal = _terminal_and_legal(terminal, legal, states)
        transitions = checks.finite_array("transitions", transitions)
        rewards = checks.finite_array("rewards", rewards)

        start = ~self.terminal / (~self.terminal).sum() if start is None else start
        start = checks.finite_array("start", start)
        checks.shape("start", start, S=(states,))
        self.assumptions = tuple(_assumptions(transitions, rewards, self.terminal, start))

        ended = self.terminal[:, None, None]
        transitions = xp.where(ended, np.eye(states)[:, None], transitions)
        self.transitions = checks.probabilities("transitions", transitions)
        self.rewards = xp.where(ended if rewards.ndim == 3 else ended[..., 0], 0.0, rewards)
        self.time_limit = time_limit
        self._successors = Categorical(self.transitions.reshape(-1, states))
        self.start = checks.probabilities("start", start)
        self._start = Categorical(self.start[None])

    @property
    def num_states(self) -> int:
        return self.transitions.shape[0]

    @property
    def num_actions(self) -> int:
        return self.transitions.shape[1]

    @property
    def deterministic(self) -> bool:
        return self._successors.is_certain

    @property
    def largest_reward(self) -> float:
        return float(abs(self.rewards).max())

    def reset(self, key: PRNGKeyArray) -> Int[Array, ""]:
        return self._start.draw(jax.random.bits(key, dtype=jnp.uint32))

    def step(self, key: PRNGKeyArray, state: Int[Array, ""], action: Int[Array, ""]) -> Transition:
        return self.step_from_bits(jax.random.bits(key, dtype=jnp.uint32), state, action)

    def step_from_bits(
        self, bits: UInt32[Array, ""], state: Int[Array, ""], action: Int[Array, ""]
    ) -> Transition:
        pair = jnp.int32(state) * self.num_actions + jnp.int32(action)
        after = self._successors.draw(bits, pair)
        paid = pair if self.rewards.ndim == 2 else pair * self.num_states + after
        return after, lookup(self.rewards.ravel(), paid), lookup(self.terminal, after)

    @property
    def has_masks(self) -> bool:
        return self.legal is not None

    def legal_actions(self, state: Int[Array, ""]) -> Bool[Array, " A"]:
        if self.legal is None:
            return jnp.ones(self.num_actions, bool)
        return jnp.stack([lookup(column, jnp.int32(state)) for column in self.legal.T])

    def observe(self, state: Int[Array, ""]) -> Int[Array, ""]:
        return state

    def expected_rewards(self) -> Float[np.ndarray, "S A"]:
        rewards = np.asarray(self.rewards, np.float64)
        return rewards if rewards.ndim == 2 else np.einsum("sat,sat->sa", self.transitions, rewards)

    def onward(self) -> Float[np.ndarray, "S A S"]:
        """The transitions that do not end the episode."""
        return np.asarray(self.transitions, np.float64) * ~np.asarray(self.terminal)

    def optimal_q(self, discount: float) -> Float[np.ndarray, "S A"]:
        """q* in float64: 0 in terminal states, and −inf at illegal pairs.

        At a discount of 1 it is the best total reward, where going round a cycle that pays
        nothing for ever is worth 0. `check_undiscounted` says which problems have one.
        """
        checks.scalar("discount", discount, "[0, 1]", "Use a discount such as 0.99.")
        return optimal.optimal_q(self._tables(), float(discount))

    def check_undiscounted(self) -> None:
        """Refuse a discount of 1 if a state cannot reach a terminal one, or a cycle pays."""
        if not checks.is_traced(self):
            optimal.check_undiscounted(self._tables())

    def _tables(self) -> optimal.Tables:
        ending = np.asarray(self.transitions, np.float64) @ np.asarray(self.terminal)
        legal = np.ones(ending.shape, bool) if self.legal is None else np.asarray(self.legal)
        return optimal.Tables(self.expected_rewards(), self.onward(), ending, legal)


def _assumptions(transitions: Any, rewards: Any, terminal: Any, start: Any) -> Iterator[str]:
    if checks.is_traced(transitions, rewards, terminal, start):
        return
    states, actions, _ = transitions.shape
    if states == actions > 1:
        yield (
            f"with {states} states and as many actions, transitions is taken as [S, A, S] and "
            "rewards as [S, A]. Arrays with the action first need their first two axes swapped."
        )
    yield from checks.renormalised("transitions", transitions[~terminal])
    yield from checks.renormalised("start", start)
    if rewards[terminal].any():
        yield "the rewards of terminal states are ignored. Pay them on the step that arrives."


def _terminal_and_legal(terminal: Any, legal: Any, states: int) -> tuple[Any, Any]:
    ended = checks.flags(
        "terminal", np.zeros(states) if terminal is None else terminal, S=(states,)
    )
    if legal is not None:
        ended = ended | ~legal.any(1)
        legal = legal | ended[:, None]
    if checks.is_traced(ended):
        return ended, legal
    if ended.all():
        raise Refusal(
            f"terminal={terminal!r} is not usable. Leave at least one state that is not terminal, "
            "and has a legal action."
        )
    return ended, None if legal is None or legal.all() else legal
