"""An experiment: everything that determines a run, apart from its seed."""

from typing import Any

import equinox as eqx
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, PyTree

from mqjax import checks
from mqjax.envs.base import Environment, check_interface
from mqjax.lookahead import Lookahead
from mqjax.q_functions import LinearQ
from mqjax.rules import Rule
from mqjax.sources import Replay, Source
from mqjax.spelling import choice

MAX_STEPS = 2_000_000_000  # the step counter is an int32
BLOCK, MAX_BLOCK, MAX_BATCH = 32, 4096, 2**16


def check_steps(steps: int) -> int:
    return checks.count("steps", steps, "Use the number of updates.", most=MAX_STEPS)


def check_discount(discount: ArrayLike, dtype: str = "float64") -> Float[Array, ""]:
    checked = checks.scalar("discount", discount, "[0, 1)", "Use one such as 0.99.")
    if not checks.is_traced(checked) and checked.astype(dtype) == 1:
        raise ValueError(f"discount={discount!r} rounds to 1 in {dtype}. Use dtype='float64'.")
    return checked


class Experiment(eqx.Module):
    """Four independent choices on one environment: q-function, source, lookahead and rule.

    Args:
        q: the features and the initial weights.
        steps: weight updates, each after one step of play if the source is `Replay`.
        batch_size: pairs averaged in one update.
        block: steps whose pairs are drawn together. Only `Replay`'s results depend on it.
        log_points: rows of metrics, evenly spaced, at most `steps`. They never alter learning.
    """

    env: Environment
    q: LinearQ
    source: Source
    rule: Rule
    lookahead: Lookahead
    discount: Float[Array, ""]
    steps: int = eqx.field(static=True)
    batch_size: int = eqx.field(static=True)
    block: int = eqx.field(static=True)
    log_points: int = eqx.field(static=True)
    dtype: str = eqx.field(static=True)

    def __init__(
        self,
        *,
        env: Environment,
        q: LinearQ,
        source: Source,
        rule: Rule,
        discount: ArrayLike,
        steps: int,
        lookahead: Lookahead | None = None,
        batch_size: int = 1,
        block: int = BLOCK,
        log_points: int = 100,
        dtype: str = "float32",
    ) -> None:
        check_interface(env)
        self.env = env
        self.q = checks.instance("q", q, LinearQ, "mq.LinearQ(features, weights)")
        self.source = checks.instance("source", source, Source, "one from mq.sources")
        self.rule = checks.instance("rule", rule, Rule, "one from mq.rules")
        lookahead = Lookahead() if lookahead is None else lookahead
        self.lookahead = checks.instance("lookahead", lookahead, Lookahead, "mq.Lookahead(depth)")
        self.steps = check_steps(steps)
        self.batch_size = checks.count("batch_size", batch_size, "Use 1, say.", most=MAX_BATCH)
        self.block = checks.count("block", block, "Use the default, 32.", most=MAX_BLOCK)
        self.log_points = min(checks.count("log_points", log_points, "Use 100."), self.steps)
        self.dtype = choice("dtype", getattr(dtype, "__name__", dtype), ("float32", "float64"))
        self.discount = check_discount(discount, self.dtype)

        self.lookahead.check_size(env)
        self.q.check_fits(env)
        self.source.check_fits(env)

    @property
    def plays(self) -> bool:
        return isinstance(self.source, Replay)

    @property
    def calls_per_step(self) -> int:
        """Simulator calls: every node of every tree, and the step of play."""
        return self.batch_size * self.lookahead.simulator_calls(self.env) + self.plays

    @property
    def leaves_per_step(self) -> int:
        return self.batch_size * self.lookahead.leaves(self.env)

    @property
    def blocks(self) -> int:
        return -(-self.steps // self.block)

    @property
    def logged_steps(self) -> Int[np.ndarray, " log_points"]:
        return np.arange(1, self.log_points + 1) * self.steps // self.log_points

    def dials(self) -> tuple[PyTree, ...]:
        """The parts in which runs that share one `vmap` may differ."""
        exploration = (self.source.epsilon,) if isinstance(self.source, Replay) else ()
        return self.discount, self.rule, *exploration

    def with_dials(self, dials: Any) -> "Experiment":
        return eqx.tree_at(Experiment.dials, self, dials)
