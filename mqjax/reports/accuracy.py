"""How far a tree's target is from q*, on a finite problem."""

from typing import Any

import jax
import numpy as np

from mqjax.envs import FiniteMDP
from mqjax.features import Tabular
from mqjax.lookahead.shape import Lookahead
from mqjax.lookahead.targets import build_targets
from mqjax.q.linear import LinearQ

_LEAVES = 2**24  # in all the targets that are drawn
_FEWEST_TARGETS, _MOST_TARGETS = 2**8, 2**18


def measure(env: FiniteMDP, lookahead: Lookahead, discount: float) -> dict[str, float]:
    """Over the legal pairs of live states, with q* itself at the leaves.

    Returns:
        bias: the mean of τ − q*, with its `bias_standard_error`.
        error: its root mean square.
        inherited: the share of an error in q that reaches the target, which is what depth buys.
    """
    optimal = env.optimal_q(discount)
    pairs = np.argwhere(np.isfinite(optimal) & ~env.terminal[:, None])
    count = np.clip(_LEAVES // lookahead.shape(env).leaves, _FEWEST_TARGETS, _MOST_TARGETS)
    states, actions = np.resize(np.random.default_rng(0).permutation(pairs), (count, 2)).T
    tree: dict[str, Any] = vars(lookahead) | {"discount": discount}

    def misses(offset: float) -> np.ndarray:
        q = LinearQ(Tabular(env.num_states), np.nan_to_num(optimal.T, neginf=0) + offset)
        with jax.enable_x64(True):  # a small bias would be lost in the rounding of a large q*
            targets = build_targets(jax.random.key(0), env, q, states, actions, **tree)
        return np.asarray(targets) - optimal[states, actions]

    nudge = 1e-6 * (abs(optimal[states, actions]).max() or 1)
    exact = misses(0)
    return {
        "bias": exact.mean(),
        "bias_standard_error": exact.std() / np.sqrt(count),
        "error": np.sqrt(np.mean(exact**2)),
        "inherited": (misses(nudge) - exact).mean() / nudge,
    }
