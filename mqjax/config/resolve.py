"""The settings in effect: defaults filled in, the rest dropped."""

from functools import cache
from typing import Any, NamedTuple

from mqjax import models
from mqjax._util.refusal import Refusal
from mqjax.config import catalog, problems, sources, user_code
from mqjax.config.defaults import OF_FEATURES, OF_MODELS, OF_RULES, Values, features_for
from mqjax.config.problems import Problem, files
from mqjax.config.problems.data import Data
from mqjax.config.settings import Settings
from mqjax.config.user_code import Plugin
from mqjax.envs.base import count_observations, is_deterministic
from mqjax.lookahead.shape import Lookahead
from mqjax.rules import Rule

OF_TREES = "depth", "breadth", "beam", "estimator", "sampling"


class Config(NamedTuple):
    """The settings in effect, with the files and code that they name, as those were when read."""

    settings: Any  # a `Settings`, with None just where it is never read
    problem: Problem
    features: Plugin
    rule: Plugin
    data: Data | None

    @property
    def users_code(self) -> list[Plugin]:
        parts = self.problem.code, self.features, self.rule
        return [part for part in parts if part is not None and part.is_users]


class Resolver:
    """Turns settings into configs, reading each problem, module and file only once."""

    def __init__(self) -> None:
        self._problem, self._code = cache(problems.find), cache(user_code.load)
        self._data, self._model = cache(files.read_data), cache(_learned_model)

    def __call__(self, given: Settings) -> Config:
        """Fill in the defaults, and set to None whatever would change nothing."""
        name, env_params, problem = self._problem(given.problem, given.env_params)
        chosen = features_for(given, problem)
        features = self._part("features", chosen, catalog.FEATURES)
        values = Values(given, problem, chosen, features)
        values["problem"], values["env_params"] = name, env_params
        rule = self._part("rule", values["rule"], catalog.RULES)
        data = problem.data
        if data is None or values["data"] != problem.defaults["data"]:
            data = self._data(values["data"]) if values["data"] else None
        before = dict(values)
        _settle_features(values, features, problem)
        _settle_rule(values, rule, problem)
        # A part of the user's may name a setting that belongs to the other part.
        for part, others in (features, OF_RULES), (rule, OF_FEATURES):
            for setting in part.parameters.keys() & others:
                values[setting] = before[setting] if values[setting] is None else values[setting]
        sources.settle(values, problem, data)

        learned = values["model"] == "learned"
        parameters = user_code.parameters_of(models.suiting(problem.env))
        values.settle_for(parameters if learned else {}, OF_MODELS)
        values.settle(values["data"] and values["model_updates"], model_updates=None)
        world = self._model(problem, data) if learned else problem.env
        values.update(_effective_tree(values, world))
        values["log_points"] = min(values["log_points"], values["steps"])
        return Config(Settings(**values), problem, features, rule, data)

    def _part(self, setting: str, name: str, built_in: dict[str, str]) -> Plugin:
        return self._code(setting, built_in.get(name, name))


def _settle_features(values: Values, features: Plugin, problem: Problem) -> None:
    if not features.is_users:
        finite = ["tabular"] if problem.features is None else ["table", "tabular"]
        others = [name for name in catalog.FEATURES if name not in ("table", "tabular")]
        values.require(
            "features", [*finite, "network"] if count_observations(problem.env) else others
        )
    values.settle_for(features.parameters, OF_FEATURES)
    values.derive_for(features, problem.env)
    if "layer_norm" not in values.chosen:
        values["layer_norm"] = bool(features.parameters.get("layer_norm"))
    values.reset(*{"norm", "layer_norm"} - features.parameters.keys())
    values.settle("low" in features.parameters and not count_observations(problem.env), ranges=None)
    values.settle(values["network"] != "cnn", ranges=None)
    values.settle(
        getattr(features.owner, "is_linear", True) and not values["initial_q"], initial_weights=None
    )


def _settle_rule(values: Values, rule: Plugin, problem: Problem) -> None:
    kind = rule.target
    if not (isinstance(kind, type) and issubclass(kind, Rule)):
        raise Refusal(f"rule={values['rule']!r} is not a rule. Name a subclass of mq.rules.Rule.")
    values.settle_for(rule.parameters, OF_RULES)
    values.derive_for(rule, problem.env)
    if "eta" not in values.chosen:
        values["eta"] = rule.parameters.get("eta") or 0.0
    # What the rule is not given must not be recorded as if it had been used.
    if not (kind.takes_eta and "eta" in rule.parameters):
        values["eta"] = 0.0
    if "optimizer" not in rule.parameters:
        values.reset("optimizer", "gradient_clip")
    values["gradient_clip"] = values["gradient_clip"] or None
    values.settle(values["schedule"] == "decaying", decay_steps=300.0)
    if values["features"] != "table":
        values["feature_scale"] = "raw"
    elif kind.needs_linear and "feature_scale" not in values.chosen:
        values["feature_scale"] = "unit"


def _effective_tree(values: Values, world: Any) -> dict[str, Any]:
    """Where trees value all actions, their first step has a breadth and a sampling too."""
    tree = Lookahead(**{name: values[name] for name in OF_TREES})
    searched = [values["act_depth"], values["eval_depth"] or 0]
    deepest = tree.depth
    if values["learn_from"] == "all":
        searched.append(tree.depth)
    elif values["source"] == "rollouts" and tree.estimator == "mean":  # its first step is real
        searched.append(deepest := tree.depth - 1)
    deepest = max(1, deepest, *searched)
    effective = vars(tree.at_depth(deepest).effective(world)) | {"depth": tree.depth}
    if max(searched) and not is_deterministic(world):
        effective |= {"breadth": tree.breadth, "sampling": tree.sampling_in(world)}
    return effective


def _learned_model(problem: Problem, data: Data | None) -> models.Model:
    return models.make(problem.env, data.logs if data else None)
