"""An experiment: everything that determines a run, apart from its seed."""

from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from mqjax._util import checks
from mqjax._util.refusal import Refusal
from mqjax._util.spelling import choice
from mqjax.envs import FiniteMDP
from mqjax.envs.adapters.gymnax import as_environment
from mqjax.envs.base import Environment, replaces_step
from mqjax.envs.check import refuse_unsound
from mqjax.envs.episodes import episode_limit, required_limit
from mqjax.envs.experience import Unsimulated
from mqjax.envs.precision import for_present_mode
from mqjax.envs.reading import has_masks, traced
from mqjax.lookahead.shape import Lookahead, Shape
from mqjax.models import Model
from mqjax.q.base import TrainableQ
from mqjax.rules import Rule
from mqjax.sources import Source
from mqjax.sources.base import Context
from mqjax.training.hyperparameters import Hyperparameters

MAX_STEPS = 2_000_000_000  # the step counter is an int32
MAX_BLOCK, MAX_BATCH = 4096, 2**16


def check_steps(steps: int) -> int:
    return checks.count("steps", steps, "Use the number of updates.", most=MAX_STEPS)


def check_discount(discount: ArrayLike, dtype: str = "float64") -> Float[Array, ""]:
    checked = checks.scalar("discount", discount, "[0, 1]", "Use one such as 0.99.")
    if not checks.is_traced(checked) and checked < 1 and checked.astype(dtype) == 1:
        raise Refusal(f"discount={discount!r} rounds to 1 in {dtype}. Use dtype='float64'.")
    return checked


def check_episodes_end(env: Environment, logs: Any) -> None:
    """Without a discount, values are finite only if they do. A time limit is not an end."""
    if isinstance(env, FiniteMDP):
        return env.check_undiscounted()
    if logs is None:
        may_end = not traced(env).never_ends
    else:
        may_end = checks.is_traced(logs) or logs.experience.terminated.any()
    if not may_end:
        raise Refusal(
            "discount=1 needs episodes that end, and these never terminate: a time limit does not "
            "count. Use a discount below 1, such as 0.99."
        )


def check_every_action(actions: Any, env: Environment, q: TrainableQ, legal: Any = None) -> None:
    """An action that data never shows is never trained, and yet takes part in every max."""
    if checks.is_traced(actions) or q.generalises_over_actions:
        return
    possible = np.arange(env.num_actions) if legal is None else np.flatnonzero(legal.any(0))
    if len(missing := np.setdiff1d(possible, actions)):
        raise Refusal(
            f"actions never holds {missing[0]}, so that action would keep its initial q and could "
            f"win every max. Number the actions from 0, and give data for each of the "
            f"{env.num_actions}."
        )


class Experiment(eqx.Module):
    """Four independent choices on one environment: q-function, source, lookahead and rule.

    Args:
        q: the features or the network, and the initial weights.
        model: learns from the real steps, and grows the tree below them. By default `env` does.
        steps: weight updates, each after one step of play if the source is `Replay`.
        batch_size: pairs averaged in one update.
        block: steps whose pairs are drawn together. `Replay` and models refresh that often. By
            default it is 32, or the capacity of a smaller `Replay`.
        log_points: rows of metrics, evenly spaced, at most `steps`. They never alter learning.
        time_limit: steps at which an episode is cut, in place of the environment's own.
        eval_episodes: greedy episodes played for each row of metrics.
    """

    env: Environment
    q: TrainableQ
    source: Source
    rule: Rule
    lookahead: Lookahead
    model: Model | None
    discount: Float[Array, ""]
    steps: int = eqx.field(static=True)
    batch_size: int = eqx.field(static=True)
    block: int = eqx.field(static=True)
    log_points: int = eqx.field(static=True)
    dtype: str = eqx.field(static=True)
    time_limit: int | None = eqx.field(static=True)
    eval_episodes: int = eqx.field(static=True)

    def __init__(
        self,
        *,
        env: Environment,
        q: TrainableQ,
        source: Source,
        rule: Rule,
        discount: ArrayLike,
        steps: int,
        lookahead: Lookahead | None = None,
        model: Model | None = None,
        batch_size: int = 1,
        block: int | None = None,
        log_points: int = 100,
        dtype: str = "float32",
        time_limit: int | None = None,
        eval_episodes: int = 0,
    ) -> None:
        env = as_environment(env)
        self.dtype = choice("dtype", getattr(dtype, "__name__", dtype), ("float32", "float64"))
        with jax.enable_x64(self.dtype == "float64"):
            self.env = env = for_present_mode(env)
        self.q = checks.instance("q", q, TrainableQ, "mq.LinearQ or mq.NetworkQ")
        self.source = checks.instance("source", source, Source, "one from mq.sources")
        self.rule = checks.instance("rule", rule, Rule, "one from mq.rules")
        lookahead = Lookahead() if lookahead is None else lookahead
        self.lookahead = checks.instance("lookahead", lookahead, Lookahead, "mq.Lookahead(depth)")
        self.model = model and checks.instance("model", model, Model, "one from mq.models")
        if model is not None and model.logs is None and source.logs is not None:
            self.model = model.with_logs(env, source.logs)
        self.model = self.model and self.model.with_sampling(lookahead.sampling)
        self.steps = check_steps(steps)
        self.batch_size = checks.count("batch_size", batch_size, "Use 1, say.", most=MAX_BATCH)
        block = source.default_block if block is None else block
        self.block = checks.count("block", block, "Use the default, 32.", most=MAX_BLOCK)
        self.log_points = min(checks.count("log_points", log_points, "Use 100."), self.steps)
        self.discount = check_discount(discount, self.dtype)
        fix = "Use 10, say, or 0 for none."
        self.eval_episodes = checks.count("eval_episodes", eval_episodes, fix, least=0, most=4096)
        limit = (required_limit if eval_episodes else episode_limit)(env, time_limit)
        self.time_limit = None if checks.is_traced(limit) else limit  # see `context`

        self._check_combination()
        refuse_unsound(env, looks_ahead=self.model is None and self.lookahead.depth > 1)
        self.lookahead.check_size(self.model or env)
        for part in filter(None, (self.q, self.source, self.model)):
            part.check_fits(env)
        if source.logs is not None:
            check_every_action(source.logs.actions, env, q, source.logs.experience.legal)
        if rule.bound is not None or q.bound is not None:
            self.q = q.with_bound(rule.bound)

    def _check_combination(self) -> None:
        if isinstance(self.env, FiniteMDP) and replaces_step(self.env):
            raise Refusal(
                f"env={type(self.env).__name__} replaces the step of FiniteMDP, whose tables then "
                "give the wrong q*. Put the change in the tables, or hold the FiniteMDP as a field "
                "of an environment of your own."
            )
        if self.rule.needs_linear and not self.q.is_linear:
            raise Refusal(
                f"rule={type(self.rule).__name__} is defined for fixed features, so it needs "
                "a linear q, not features='network'. Use another rule, or other features."
            )
        logged = self.source.logs is not None
        if logged and self.model is None and self.lookahead.depth > 1:
            raise Refusal(
                f"depth={self.lookahead.depth} needs a model, since logs hold no states that a "
                "simulator could go on from. Use model='learned', or depth=1."
            )
        if self.model and not logged and self.model.has_masks != has_masks(self.env):
            raise Refusal(
                "only one of the model and the environment knows of illegal actions. Make the "
                "model from this environment, and from logs that agree with it."
            )
        if not checks.is_traced(self.discount, self.env) and self.discount == 1:
            check_episodes_end(self.env, self.source.logs)
        if isinstance(self.env, Unsimulated) and (not logged or self.eval_episodes):
            self.env.refuse()

    @property
    def context(self) -> Context:
        has_model, limit = self.model is not None, episode_limit(self.env, self.time_limit)
        return Context(self.env, self.block, self.batch_size, self.dtype, limit, has_model)

    @property
    def shape(self) -> Shape:
        """Of each tree."""
        return self.lookahead.shape(self.model or self.env)

    @property
    def leaves_per_step(self) -> int:
        return self.batch_size * self.shape.leaves

    def simulator_calls(self, steps: Any) -> Any:
        """Steps of the true environment in the first `steps` steps of a run, without evaluation."""
        return self.source.simulator_calls(self.context, steps, self.shape.nodes)

    @property
    def blocks(self) -> int:
        return -(-self.steps // self.block)

    @property
    def logged_steps(self) -> Int[np.ndarray, " log_points"]:
        return np.arange(1, self.log_points + 1) * self.steps // self.log_points

    @property
    def hyperparameters(self) -> Hyperparameters:
        return Hyperparameters(self.discount, self.rule, self.source.exploration)

    def with_hyperparameters(self, given: Hyperparameters) -> "Experiment":
        parts = given.discount, given.rule, self.source.with_exploration(given.exploration)
        return eqx.tree_at(lambda e: (e.discount, e.rule, e.source), self, parts)
