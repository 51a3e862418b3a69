"""Markov decision processes given as tables."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, UInt32

from mqjax import checks
from mqjax.arrays import lookup
from mqjax.categorical import Categorical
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
    """

    transitions: Float[Array, "S A S"]
    rewards: Float[Array, "S A *next"]
    terminal: Bool[Array, " S"]
    start: Float[Array, " S"]
    time_limit: int | None = eqx.field(static=True)
    _successors: Categorical
    _start: Categorical

    def __init__(
        self,
        transitions: Any,
        rewards: Any,
        terminal: Any = None,
        start: Any = None,
        time_limit: int | None = None,
    ) -> None:
        xp: Any = jnp if checks.is_traced(transitions, rewards, terminal, start) else np
        transitions = checks.finite_array("transitions", transitions)
        if (
            transitions.ndim != 3
            or transitions.shape[0] != transitions.shape[2]
            or not transitions.size
        ):
            raise ValueError(
                f"transitions has shape {list(transitions.shape)}. Give it shape [S, A, S]: state, "
                "action, next state. An [A, S, S] array needs .transpose(1, 0, 2)."
            )
        states, actions, _ = transitions.shape
        rewards = checks.finite_array("rewards", rewards)
        checks.shape("rewards", rewards, SA=(states, actions), SAS=transitions.shape)
        self.terminal = _terminal_flags(terminal, states)

        ended = self.terminal[:, None, None]
        transitions = xp.where(ended, np.eye(states)[:, None], transitions)
        self.transitions = checks.probabilities("transitions", transitions)
        self.rewards = xp.where(ended if rewards.ndim == 3 else ended[..., 0], 0.0, rewards)
        self.time_limit = time_limit
        self._successors = Categorical(self.transitions.reshape(-1, states))

        start = ~self.terminal / (~self.terminal).sum() if start is None else start
        start = checks.finite_array("start", start)
        checks.shape("start", start, S=(states,))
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

    def observe(self, state: Int[Array, ""]) -> Int[Array, ""]:
        return state

    def expected_rewards(self) -> Float[np.ndarray, "S A"]:
        rewards = np.asarray(self.rewards, np.float64)
        return rewards if rewards.ndim == 2 else np.einsum("sat,sat->sa", self.transitions, rewards)

    def onward(self) -> Float[np.ndarray, "S A S"]:
        """The transitions that do not end the episode."""
        return np.asarray(self.transitions, np.float64) * ~np.asarray(self.terminal)

    def optimal_q(self, discount: float) -> Float[np.ndarray, "S A"]:
        """q* by policy iteration, in float64. It is 0 in terminal states."""
        checks.scalar("discount", discount, "[0, 1)", "Use a discount such as 0.99.")
        rewards, onward = self.expected_rewards(), float(discount) * self.onward()
        states, policy = np.arange(self.num_states), rewards.argmax(1)
        while True:
            system = np.eye(self.num_states) - onward[states, policy]
            q = rewards + onward @ np.linalg.solve(system, rewards[states, policy])
            # Actions that tie up to rounding must not take turns for ever.
            better = q.max(1) > q[states, policy] + 1e-13 * abs(q).max() / (1 - float(discount))
            if not better.any():
                return q
            policy = np.where(better, q.argmax(1), policy)


def _terminal_flags(terminal: Any, states: int) -> Any:
    flags = checks.finite_array("terminal", np.zeros(states) if terminal is None else terminal)
    checks.shape("terminal", flags, S=(states,))
    if not checks.is_traced(flags) and (flags.all() or not np.isin(flags, (0, 1)).all()):
        raise ValueError(
            f"terminal={terminal!r} is not usable. Give true or false for each state, "
            "with at least one state that is not terminal."
        )
    return flags.astype(bool)
