"""The one flat vocabulary of settings, and how people may write their values.

Ranges are checked by the parts that the settings build; see `build`.
"""

import os
import sys
import tomllib
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from mqjax._util.parameters import table_text
from mqjax._util.refusal import Refusal
from mqjax._util.spelling import choice
from mqjax.config import catalog
from mqjax.config.presets import PRESETS


def _number(value: Any) -> Any:
    """Read "1e6" and NumPy's scalars as numbers, -0.0 as 0, and True as nothing of the kind."""
    value = value.item() if getattr(value, "shape", None) == () else value
    if isinstance(value, bool):
        raise Refusal("not a number")
    return float(value) + 0 if isinstance(value, str | float) else value


def read_ranges(value: str) -> tuple[list[float], ...]:
    """The lows and the highs of "low:high low:high …"."""
    try:
        low, high = zip(*(map(float, part.split(":")) for part in value.split()), strict=True)
    except ValueError:
        raise Refusal(
            f"ranges={value!r} is not readable. Write low:high for each element of the "
            "observation, in one text with spaces between them: '-1.2:0.6 -0.07:0.07'."
        ) from None
    return list(low), list(high)


def _ranges_text(value: Any) -> str:
    return " ".join(f"{low!r}:{high!r}" for low, high in zip(*read_ranges(str(value)), strict=True))


def _name_text(name: str, value: Any) -> str:
    """A path as text, and a function or class as module:name."""
    if hasattr(value, "__qualname__"):
        place = f"{value.__module__}:{value.__qualname__}"
        if getattr(sys.modules.get(value.__module__), value.__qualname__, value) is not value:
            raise Refusal(
                f"{name}={value!r} is not what {place} names now: that was redefined, reloaded or "
                "wrapped. A setting is a name, so give it one of its own, or import it again."
            )
        return {at: own for own, at in (catalog.RULES | catalog.FEATURES).items()}.get(place, place)
    if not isinstance(value, str | os.PathLike | int | float):
        raise Refusal(
            f"{name} is a {type(value).__name__}, but a setting is a name. Give the class or "
            "function that makes it, or pass the object itself to mq.Experiment."
        )
    return str(value)


_AS_TEXT: dict[str, Any] = {"env_params": table_text, "ranges": _ranges_text}
_AS_TEXT |= {
    name: partial(_name_text, name) for name in ("problem", "features", "rule", "data", "initial_q")
}

Flag = Annotated[bool, BeforeValidator(lambda value: getattr(value, "item", lambda: value)())]
Count = Annotated[int, BeforeValidator(_number)]
Real = Annotated[float, BeforeValidator(_number), Field(allow_inf_nan=False)]
Names = Annotated[tuple[str, ...], BeforeValidator(lambda x: [x] if isinstance(x, str) else x)]

CHOICES = {
    "rule": tuple(catalog.RULES),
    "preset": tuple(PRESETS),
    "schedule": ("constant", "decaying", "linear"),
    "optimizer": ("sgd", "adam", "radam", "rmsprop", "adagrad"),
    "network": ("mlp", "cnn"),
    "learn_from": ("taken", "all"),
    "store": ("states", "transitions"),
    "features": tuple(catalog.FEATURES),
    "feature_scale": ("raw", "unit"),
    "source": ("distribution", "buffer", "replay", "rollouts", "logged"),
    "norm": ("euclidean", "sum"),
    "estimator": ("mean", "double"),
    "sampling": ("independent", "common", "stratified"),
    "model": ("simulator", "learned"),
    "dtype": ("float32", "float64"),
    "tune_by": ("final", "run_mean"),
}


def _traced(default: Any, description: str) -> Any:
    """A number that reaches only the `Hyperparameters`, so that its values share a compilation."""
    return Field(default, description=description, json_schema_extra={"traced": True})


class Settings(BaseModel):
    """One run's settings. None stands for the problem's default, or for "has no effect"."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    problem: str = Field(
        description="a name such as star or cartpole, a gymnax or toy-text id, an MDP file, "
        "logged transitions, or module:function"
    )
    env_params: str | None = Field(None, description="the environment's parameters, as a table")
    preset: str | None = Field(None, description="named defaults, which other settings override")
    depth: Count = Field(1, description="n, the steps from the root to a leaf")
    breadth: Count = Field(1, description="m, the draws of each action at each node")
    beam: Count | None = Field(None, description="k, the nodes kept per level, or actions per node")
    estimator: str = Field("mean", description="how a node's best action is valued")
    sampling: str = Field("independent", description="whether the draws in a tree are shared")
    act_depth: Count = Field(0, description="the depth of the tree by which play chooses")
    eval_depth: Count | None = Field(None, description="the same for evaluation, if it differs")
    learn_from: str = Field("taken", description="which actions of a state learn")
    model: str = Field("simulator", description="what grows the tree below its root")
    model_units: Count | None = Field(None, description="the width of a learned model's network")
    model_rate: Real | None = Field(None, description="the step size of a learned model's network")
    model_updates: Count | None = Field(None, description="the updates that fit a model to logs")
    rule: str = Field("q-learning", description="how the weights move, or module:Class")
    eta: Real = _traced(0.0, description="η, the weight decay of Regularized Q-learning")
    learning_rate: Real | None = _traced(None, description="α, the step size")
    second_rate: Real | None = _traced(
        None, description="β, the step size of a rule's second weights"
    )
    target_period: Count | None = _traced(
        None, description="the steps between copies of a target network"
    )
    clip: Real | None = _traced(None, description="the bound on q at a target's leaves")
    inner_radius: Real | None = Field(
        None, description="the ball for the w that a regularized target follows"
    )
    outer_radius: Real | None = Field(
        None, description="the ball for a regularized target's weights"
    )
    schedule: str = Field("constant", description="α; α / (1 + t / decay_steps); or α down to 0")
    decay_steps: Real | None = _traced(None, description="the steps in which a decaying α halves")
    optimizer: str = Field("sgd", description="the plain step, or an optax optimiser")
    gradient_clip: Real | None = Field(
        None, description="a bound on the gradient's norm; 0 for none"
    )
    discount: Real | None = _traced(
        None, description="γ, from 0 to 1; it may be 1 only if episodes end"
    )
    steps: Count | None = Field(None, description="the number of updates, or of rollouts' steps")
    batch_size: Count = Field(1, description="the pairs averaged in one update")
    features: str | None = Field(None, description="the feature map, or module:function")
    feature_scale: str = Field(
        "raw", description="a table of features as given, or with max |φ| = 1"
    )
    bins: Count | None = Field(None, description="a grid's cells per dimension")
    width: Real | None = Field(None, description="a Gaussian's standard deviation, in cells")
    norm: str = Field("euclidean", description="which length of a Gaussian φ is 1")
    tilings: Count | None = Field(None, description="the grids of a tile coding")
    order: Count | None = Field(None, description="the highest frequency or power per dimension")
    network: str | None = Field(None, description="the kind of network; by default, cnn for images")
    layer_norm: Flag = Field(False, description="whether LayerNorm follows each hidden layer")
    hidden_units: Count | None = Field(None, description="the width of a network")
    hidden_layers: Count | None = Field(None, description="the hidden layers of a network")
    ranges: str | None = Field(None, description="what features cover, as 'low:high low:high'")
    initial_weights: Real | None = Field(None, description="the value at which all weights start")
    initial_q: str | None = Field(None, description="a file from mq.save_q to start from")
    source: str | None = Field(None, description="where training pairs come from")
    data: str | None = Field(None, description="an NPZ file of states and actions, or of logs")
    buffer_size: Count | None = Field(None, description="the pairs that a buffer holds")
    store: str = Field("states", description="what replay keeps: states are simulated afresh")
    actors: Count | None = Field(None, description="the copies that play a rollout")
    horizon: Count | None = Field(None, description="the steps of each actor in a rollout")
    epochs: Count | None = Field(None, description="the passes over a rollout")
    trace: Real | None = Field(None, description="λ, of Peng's return along a rollout")
    n_step: Count | None = Field(None, description="the rewards in an n-step return")
    epsilon_start: Real | None = _traced(None, description="ε at the first step")
    epsilon_end: Real | None = _traced(None, description="ε after its fall")
    epsilon_fraction: Real | None = _traced(
        None, description="the share of the run in which ε falls"
    )
    block: Count | None = Field(
        None, description="the steps between refreshes of replay and of a learned model"
    )
    time_limit: Count | None = Field(None, description="the steps at which an episode is cut")
    eval_episodes: Count | None = Field(None, description="greedy episodes for each row of results")
    log_points: Count = Field(100, description="the rows of results per run")
    dtype: str = Field("float32", description="the precision of the arithmetic")


class WholeSweep(BaseModel):
    """What holds for all of a sweep's configs. None of these is an axis."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    seeds: Count = Field(5, description="the number of runs of each setting")
    first_seed: Count = Field(0, description="the seed of the first run")
    tuning_seeds: Count = Field(4, description="the runs of each value that an arm chooses among")
    tune_by: str = Field("final", description="the statistic by which an arm chooses")
    metric: str | None = Field(None, description="a column of the results, such as eval_return")


class OfArm(BaseModel):
    """What makes a sweep a comparison of arms. None of these is an axis."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str | None = Field(None, description="a label for an arm, which is no part of its id")
    tune: Names = Field((), description="the axes whose value each arm chooses on other seeds")
    tune_on: Names = Field((), description="the problems on which it chooses, for all of them")
    budget_calls: Count | None = Field(None, description="a run's simulator calls, for steps")
    budget_seconds: Real | None = Field(None, description="a run's seconds of training, for steps")


NAMES = (*Settings.model_fields, *OfArm.model_fields, *WholeSweep.model_fields)
LENGTHS = "steps", "budget_calls", "budget_seconds"  # a run has one of these

TRACED = frozenset(name for name, field in Settings.model_fields.items() if field.json_schema_extra)


def by_name(values: Mapping[str, Any], *others: str) -> dict[str, Any]:
    """Spell the keys as they are declared, and refuse unknown or repeated ones."""
    if not isinstance(values, Mapping):
        raise Refusal(f"settings={values!r} is not a table. Use one such as {{'depth': 4}}.")
    named: dict[str, Any] = {}
    for key, value in values.items():
        name = choice("setting", str(key).replace("-", "_"), NAMES + others)
        if name in named:
            raise Refusal(f"{name} is given twice: {named[name]!r} and {value!r}. Keep one.")
        named[name] = value
    return named


def read_settings(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Read a sweep's TOML file. Files and modules that it names are looked for beside it."""
    file = Path(path).expanduser()
    try:
        top = by_name(tomllib.loads(file.read_text("utf-8-sig")), "variants")
    except OSError as error:
        raise Refusal(f"{file} cannot be read ({error.strerror}). Name a TOML file.") from None
    except UnicodeDecodeError:
        raise Refusal(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise Refusal(
            f"{file} is not valid TOML: {error}. "
            'Write lines such as problem = "star" or depth = [1, 2], and 0.5 for a half.'
        ) from None

    def beside(name: str, value: Any) -> Any:
        if isinstance(value, list):
            return [beside(name, one) for one in value]
        name = "problem" if name == "tune_on" else name
        if name in ("data", "initial_q") or (name == "problem" and is_mdp_file(value)):
            return str(file.parent / Path(str(value)).expanduser())
        module, _, attribute = str(value).rpartition(":")
        source = file.parent / f"{module.removesuffix('.py')}.py"
        is_local = name in ("problem", "features", "rule") and source.is_file()
        return f"{source}:{attribute}" if is_local else value

    def located(table: dict[str, Any]) -> dict[str, Any]:
        return {name: beside(name, value) for name, value in table.items()}

    return located(top) | {"variants": list(map(located, variants_of(top)))}


def variants_of(top: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The tables to lay over the top level, in turn: one empty one if there are none."""
    variants = top.get("variants") or [{}]
    if not isinstance(variants, list | tuple):
        raise Refusal(f"variants={variants!r} is not a list of tables. In TOML, use [[variants]].")
    tables = list(map(by_name, variants))
    for name, value in (item for table in tables for item in table.items()):
        if name in WholeSweep.model_fields:
            raise Refusal(
                f"{name}={value!r} is inside a variant. Move it to the top level, above every "
                "[[variants]]: all settings run on the same seeds, and are judged alike."
            )
    return tables


def laid_over(outer: Mapping[str, Any], inner: Mapping[str, Any]) -> dict[str, Any]:
    """A length that `inner` gives, in steps or as a budget, takes the place of any in `outer`."""
    replaced = LENGTHS if any(inner.get(name) is not None for name in LENGTHS) else ()
    return {name: outer[name] for name in outer if name not in replaced} | dict(inner)


def overridden(settings: Mapping[str, Any], flags: Mapping[str, Any]) -> dict[str, Any]:
    """With `flags` in the place of what the top level or any variant says."""
    variants = [
        {name: value for name, value in laid_over(variant, flags).items() if name not in flags}
        for variant in settings.get("variants", [])
    ]
    return laid_over(settings, flags) | {"variants": variants}


def single(settings: Mapping[str, Any]) -> Settings:
    """The one config of a sweep's settings. Its seeds play no part."""
    top = by_name(settings, "variants")
    first, *others = variants_of(top)
    values = laid_over({name: top[name] for name in top if name != "variants"}, first)
    for name in "tune", "budget_calls", "budget_seconds":
        if values.get(name):
            raise Refusal(f"{name}={values[name]!r} is for sweeps. Use mq.sweep, or leave it out.")
    axes = {
        name: value for name, value in values.items() if isinstance(value, list | tuple | range)
    }
    for name, axis in ({"variants": [first, *others]} | axes).items():
        if len(axis) != 1:
            raise Refusal(
                f"{name}={axis!r} asks for several runs. Use mq.sweep, or give mq.experiment "
                "single values and mq.train a batch of keys."
            )
    return parse(Settings, values | {name: axis[0] for name, axis in axes.items()})


def is_mdp_file(problem: object) -> bool:
    return str(problem).lower().endswith((".json", ".npz"))


def is_code(name: object) -> bool:
    return ":" in str(name) and not is_mdp_file(name)


def parse(model: type[BaseModel], values: Mapping[str, Any]) -> Any:
    """Fill `model` from those of `values` that are its own."""
    own = {name: values[name] for name in model.model_fields if values.get(name) is not None}
    own |= {name: _AS_TEXT[name](own[name]) for name in own.keys() & _AS_TEXT}
    for name in own.keys() & CHOICES:
        takes_code = name in ("features", "rule")
        if not (takes_code and is_code(own[name])):
            own[name] = choice(name, own[name], CHOICES[name], ", or module:name" * takes_code)
    try:
        return model(**own)
    except ValidationError as error:
        name = str(error.errors()[0]["loc"][0])
    if name not in own:
        raise Refusal(f"{name} is missing. Name one, such as 'star' or 'cartpole'.")
    field = model.model_fields[name]
    kind = "a whole number" if "int" in str(field.annotation) else "a finite number"
    kind = "true or false" if field.annotation is bool else kind
    kind = "text" if "str" in str(field.annotation) else kind
    raise Refusal(f"{name}={own[name]!r} is not {kind}. Use {kind} for {field.description}.")
