"""The settings in effect: defaults filled in, the rest dropped, and an id for the result."""

import hashlib
import json
from typing import Any, NamedTuple

from mqjax import mdp_files, problems
from mqjax.envs import FiniteMDP
from mqjax.features.gaussian import default_width
from mqjax.lookahead import Lookahead
from mqjax.problems import Problem
from mqjax.settings import Settings, is_mdp_file
from mqjax.spelling import choice
from mqjax.training.experiment import BLOCK, check_discount, check_steps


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


def _largest_value(problem: Problem, discount: float) -> float:
    """max |r| / (1 − γ). Without rewards that would be 0 and give the answer away, so |r| is 1."""
    reward = abs(problem.env.rewards).max() if isinstance(problem.env, FiniteMDP) else 1
    return float(f"{(reward or 1) / (1 - check_discount(discount)):.12g}")
