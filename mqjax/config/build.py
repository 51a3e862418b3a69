"""Build an experiment's parts from its settings."""

import logging
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

import numpy as np

from mqjax import models, rules
from mqjax._util import checks
from mqjax._util.refusal import Refusal
from mqjax.config import sources
from mqjax.config.defaults import OF_MODELS
from mqjax.config.notes import Notes
from mqjax.config.resolve import OF_TREES, Config, Resolver
from mqjax.config.settings import read_ranges, single
from mqjax.envs.base import count_observations
from mqjax.features import Features, Function
from mqjax.features.tuples import Tuples, board_of
from mqjax.lookahead.shape import Lookahead
from mqjax.q.base import TrainableQ
from mqjax.q.files import load_q
from mqjax.q.linear import LinearQ
from mqjax.rules.schedules import checked_rate
from mqjax.training.experiment import Experiment
from mqjax.training.hyperparameters import Hyperparameters
from mqjax.training.requirements import check_discount, check_every_action


def experiment(settings: Mapping[str, Any]) -> Experiment:
    """The experiment that flat settings describe, such as {"problem": "star", "depth": 4}."""
    config, notes = Resolver()(asked := single(settings)), Notes()
    whole = assemble(config)
    notes.add(asked, config)
    for note in notes:
        logging.getLogger("mqjax").warning(note)
    return whole


def assemble(config: Config) -> Experiment:
    settings, env = config.settings, config.problem.env
    discount, rule, exploration = hyperparameters(config)
    whole = Experiment(
        env=env,
        q=q_function(config),
        source=sources.build(settings, config.problem, config.data, exploration),
        rule=rule,
        lookahead=Lookahead(**settings.model_dump(include=set(OF_TREES))),
        model=_model(config),
        discount=discount,
        steps=settings.steps,
        batch_size=settings.batch_size,
        block=settings.block,
        log_points=settings.log_points,
        dtype=settings.dtype,
        time_limit=settings.time_limit,
        eval_episodes=settings.eval_episodes or 0,
        act_depth=settings.act_depth,
        eval_depth=settings.eval_depth,
        learn_from=settings.learn_from,
    )
    if config.data and config.data.logs is None:
        check_every_action(config.data.arrays["actions"], env, whole.q)
    return whole


def hyperparameters(config: Config) -> Hyperparameters:
    settings = config.settings
    exploration = sources.exploration(settings)
    return Hyperparameters(
        check_discount(settings.discount, settings.dtype), rule(config), exploration
    )


def q_function(config: Config) -> TrainableQ:
    settings, problem, env = config.settings, config.problem, config.problem.env
    longest = 1.0
    if settings.feature_scale == "unit":
        longest = np.linalg.norm(np.asarray(problem.features), axis=-1).max() or 1.0
    made = _features(config, None if problem.features is None else problem.features / longest)
    q = made if isinstance(made, TrainableQ) else LinearQ.zeros(made, env.num_actions)
    if settings.initial_q is not None:
        return load_q(settings.initial_q, like=q)
    if settings.initial_weights is not None and "initial_weights" not in config.features.parameters:
        if not isinstance(q, LinearQ):
            raise Refusal(
                f"initial_weights={settings.initial_weights} is for linear features, and "
                f"features={settings.features!r} makes a network. Leave it out."
            )
        return q.with_weights(np.full(q.weights.shape, settings.initial_weights))
    if problem.initial_weights is None:
        return q
    if settings.features == "table":
        return q.with_weights(longest * problem.initial_weights)  # the same q at any scale
    if settings.features == "tabular" and problem.features is None:  # in the order of the rewards
        return q.with_weights(problem.initial_weights.reshape(env.num_states, -1).T)
    return q


def _features(config: Config, table: np.ndarray | None) -> Features | TrainableQ:
    """What is named either makes features or a q, or is itself a function of the observation."""
    settings, env, code = config.settings, config.problem.env, config.features
    box = [getattr(env, name, None) for name in ("low", "high")]
    low, high = read_ranges(settings.ranges) if settings.ranges else box
    offered = dict(settings, env=env, low=low, high=high)
    offered.update(num_states=count_observations(env), table=table)
    if isinstance(code.target, type) and issubclass(code.target, Tuples):
        offered["board"] = board_of(env)
    first = next(iter(code.parameters), None)
    if not (isinstance(code.target, type) or first is None or first in offered):
        wanted = code.wanted(offered)
        function = partial(code.target, **wanted) if wanted else code.target
        return Function(function, env, of_action=len(set(code.required) - wanted.keys()) == 2)
    if low is None and first == "low":
        raise Refusal(
            f"features={settings.features!r} needs ranges, since the observations of "
            f"{settings.problem} are unbounded. Give each element's usual range, as in "
            "ranges='-1:1 0:5', or use features='network'."
        )
    if not isinstance(made := code.call(**offered), Features | TrainableQ):
        raise Refusal(
            f"features={settings.features!r} made a {type(made).__name__}. Return a feature map, "
            "such as mq.features.Function(function, env), or a q such as mq.NetworkQ."
        )
    return made


def _model(config: Config) -> models.Model | None:
    if config.settings.model == "simulator":
        return None
    options = config.settings.model_dump(include=set(OF_MODELS), exclude_none=True)
    return models.make(config.problem.env, config.data.logs if config.data else None, **options)


def rule(config: Config) -> rules.Rule:
    settings = config.settings
    offered = dict(settings, optimizer=None)
    for name in "learning_rate", "second_rate":
        if (rate := offered[name]) is not None and settings.schedule == "decaying":
            offered[name] = rules.Decaying(checked_rate(name, rate), settings.decay_steps)
        if rate is not None and settings.schedule == "linear":
            offered[name] = rules.Linear(checked_rate(name, rate), settings.steps)
    if (clip := settings.gradient_clip) is not None:
        checks.scalar("gradient_clip", clip, "[0, inf)", "Use a norm such as 10, or 0 for none.")
    if settings.optimizer != "sgd" or clip:
        offered["optimizer"] = _optimizer(settings.optimizer, clip)
    return config.rule.call(**offered)


@cache  # the same function each time, so that runs can share a compilation
def _optimizer(name: str, clip: float | None) -> Callable[[Any], Any]:
    import optax  # a third of a second that most runs do not need

    if clip is None:
        return getattr(optax, name)
    return lambda rate: optax.chain(optax.clip_by_global_norm(clip), getattr(optax, name)(rate))
