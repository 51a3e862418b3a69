"""The built-in configs whose results were wrong in version 0.1.0.

The name of each fault that reached a config goes into its id, so those results are never served
again, and every other config keeps its id. CHANGELOG.md lists them for users.
"""

import math
from collections.abc import Callable
from functools import lru_cache

import numpy as np

from mqjax.config import build
from mqjax.config.problems import Problem
from mqjax.config.problems.data import Data
from mqjax.config.resolve import Config
from mqjax.envs import Acrobot, CartPole, FiniteMDP
from mqjax.envs.base import count_observations
from mqjax.training.rounding import needs_compensation

_MANY_TERMS = 2**17  # a plain sum of as many in float32 is off by about 0.1%
_EXACT_INTEGERS = 2**24  # in float32
_HUGE_VALUE = 1e6


def applying_to(config: Config) -> list[str]:
    return [name for name, applies in _FAULTS.items() if applies(config)]


def _had_small_steps(config: Config) -> bool:
    settings = config.settings
    return needs_compensation(build.rule(config), settings.discount, settings.steps, settings.dtype)


def _had_long_sums(config: Config) -> bool:
    settings = config.settings
    per_row = (
        settings.steps // max(settings.log_points, 1) * (settings.source in ("replay", "rollouts"))
    )
    terms = max(per_row, settings.time_limit or 0)
    if terms <= _MANY_TERMS or settings.dtype == "float64":
        return False
    return terms * _largest_whole_reward(config.problem) > _EXACT_INTEGERS


def _had_huge_values(config: Config) -> bool:
    if not isinstance(config.problem.env, FiniteMDP):
        return False
    return 0 < _HUGE_VALUE * (1 - config.settings.discount) < _largest_reward(config.problem)


def _had_mean_rewards(config: Config) -> bool:
    if config.settings.model != "learned" or not count_observations(config.problem.env):
        return False
    return _pays_by_outcome(config.problem, config.data)


def _had_coinciding_tiles(config: Config) -> bool:
    if (settings := config.settings).features != "tile":
        return False
    low = settings.ranges.split() if settings.ranges else getattr(config.problem.env, "low", None)
    axes = range(0 if low is None else np.size(low))
    return any(math.gcd(2 * axis + 1, settings.tilings) > 1 for axis in axes)


_FAULTS: dict[str, Callable[[Config], bool]] = {
    "small steps": _had_small_steps,
    "long sums": _had_long_sums,
    "huge values": _had_huge_values,
    "mean rewards": _had_mean_rewards,
    "coinciding tiles": _had_coinciding_tiles,
}


@lru_cache(1)
def _largest_reward(problem: Problem) -> float:
    return abs(problem.env.rewards).max()


@lru_cache(1)
def _largest_whole_reward(problem: Problem) -> float:
    """Infinite unless all are known to be whole numbers."""
    if isinstance(problem.env, FiniteMDP) and not (problem.env.rewards % 1).any():
        return _largest_reward(problem)
    return 1 if isinstance(problem.env, CartPole | Acrobot) else math.inf


@lru_cache(1)
def _pays_by_outcome(problem: Problem, data: Data | None) -> bool:
    """Whether some pair can pay more than one amount, as far as that can be told."""
    if data is not None and data.logs is not None:
        before, rewards, *_ = data.logs.experience
        paid = np.unique([before, data.logs.actions, rewards], axis=1)
        if np.unique(paid[:2], axis=1).shape[1] < paid.shape[1]:
            return True
    if not isinstance(env := problem.env, FiniteMDP):
        return problem.data is None and not getattr(env, "deterministic", False)
    if env.rewards.ndim == 2:
        return False
    possible = np.ma.masked_where(env.transitions == 0, env.rewards)
    return bool((possible.max(2) > possible.min(2)).any())
