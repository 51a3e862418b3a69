"""The source of pairs that settings describe, and the settings that apply to it."""

from typing import Any

import jax
import numpy as np

from mqjax._util import checks
from mqjax.config.defaults import OF_ROLLOUTS, Values
from mqjax.config.problems import Problem
from mqjax.config.problems.data import Data
from mqjax.envs import FiniteMDP
from mqjax.sources import Buffer, Distribution, Exploration, Replay, Rollouts, Source
from mqjax.sources.base import BLOCK

_ROLLOUT_DEFAULTS = {"actors": 16, "horizon": 16, "epochs": 1, "trace": 0.0, "n_step": 1}


def settle(values: Values, problem: Problem, data: Data | None) -> None:
    finite, logs = isinstance(problem.env, FiniteMDP), data and data.logs
    own = ["distribution", "buffer", "replay"] if finite else ["replay", "buffer"]
    if logs:
        values["model"] = values["model"] if "model" in values.chosen else "learned"
        # With another source, the logs serve only to fit the model beforehand.
        own = ["logged", *own] if values["model"] == "learned" else ["logged"]
    values.require("source", own if logs else ["buffer"] if data else [*own, "rollouts"])

    source, learned = values["source"], values["model"] == "learned"
    replay, rollouts = source == "replay", source == "rollouts"
    collects = source == "buffer" and bool(logs or not data)
    values.settle(rollouts, **_ROLLOUT_DEFAULTS)
    if rollouts:
        if "horizon" not in values.asked:  # so that a short trial run still fits one
            fitting = values["steps"] // max(values["actors"], 1)
            values["horizon"] = min(values["horizon"], max(fitting, 1))
        if values["horizon"] == 1 and "trace" not in values.asked:
            values["trace"] = 0.0
        # A run is a whole number of rollouts.
        clock = _rollouts(values, 0.0).clock(values["steps"], values["batch_size"], None)
        values["steps"], values["log_points"] = clock.steps, min(values["log_points"], clock.stops)

    fifth = max(values["steps"] // 5, 1)
    values.settle(replay or collects, buffer_size=fifth if replay else min(fifth, 100_000))
    values.settle(replay or rollouts, epsilon_start=1.0, epsilon_end=0.05, epsilon_fraction=0.5)
    if values["epsilon_fraction"] == 0:
        values["epsilon_start"] = values["epsilon_end"]
    block = Replay(values["buffer_size"], 0).default_block if replay else BLOCK
    values.settle(replay or (learned and source in ("distribution", "buffer")), block=block)
    grows_trees = values["depth"] > 1 or values["learn_from"] == "all"
    if not replay or learned or (grows_trees and "store" not in values.asked):
        values.reset("store")

    values["eval_episodes"] = values["eval_episodes"] or None
    has_episodes = replay or rollouts or (collects and not finite) or values["eval_episodes"]
    values.settle(has_episodes, time_limit=getattr(problem.env, "time_limit", None))
    values.settle(values["eval_episodes"], eval_depth=None)
    if not (replay or rollouts):
        values.settle(values["eval_episodes"], eval_depth=values["act_depth"])
        values.reset("act_depth")
    if values["eval_depth"] == values["act_depth"]:
        values["eval_depth"] = None


def exploration(settings: Any) -> Exploration | None:
    if settings.epsilon_end is None:
        return None
    fix = "Use the share of the run in which ε falls, such as 0.5."
    fall = checks.scalar("epsilon_fraction", settings.epsilon_fraction, "[0, 1]", fix)
    return Exploration(
        start=settings.epsilon_start, end=settings.epsilon_end, steps=fall * settings.steps
    )


def build(settings: Any, problem: Problem, data: Data | None, epsilon: Any) -> Source:
    env = problem.env
    if settings.source == "replay":
        return Replay(settings.buffer_size, epsilon, store=settings.store)
    if settings.source == "rollouts":
        return _rollouts(dict(settings), epsilon)
    if data and data.logs is None:
        return Buffer.from_columns(env, **data.arrays)
    if data and data.logs and settings.source == "logged":
        return data.logs
    if not isinstance(env, FiniteMDP):
        return Buffer.from_random_play(_fixed_key(), env, settings.buffer_size, settings.time_limit)
    live = np.repeat(~env.terminal[:, None], env.num_actions, axis=1)
    live &= True if env.legal is None else env.legal
    uniform = live / live.sum()
    distribution = Distribution(uniform if problem.distribution is None else problem.distribution)
    if settings.source == "buffer":
        return Buffer.from_distribution(_fixed_key(), distribution, settings.buffer_size)
    return distribution


def _rollouts(values: dict[str, Any], epsilon: Any) -> Rollouts:
    return Rollouts(**{name: values[name] for name in OF_ROLLOUTS}, epsilon=epsilon)


def _fixed_key() -> jax.Array:
    """A fixed buffer is part of the problem, like a data set: every seed gets the same one."""
    return jax.random.key(0, impl="threefry2x32")
