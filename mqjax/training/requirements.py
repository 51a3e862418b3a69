"""What an experiment's parts ask of each other. All of it is checked before anything compiles."""

from typing import TYPE_CHECKING, Any

import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from mqjax._util import checks
from mqjax._util.refusal import Refusal
from mqjax.envs import FiniteMDP
from mqjax.envs.base import Environment, replaces_step
from mqjax.envs.experience import Unsimulated
from mqjax.envs.reading import has_masks, traced
from mqjax.q.base import TrainableQ
from mqjax.rules import Rule

if TYPE_CHECKING:
    from mqjax.training.experiment import Experiment

MAX_STEPS = 2_000_000_000  # the step counter is an int32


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


def check_combination(experiment: "Experiment") -> None:
    if isinstance(experiment.env, FiniteMDP) and replaces_step(experiment.env):
        raise Refusal(
            f"env={type(experiment.env).__name__} replaces the step of FiniteMDP, whose tables "
            "then give the wrong q*. Put the change in the tables, or hold the FiniteMDP as a "
            "field of an environment of your own."
        )
    if experiment.rule.needs_linear_q() and not experiment.q.is_linear:
        raise Refusal(
            f"rule={type(experiment.rule).__name__} is defined for fixed features, so it needs "
            "a linear q, not features='network'. Use another rule, or other features."
        )
    logged = experiment.source.logs is not None
    if logged and experiment.model is None and experiment.lookahead.depth > 1:
        raise Refusal(
            f"depth={experiment.lookahead.depth} needs a model, since logs hold no states that a "
            "simulator could go on from. Use model='learned', or depth=1."
        )
    if experiment.model and not logged and experiment.model.has_masks != has_masks(experiment.env):
        raise Refusal(
            "only one of the model and the environment knows of illegal actions. Make the "
            "model from this environment, and from logs that agree with it."
        )
    if not checks.is_traced(experiment.discount, experiment.env) and experiment.discount == 1:
        check_episodes_end(experiment.env, experiment.source.logs)
    if isinstance(experiment.env, Unsimulated) and (not logged or experiment.eval_episodes):
        experiment.env.refuse()
    _check_trees_can_grow(experiment)
    if experiment.source.gives_targets:
        _check_fixed_targets(experiment)


def _check_trees_can_grow(experiment: "Experiment") -> None:
    source, model, depth = experiment.source, experiment.model, experiment.lookahead.depth
    if experiment.learns_all and (model is not None or not source.has_states):
        raise Refusal(
            "learn_from='all' steps every action of a state in the simulator. Use "
            "model='simulator' and a source that keeps states, or learn_from='taken'."
        )
    if depth > 1 and model is None and not source.has_states:
        raise Refusal(
            f"depth={depth} needs states that the simulator can go on from, and "
            "store='transitions' keeps none. Use store='states', or model='learned'."
        )
    if experiment.act_depth and not source.plays:
        raise Refusal(
            f"act_depth={experiment.act_depth} has no use, since {type(source).__name__} does not "
            "play. Use Replay or Rollouts, or eval_depth."
        )


def _check_fixed_targets(experiment: "Experiment") -> None:
    rule = experiment.rule
    if experiment.model is not None:
        raise Refusal("model='learned' is not fitted on rollouts. Use source='replay' with it.")
    if rule.differentiates_target or type(rule).second_weights is not Rule.second_weights:
        raise Refusal(
            f"rule={type(rule).__name__} asks for targets at weights of its own, but rollouts fix "
            "theirs with the weights that played, as a target network would. Use "
            "rule='q-learning', or source='replay'."
        )
    if experiment.shape.double and experiment.source.bootstraps(experiment.context):
        raise Refusal(
            "estimator='double' does not reach the max from which a rollout's return bootstraps. "
            "Use sampling='common'; or learn_from='all' with trace=0; or source='replay'."
        )
    if experiment.clock.updates > MAX_STEPS:
        raise Refusal(
            f"steps={experiment.steps} makes {experiment.clock.updates:,} updates, past the limit "
            f"of {MAX_STEPS:,}. Use a larger batch_size, or fewer steps."
        )
