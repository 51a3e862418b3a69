"""When a run's steps are too small for float32, so that its weights need compensated sums."""

from typing import Any

import jax
import numpy as np

from mqjax._util import checks
from mqjax.rules import Rule

# Rounding can take up to 0.6% of a step that changes a weight by this share of its size.
_SMALL_SHARE = 1e-5
# In fewer steps, a run with a contraction that slow ends before rounding can hold it back.
_LONG_RUN = 10**6


def needs_compensation(rule: Rule, discount: Any, steps: int, dtype: str) -> bool:
    """Only then, since compensation makes every update dense."""
    if dtype == "float64":
        return False
    halfway: Any = np.int32(steps // 2)
    with jax.ensure_compile_time_eval():
        rate, second_rate = (
            x(halfway) if callable(x) else x for x in (rule.learning_rate, rule.second_step)
        )
    is_long = steps > _LONG_RUN and rule.optimizer is None
    if checks.is_traced(rate, second_rate, rule.eta, discount):
        return is_long or checks.is_traced(rule.eta) or bool(np.any(rule.eta))
    rate = np.asarray(rate, float)
    shares = [rate, rate * np.asarray(rule.eta), rate * (1 - np.asarray(discount)) * is_long]
    shares += [] if second_rate is None else [np.asarray(second_rate)]
    return any(((share > 0) & (share < _SMALL_SHARE)).any() for share in shares)
