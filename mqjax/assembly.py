"""Build an experiment's parts from its settings."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from mqjax import checks, rules
from mqjax.configs import Config, find_problem, resolve
from mqjax.envs import FiniteMDP
from mqjax.features import Features, Gaussian, Table, Tabular
from mqjax.lookahead import Lookahead
from mqjax.problems import Problem
from mqjax.q_functions import LinearQ
from mqjax.rules.base import checked_rate
from mqjax.settings import Seeds, Settings, by_name, parse
from mqjax.sources import Buffer, Distribution, Exploration, Replay, Source
from mqjax.training.experiment import BLOCK, Experiment, check_discount


def experiment(settings: Mapping[str, Any]) -> Experiment:
    """The experiment that flat settings describe, such as {"problem": "star", "depth": 4}."""
    values = by_name(settings)
    for name, value in values.items():
        if name in Seeds.model_fields or isinstance(value, list | tuple | range):
            raise ValueError(
                f"{name}={value!r} asks for several runs. Use mq.sweep, or give mq.experiment "
                "single values and mq.train a batch of keys."
            )
    given = parse(Settings, values)
    return assemble(resolve(given, *find_problem(given.problem)))


def assemble(config: Config) -> Experiment:
    settings, problem = config
    return Experiment(
        env=(env := _environment(settings, problem)),
        q=_q_function(settings, problem),
        source=_source(settings, problem, env),
        rule=_rule(settings),
        lookahead=Lookahead(settings.depth, settings.breadth),
        discount=settings.discount,
        steps=settings.steps,
        batch_size=settings.batch_size,
        block=BLOCK if settings.block is None else settings.block,
        log_points=settings.log_points,
        dtype=settings.dtype,
    )


def dials(settings: Any) -> tuple[Any, ...]:
    """`assemble(…).dials()`, without building the rest."""
    exploration = [_exploration(settings)] if settings.source == "replay" else []
    return check_discount(settings.discount, settings.dtype), _rule(settings), *exploration


def _environment(settings: Any, problem: Problem) -> Any:
    env = problem.env
    if settings.time_limit in (None, env.time_limit):
        return env
    if isinstance(env, FiniteMDP):
        return FiniteMDP(env.transitions, env.rewards, env.terminal, env.start, settings.time_limit)
    return dataclasses.replace(env, time_limit=settings.time_limit)


def _q_function(settings: Any, problem: Problem) -> LinearQ:
    env: Any = problem.env
    features: Features
    longest = 1.0
    match settings.features:
        case "gaussian":
            features = Gaussian(env.low, env.high, settings.bins, settings.width)
        case "table":
            table: Any = problem.features
            if settings.feature_scale == "unit":
                longest = np.linalg.norm(table, axis=-1).max() or 1.0
            features = Table(table / longest)
        case _:
            features = Tabular(env.num_states)
    q = LinearQ.zeros(features, env.num_actions)
    if settings.initial_weights is not None:
        return LinearQ(features, q.weights + settings.initial_weights)
    if problem.initial_weights is None:
        return q
    if settings.features == "table":
        return LinearQ(features, longest * problem.initial_weights)  # the same q at any scale
    if problem.features is None:  # one weight per pair, in the order of the rewards
        return LinearQ(features, problem.initial_weights.reshape(env.num_states, -1).T)
    return q


def _exploration(settings: Any) -> Exploration:
    fix = "Use the share of the run in which ε falls, such as 0.5."
    share = checks.scalar("epsilon_fraction", settings.epsilon_fraction, "[0, 1]", fix)
    fall = share * settings.steps
    return Exploration(start=settings.epsilon_start, end=settings.epsilon_end, steps=fall)


def _source(settings: Any, problem: Problem, env: Any) -> Source:
    if settings.source == "replay":
        return Replay(settings.buffer_size, _exploration(settings))
    if not isinstance(env, FiniteMDP):
        return Buffer.from_random_play(_fixed_key(), env, settings.buffer_size)
    live = np.repeat(~env.terminal[:, None], env.num_actions, axis=1)
    distribution = Distribution(
        live / live.sum() if problem.distribution is None else problem.distribution
    )
    if settings.source == "buffer":
        return Buffer.from_distribution(_fixed_key(), distribution, settings.buffer_size)
    return distribution


def _fixed_key() -> jax.Array:
    """A fixed buffer is part of the problem, like a data set: every seed gets the same one."""
    return jax.random.key(0, impl="threefry2x32")


def _rule(settings: Any) -> rules.Rule:
    def scheduled(name: str) -> Any:
        rate = checked_rate(name, getattr(settings, name))
        return (
            rate if settings.schedule == "constant" else rules.Decaying(rate, settings.decay_steps)
        )

    optimizer = None
    if settings.optimizer != "sgd":
        import optax  # a third of a second that most runs do not need

        optimizer = getattr(optax, settings.optimizer)
    # A rule's own fields are named after their settings.
    kind = rules.BY_NAME[settings.rule]
    fields: dict[str, Any] = {
        field.name: getattr(settings, field.name) for field in dataclasses.fields(kind)
    }
    rates = {name: scheduled(name) for name in fields if name.endswith("_rate")}
    fields.update(rates, optimizer=optimizer)
    return kind(**fields)
