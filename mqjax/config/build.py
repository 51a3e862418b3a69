"""Build an experiment's parts from its settings."""

import logging
from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import numpy as np

from mqjax import models, rules
from mqjax._util import checks
from mqjax._util.refusal import Refusal
from mqjax.config.notes import Notes
from mqjax.config.resolve import OF_MODELS, OF_TREES, Config, Resolver
from mqjax.config.settings import read_ranges, single
from mqjax.envs import FiniteMDP
from mqjax.envs.base import count_observations
from mqjax.features import Features, Function
from mqjax.lookahead.shape import Lookahead
from mqjax.q.base import TrainableQ
from mqjax.q.linear import LinearQ
from mqjax.rules.schedules import checked_rate
from mqjax.sources import Buffer, Distribution, Exploration, Replay, Source
from mqjax.training.experiment import Experiment, check_discount, check_every_action
from mqjax.training.hyperparameters import Hyperparameters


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
        source=_source(config, exploration),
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
    )
    if config.data and config.data.logs is None:
        check_every_action(config.data.arrays["actions"], env, whole.q)
    return whole


def hyperparameters(config: Config) -> Hyperparameters:
    settings = config.settings
    exploration = None if settings.epsilon_end is None else _exploration(settings)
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


def _exploration(settings: Any) -> Exploration:
    fix = "Use the share of the run in which ε falls, such as 0.5."
    share = checks.scalar("epsilon_fraction", settings.epsilon_fraction, "[0, 1]", fix)
    fall = share * settings.steps
    return Exploration(start=settings.epsilon_start, end=settings.epsilon_end, steps=fall)


def _source(config: Config, exploration: Any) -> Source:
    settings, problem, data, env = config.settings, config.problem, config.data, config.problem.env
    if settings.source == "replay":
        return Replay(settings.buffer_size, exploration)
    if data and data.logs is None:
        return Buffer.from_columns(env, **data.arrays)
    if data and data.logs and settings.source == "logged":
        return data.logs
    if not isinstance(env, FiniteMDP):
        return Buffer.from_random_play(_fixed_key(), env, settings.buffer_size, settings.time_limit)
    live = np.repeat(~env.terminal[:, None], env.num_actions, axis=1)
    live &= True if env.legal is None else env.legal
    distribution = Distribution(
        live / live.sum() if problem.distribution is None else problem.distribution
    )
    if settings.source == "buffer":
        return Buffer.from_distribution(_fixed_key(), distribution, settings.buffer_size)
    return distribution


def _fixed_key() -> jax.Array:
    """A fixed buffer is part of the problem, like a data set: every seed gets the same one."""
    return jax.random.key(0, impl="threefry2x32")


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
    if settings.optimizer != "sgd":
        import optax  # a third of a second that most runs do not need

        offered["optimizer"] = getattr(optax, settings.optimizer)
    return config.rule.call(**offered)
