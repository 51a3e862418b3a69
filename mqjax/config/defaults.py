"""What was asked for, laid over the defaults of the features, the problem and the preset."""

from collections import ChainMap
from typing import Any

from mqjax._util.refusal import Refusal
from mqjax.config.presets import PRESETS, Preset
from mqjax.config.problems import Problem
from mqjax.config.settings import Settings
from mqjax.config.user_code import Plugin
from mqjax.envs.base import count_observations, is_deterministic
from mqjax.q.cnn import has_image
from mqjax.q.network import NetworkQ
from mqjax.training.requirements import check_discount, check_steps

_GENERAL = {"discount": 0.99, "learning_rate": 0.1, "steps": 100_000}
_MOST_TILED = 4  # dimensions, beyond which the default is a network
_FOR_IMAGES = "pqn"
_OTHER_WAYS = "features", "source", "rule", "model", "data", "buffer_size", "block", "target_period"

# Each of these applies if the part has a parameter of that name, and has that parameter's default.
OF_FEATURES = "bins", "width", "tilings", "order", "hidden_units", "hidden_layers", "network"
OF_RULES = "second_rate", "target_period", "clip", "inner_radius", "outer_radius"
OF_MODELS = "model_units", "model_rate", "model_updates"
OF_ROLLOUTS = "actors", "horizon", "epochs", "trace", "n_step"


class Values(dict[str, Any]):
    """All settings, on their way to being those in effect."""

    def __init__(self, given: Settings, problem: Problem, features: str, code: Plugin) -> None:
        asked = given.model_dump(exclude_unset=True, exclude_none=True)
        own, tuned = getattr(code.owner, "training_defaults", {}), dict(problem.defaults)
        name = _preset_name(given, problem)
        preset = _preset_values(PRESETS[name], asked, code, problem.env) if name else {}
        if features != _usual_features(problem, given):  # what was tuned for others gives way
            layers = [
                {name: x for name, x in tuned.items() if name not in OF_FEATURES},
                own,
                preset,
            ]
        else:  # a problem knows better than a preset that nobody asked for
            layers = [own, tuned, preset] if given.preset else [own, preset, tuned]
            layers.append(dict(problem.preset_defaults.get(name or "", {})))
        chosen = dict(ChainMap({"features": features, "preset": name}, asked, *reversed(layers)))
        if name and PRESETS[name].acts_by_tree:
            chosen.setdefault("act_depth", chosen.get("depth", 1))
        if chosen.get("source") == "rollouts" and "rule" not in asked:
            chosen["rule"] = tuned.get("rule", "q-learning")  # they need no target network
        super().__init__(given.model_dump() | _GENERAL | chosen)
        self.chosen, self.asked = chosen.keys(), asked.keys()
        check_steps(self["steps"])
        check_discount(self["discount"])

    def settle(self, applies: Any, **defaults: Any) -> None:
        for name, default in defaults.items():
            self[name] = (default if self[name] is None else self[name]) if applies else None

    def settle_for(self, parameters: dict[str, Any], names: tuple[str, ...]) -> None:
        for name in names:
            self.settle(name in parameters, **{name: parameters.get(name)})

    def reset(self, *names: str) -> None:
        """To the declared defaults, for settings that would have no effect."""
        self.update({name: Settings.model_fields[name].default for name in names})

    def derive_for(self, part: Plugin, env: Any) -> None:
        """Let a part fill in those of its parameters that still have no value."""
        derived: Any = getattr(part.owner, "derived_defaults", lambda *_: {})(self, env)
        for name in derived.keys() & part.parameters:
            if self[name] is None:
                value = derived[name]  # rounded, so that α / 5 is recorded as people would write it
                self[name] = float(f"{value:.12g}") if isinstance(value, float) else value

    def require(self, name: str, options: list[str]) -> None:
        self.settle(True, **{name: options[0]})
        if self[name] not in options:
            raise Refusal(
                f"{name}={self[name]!r} does not suit problem={self['problem']!r}"
                f"{' with data' * bool(self['data'])}. Use one of: {', '.join(options)}."
            )


def features_for(given: Settings, problem: Problem) -> str:
    name = _preset_name(given, problem)
    return given.features or (name and PRESETS[name].features) or _usual_features(problem, given)


def _usual_features(problem: Problem, given: Settings) -> str:
    if "features" in problem.defaults:
        return problem.defaults["features"]
    if count_observations(problem.env) is not None:
        return "tabular" if problem.features is None else "table"
    ranges = given.ranges or problem.defaults.get("ranges")
    low = ranges.split() if ranges else getattr(problem.env, "low", None)
    return "tile" if low is not None and len(low) <= _MOST_TILED else "network"


def _preset_name(given: Settings, problem: Problem) -> str | None:
    """An image task has one, unless the way to learn has been chosen in some other way."""
    if name := given.preset or problem.defaults.get("preset"):
        return name
    named = given.model_dump(exclude_unset=True, exclude_none=True) | dict(problem.defaults)
    is_open = named.keys().isdisjoint(_OTHER_WAYS)
    return _FOR_IMAGES if is_open and has_image(problem.env) else None


def _preset_values(
    preset: Preset, asked: dict[str, Any], features: Plugin, env: Any
) -> dict[str, Any]:
    values = preset.always | preset.suiting(is_deterministic(env), int(env.num_actions))
    if not _is_linear(features):
        values = NetworkQ.training_defaults | preset.for_networks | values
    if "n_step" in asked:  # which takes the place of a trace
        values.pop("trace", None)
    return values


def _is_linear(features: Plugin) -> bool:
    """A function that is given the environment is taken to make a network."""
    if isinstance(kind := features.owner, type):
        return not issubclass(kind, NetworkQ)
    return "env" not in features.parameters
