"""The settings in effect: defaults filled in, the rest dropped."""

from functools import cache
from typing import Any, NamedTuple

from mqjax import models
from mqjax._util.refusal import Refusal
from mqjax.config import catalog, problems, user_code
from mqjax.config.problems import Problem, files
from mqjax.config.problems.data import Data
from mqjax.config.settings import Settings
from mqjax.config.user_code import Plugin
from mqjax.envs import FiniteMDP
from mqjax.envs.base import count_observations
from mqjax.lookahead.shape import Lookahead
from mqjax.rules import Rule
from mqjax.sources import Replay
from mqjax.sources.base import BLOCK
from mqjax.training.experiment import check_discount, check_steps

_GENERAL = {"discount": 0.99, "learning_rate": 0.1, "steps": 100_000}
_MOST_TILED = 4  # dimensions, beyond which the default is a network

# Each of these applies if the part has a parameter of that name, and has that parameter's default.
_OF_FEATURES = "bins", "width", "tilings", "order", "hidden_units", "hidden_layers"
_OF_RULES = "second_rate", "target_period", "clip", "inner_radius", "outer_radius"
OF_TREES = "depth", "breadth", "beam", "estimator", "sampling"
OF_MODELS = "model_units", "model_rate", "model_updates"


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
        usual = problem.defaults.get("features") or _usual_features(problem, given)
        features = self._part("features", given.features or usual, catalog.FEATURES)
        values = _Values(given, problem, usual, features)
        values["problem"], values["env_params"] = name, env_params
        rule = self._part("rule", values["rule"], catalog.RULES)
        data = problem.data
        if data is None or values["data"] != problem.defaults["data"]:
            data = self._data(values["data"]) if values["data"] else None
        before = dict(values)
        _settle_features(values, features, problem)
        _settle_rule(values, rule, problem)
        # A part of the user's may name a setting that belongs to the other part.
        for part, others in (features, _OF_RULES), (rule, _OF_FEATURES):
            for setting in part.parameters.keys() & others:
                values[setting] = before[setting] if values[setting] is None else values[setting]
        _settle_source(values, problem, data)

        learned = values["model"] == "learned"
        parameters = user_code.parameters_of(models.suiting(problem.env))
        values.settle_for(parameters if learned else {}, OF_MODELS)
        values.settle(values["data"] and values["model_updates"], model_updates=None)
        world = self._model(problem, data) if learned else problem.env
        tree = Lookahead(**{name: values[name] for name in OF_TREES})
        values.update(vars(tree.effective(world)))
        values["log_points"] = min(values["log_points"], values["steps"])
        return Config(Settings(**values), problem, features, rule, data)

    def _part(self, setting: str, name: str, built_in: dict[str, str]) -> Plugin:
        return self._code(setting, built_in.get(name, name))


class _Values(dict[str, Any]):
    """What was given, over the defaults of the problem and of the features."""

    def __init__(self, given: Settings, problem: Problem, usual: str, code: Plugin) -> None:
        asked = given.model_dump(exclude_unset=True, exclude_none=True)
        features = asked.get("features", usual)
        layers = [getattr(code.owner, "training_defaults", {}), problem.defaults]
        if features != usual:  # what the problem tuned for other features gives way
            layers = [
                {k: v for k, v in problem.defaults.items() if k not in _OF_FEATURES},
                layers[0],
            ]
        chosen = {**layers[0], **layers[1], **asked, "features": features}
        super().__init__(given.model_dump() | _GENERAL | chosen)
        self.chosen = chosen.keys()
        check_steps(self["steps"])
        check_discount(self["discount"])

    def settle(self, applies: Any, **defaults: Any) -> None:
        for name, default in defaults.items():
            self[name] = (default if self[name] is None else self[name]) if applies else None

    def settle_for(self, parameters: dict[str, Any], names: tuple[str, ...]) -> None:
        for name in names:
            self.settle(name in parameters, **{name: parameters.get(name)})

    def derive_for(self, part: Plugin, env: Any) -> None:
        """Let a part fill in those of its parameters that still have no value."""
        derived: Any = getattr(part.owner, "derived_defaults", lambda *_: {})(self, env)
        for name in derived.keys() & part.parameters:
            value = derived[name]  # rounded, so that α / 5 is recorded as people would write it
            self.settle(True, **{name: value if isinstance(value, int) else float(f"{value:.12g}")})

    def require(self, name: str, options: list[str]) -> None:
        self.settle(True, **{name: options[0]})
        if self[name] not in options:
            raise Refusal(
                f"{name}={self[name]!r} does not suit problem={self['problem']!r}"
                f"{' with data' * bool(self['data'])}. Use one of: {', '.join(options)}."
            )


def _usual_features(problem: Problem, given: Settings) -> str:
    if count_observations(problem.env) is not None:
        return "tabular" if problem.features is None else "table"
    ranges = given.ranges or problem.defaults.get("ranges")
    low = ranges.split() if ranges else getattr(problem.env, "low", None)
    return "tile" if low is not None and len(low) <= _MOST_TILED else "network"


def _settle_features(values: _Values, features: Plugin, problem: Problem) -> None:
    if not features.is_users:
        finite = ["tabular"] if problem.features is None else ["table", "tabular"]
        others = [name for name in catalog.FEATURES if name not in ("table", "tabular")]
        values.require(
            "features", [*finite, "network"] if count_observations(problem.env) else others
        )
    values.settle_for(features.parameters, _OF_FEATURES)
    values.derive_for(features, problem.env)
    if "norm" not in features.parameters:
        values["norm"] = "euclidean"
    values.settle("low" in features.parameters and not count_observations(problem.env), ranges=None)
    values.settle(getattr(features.owner, "is_linear", True), initial_weights=None)


def _settle_rule(values: _Values, rule: Plugin, problem: Problem) -> None:
    kind = rule.target
    if not (isinstance(kind, type) and issubclass(kind, Rule)):
        raise Refusal(f"rule={values['rule']!r} is not a rule. Name a subclass of mq.rules.Rule.")
    values.settle_for(rule.parameters, _OF_RULES)
    values.derive_for(rule, problem.env)
    if "eta" not in values.chosen:
        values["eta"] = rule.parameters.get("eta") or 0.0
    # What the rule is not given must not be recorded as if it had been used.
    if not (kind.takes_eta and "eta" in rule.parameters):
        values["eta"] = 0.0
    if "optimizer" not in rule.parameters:
        values["optimizer"] = "sgd"
    values.settle(values["schedule"] == "decaying", decay_steps=300.0)
    if values["features"] != "table":
        values["feature_scale"] = "raw"
    elif kind.needs_linear and "feature_scale" not in values.chosen:
        values["feature_scale"] = "unit"


def _settle_source(values: _Values, problem: Problem, data: Data | None) -> None:
    finite, logs = isinstance(problem.env, FiniteMDP), data and data.logs
    own = ["distribution", "buffer", "replay"] if finite else ["replay", "buffer"]
    if logs:
        values["model"] = values["model"] if "model" in values.chosen else "learned"
        # With another source, the logs serve only to fit the model beforehand.
        own = ["logged", *own] if values["model"] == "learned" else ["logged"]
    values.require("source", ["buffer"] if data and not logs else own)

    source, fifth = values["source"], max(values["steps"] // 5, 1)
    replay, collects = source == "replay", source == "buffer" and bool(logs or not data)
    values.settle(replay or collects, buffer_size=fifth if replay else min(fifth, 100_000))
    values.settle(replay, epsilon_start=1.0, epsilon_end=0.05, epsilon_fraction=0.5)
    block = Replay(values["buffer_size"], 0).default_block if replay else BLOCK
    values.settle(replay or (values["model"] == "learned" and source != "logged"), block=block)
    if values["epsilon_fraction"] == 0:
        values["epsilon_start"] = values["epsilon_end"]
    values["eval_episodes"] = values["eval_episodes"] or None
    has_episodes = replay or (collects and not finite) or values["eval_episodes"]
    values.settle(has_episodes, time_limit=getattr(problem.env, "time_limit", None))


def _learned_model(problem: Problem, data: Data | None) -> models.Model:
    return models.make(problem.env, data.logs if data else None)
