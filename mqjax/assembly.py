"""From settings to an experiment: fill in the defaults, then build the parts."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from mqjax import checks, mdp_files, problems, rules
from mqjax.envs import FiniteMDP
from mqjax.features import Features, Gaussian, Table, Tabular
from mqjax.features.gaussian import default_width
from mqjax.lookahead import Lookahead
from mqjax.problems import Problem
from mqjax.q_functions import LinearQ
from mqjax.rules.base import checked_rate
from mqjax.settings import Seeds, Settings, by_name, is_mdp_file, parse
from mqjax.sources import Buffer, Distribution, Exploration, Replay, Source
from mqjax.spelling import choice
from mqjax.training.experiment import BLOCK, Experiment, check_discount, check_steps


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


class Config(NamedTuple):
    """The settings in effect, with the problem as it stood when they were read."""

    settings: Any  # a `Settings`, with None just where it is never read
    problem: Problem

    @property
    def id(self) -> str:
        """A hash of what determines the results: the problem's arrays count, its name does not.

        Settings at their declared defaults are left out, so that adding one changes no id.
        """
        values = self.settings.model_dump(exclude={"problem"}, exclude_defaults=True)
        text = json.dumps(values, sort_keys=True) + self.problem.fingerprint
        # The letter keeps a spreadsheet from reading an id as a number.
        return "c" + hashlib.sha256(text.encode()).hexdigest()[:15]


def find_problem(name: str) -> tuple[str, Problem]:
    """The problem that `name` stands for, and that name as results will show it."""
    if is_mdp_file(name):
        return name, mdp_files.read(name)
    name = choice("problem", name, problems.BY_NAME, ", or an MDP file (.json or .npz)")
    return name, problems.BY_NAME[name]()


def resolve(given: Settings, name: str, problem: Problem) -> Config:
    """Fill in the defaults, and set to None whatever would change nothing."""
    values = {**problem.defaults, **given.model_dump(exclude_none=True), "problem": name}

    def settle(applies: bool, **defaults: Any) -> None:
        for setting, default in defaults.items():
            values[setting] = values.get(setting, default) if applies else None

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
    rule, rate = given.rule, values["learning_rate"]
    two_speeds = rule in ("coupled", "greedy-gq")  # whose second weights need |φ| ≤ 1
    if values["features"] != "table":
        values["feature_scale"] = "raw"
    elif two_speeds and "feature_scale" not in given.model_fields_set:
        values["feature_scale"] = "unit"
    second_rate = float(f"{min(5 * rate, 1) if rule == 'greedy-gq' else rate / 5:.12g}")
    settle(two_speeds or rule == "regularized-target", second_rate=second_rate)
    settle(
        rule == "target-network",
        target_period=100,
        clip=_largest_value(problem, values["discount"]),
    )
    settle(rule == "regularized-target", inner_radius=None, outer_radius=None)
    values["eta"] = given.eta if rule in ("q-learning", "regularized-target") else 0.0
    settle(values["schedule"] == "decaying", decay_steps=300.0)
    fifth = max(steps // 5, 1)
    settle(values["source"] != "distribution", buffer_size=fifth if replay else min(fifth, 100_000))
    settle(replay, epsilon_start=1.0, epsilon_end=0.05, epsilon_fraction=0.5, block=BLOCK)
    if values["epsilon_fraction"] == 0:
        values["epsilon_start"] = values["epsilon_end"]
    collects = values["source"] == "buffer" and not isinstance(problem.env, FiniteMDP)
    settle(replay or collects, time_limit=problem.env.time_limit)
    values["breadth"] = Lookahead(given.depth, given.breadth).effective_breadth(problem.env)
    values["log_points"] = min(given.log_points, steps)
    return Config(Settings(**values), problem)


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


def _largest_value(problem: Problem, discount: float) -> float:
    """max |r| / (1 − γ). Without rewards that would be 0 and give the answer away, so |r| is 1."""
    reward = abs(problem.env.rewards).max() if isinstance(problem.env, FiniteMDP) else 1
    return float(f"{(reward or 1) / (1 - check_discount(discount)):.12g}")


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
