"""From settings to an experiment: fill in the defaults, then build the parts."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from mqjax import checks, problems
from mqjax.envs import FiniteMDP
from mqjax.features import Features, Gaussian, Table, Tabular
from mqjax.features.gaussian import default_width
from mqjax.lookahead import Lookahead
from mqjax.problems import Problem
from mqjax.q_functions import LinearQ
from mqjax.rules import Decaying, QLearning
from mqjax.settings import Seeds, Settings, by_name, parse
from mqjax.sources import Buffer, Distribution, Exploration, Replay, Source
from mqjax.training.experiment import BLOCK, Experiment, check_steps


def experiment(settings: Mapping[str, Any]) -> Experiment:
    """The experiment that flat settings describe, such as {"problem": "star", "depth": 4}."""
    values = by_name(settings)
    for name, value in values.items():
        if name in Seeds.model_fields or isinstance(value, list | tuple | range):
            raise ValueError(
                f"{name}={value!r} asks for several runs. Use mq.sweep, or give mq.experiment "
                "single values and mq.train a batch of keys."
            )
    return assemble(resolve(parse(Settings, values)))


def resolve(given: Settings) -> Settings:
    """The settings in effect: defaults filled in, and None for those that change nothing."""
    problem = problems.BY_NAME[given.problem]()
    values = {**problem.defaults, **given.model_dump(exclude_none=True)}

    def settle(applies: bool, **defaults: Any) -> None:
        values.update(
            {name: values.get(name, d) if applies else None for name, d in defaults.items()}
        )

    def require(name: str, options: list[str]) -> None:
        if values.setdefault(name, options[0]) not in options:
            raise ValueError(
                f"{name}={values[name]!r} does not suit problem={given.problem!r}. "
                f"Use one of: {', '.join(options)}."
            )

    if isinstance(problem.env, FiniteMDP):
        require("features", ["tabular"] if problem.features is None else ["table", "tabular"])
        require("source", ["distribution", "buffer", "replay"])
    else:
        require("features", ["gaussian"])
        require("source", ["replay", "buffer"])

    steps, replay = check_steps(values["steps"]), values["source"] == "replay"
    settle(values["features"] == "gaussian", bins=4, width=default_width(values.get("bins", 4)))
    settle(values["schedule"] == "decaying", decay_steps=300.0)
    settle(values["source"] != "distribution", buffer_size=max(steps // 5, 1))
    settle(replay, epsilon_start=1.0, epsilon_end=0.05, epsilon_fraction=0.5, block=BLOCK)
    collects = values["source"] == "buffer" and not isinstance(problem.env, FiniteMDP)
    settle(replay or collects, time_limit=problem.env.time_limit)
    values["breadth"] = Lookahead(given.depth, given.breadth).effective_breadth(problem.env)
    values["log_points"] = min(given.log_points, steps)
    return Settings(**values)


def assemble(resolved: Settings) -> Experiment:
    settings: Any = resolved  # what `resolve` left as None is never read
    problem = problems.BY_NAME[settings.problem]()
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
    match settings.features:
        case "gaussian":
            features = Gaussian(env.low, env.high, settings.bins, settings.width)
        case "table":
            features = Table(problem.features)
        case _:
            features = Tabular(env.num_states)
    q = LinearQ.zeros(features, env.num_actions)
    if settings.initial_weights is not None:
        return LinearQ(features, q.weights + settings.initial_weights)
    if settings.features == "table" and problem.initial_weights is not None:
        return LinearQ(features, problem.initial_weights)
    return q


def _source(settings: Any, problem: Problem, env: Any) -> Source:
    if settings.source == "replay":
        fix = "Use the share of the run in which ε falls, such as 0.5."
        fall = settings.steps * checks.scalar(
            "epsilon_fraction", settings.epsilon_fraction, "[0, 1]", fix
        )
        epsilon = Exploration(start=settings.epsilon_start, end=settings.epsilon_end, steps=fall)
        return Replay(settings.buffer_size, epsilon)
    # A fixed buffer is part of the problem, like a data set: every seed gets the same one.
    if not isinstance(env, FiniteMDP):
        return Buffer.from_random_play(jax.random.key(0), env, settings.buffer_size)
    live = np.repeat(~env.terminal[:, None], env.num_actions, axis=1)
    distribution = Distribution(
        live / live.sum() if problem.distribution is None else problem.distribution
    )
    if settings.source == "buffer":
        return Buffer.from_distribution(jax.random.key(0), distribution, settings.buffer_size)
    return distribution


def _rule(settings: Any) -> QLearning:
    rate, optimizer = settings.learning_rate, None
    if settings.schedule == "decaying":
        rate = Decaying(rate, settings.decay_steps)
    if settings.optimizer != "sgd":
        import optax  # a third of a second that most runs do not need

        optimizer = getattr(optax, settings.optimizer)
    return QLearning(rate, settings.eta, optimizer)
