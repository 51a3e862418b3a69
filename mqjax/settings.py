"""The one flat vocabulary of settings, and how people may write their values.

Ranges are checked by the parts that the settings build; see `assembly`.
"""

import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from mqjax.spelling import choice


def _number(value: Any) -> Any:
    """Read "1e6" and NumPy's scalars as numbers, -0.0 as 0, and True as nothing of the kind."""
    value = value.item() if getattr(value, "shape", None) == () else value
    if isinstance(value, bool):
        raise ValueError("not a number")
    return float(value) + 0 if isinstance(value, str | float) else value


Count = Annotated[int, BeforeValidator(_number)]
Real = Annotated[float, BeforeValidator(_number), Field(allow_inf_nan=False)]

CHOICES = {
    "rule": ("q-learning", "target-network", "regularized-target", "coupled", "greedy-gq"),
    "schedule": ("constant", "decaying"),
    "optimizer": ("sgd", "adam", "rmsprop", "adagrad"),
    "features": ("tabular", "table", "gaussian"),
    "feature_scale": ("raw", "unit"),
    "source": ("distribution", "buffer", "replay"),
    "dtype": ("float32", "float64"),
}


class Settings(BaseModel):
    """One run's settings. None stands for the problem's default, or for "has no effect"."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    problem: Annotated[str, BeforeValidator(str)] = Field(
        description="a built-in problem, such as star or cartpole, or an MDP file"
    )
    depth: Count = Field(1, description="n, the steps from the root to a leaf")
    breadth: Count = Field(1, description="m, the draws of each action at each node")
    rule: str = Field("q-learning", description="how the weights move")
    eta: Real = Field(0.0, description="η, the weight decay of Regularized Q-learning")
    learning_rate: Real | None = Field(None, description="α, the step size")
    second_rate: Real | None = Field(
        None, description="β, the step size of a rule's second weights"
    )
    target_period: Count | None = Field(
        None, description="the steps between copies of a target network"
    )
    clip: Real | None = Field(None, description="the bound on a target network's q")
    inner_radius: Real | None = Field(
        None, description="the ball for the w that a regularized target follows"
    )
    outer_radius: Real | None = Field(
        None, description="the ball for a regularized target's weights"
    )
    schedule: str = Field("constant", description="α, or α / (1 + t / decay_steps)")
    decay_steps: Real | None = Field(None, description="the steps in which a decaying α halves")
    optimizer: str = Field("sgd", description="the plain step, or an optax optimiser")
    discount: Real | None = Field(None, description="γ, at least 0 and below 1")
    steps: Count | None = Field(None, description="the number of updates")
    batch_size: Count = Field(1, description="the pairs averaged in one update")
    features: str | None = Field(None, description="the feature map")
    feature_scale: str = Field(
        "raw", description="a table of features as given, or with max |φ| = 1"
    )
    bins: Count | None = Field(None, description="the Gaussian grid's cells per dimension")
    width: Real | None = Field(None, description="a Gaussian's standard deviation, in cells")
    initial_weights: Real | None = Field(None, description="the value at which all weights start")
    source: str | None = Field(None, description="where training pairs come from")
    buffer_size: Count | None = Field(None, description="the pairs that a buffer holds")
    epsilon_start: Real | None = Field(None, description="ε at the first step")
    epsilon_end: Real | None = Field(None, description="ε after its fall")
    epsilon_fraction: Real | None = Field(None, description="the share of the run in which ε falls")
    block: Count | None = Field(
        None, description="the steps between refreshes of the replay buffer"
    )
    time_limit: Count | None = Field(None, description="the steps at which an episode is cut")
    log_points: Count = Field(100, description="the rows of results per run")
    dtype: str = Field("float32", description="the precision of the arithmetic")


class Seeds(BaseModel):
    """The runs of each setting in a sweep."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    seeds: Count = Field(5, description="the number of runs of each setting")
    first_seed: Count = Field(0, description="the seed of the first run")


NAMES = (*Settings.model_fields, *Seeds.model_fields)

# Settings that are traced: runs that differ only in these share one compilation and one `vmap`.
DIALS = frozenset(
    {"eta", "learning_rate", "decay_steps", "discount"}
    | {"second_rate", "target_period", "clip"}
    | {"epsilon_start", "epsilon_end", "epsilon_fraction"}
)


def by_name(values: Mapping[str, Any], *others: str) -> dict[str, Any]:
    """Spell the keys as they are declared, and refuse unknown or repeated ones."""
    if not isinstance(values, Mapping):
        raise ValueError(f"settings={values!r} is not a table. Use one such as {{'depth': 4}}.")
    named: dict[str, Any] = {}
    for key, value in values.items():
        name = choice("setting", str(key).replace("-", "_"), NAMES + others)
        if name in named:
            raise ValueError(f"{name} is given twice: {named[name]!r} and {value!r}. Keep one.")
        named[name] = value
    return named


def read_settings(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Read a sweep's TOML file. An MDP file that it names is looked for beside it."""
    file = Path(path).expanduser()
    try:
        top = by_name(tomllib.loads(file.read_text("utf-8-sig")), "variants")
    except OSError as error:
        raise ValueError(f"{file} cannot be read ({error.strerror}). Name a TOML file.") from None
    except UnicodeDecodeError:
        raise ValueError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise ValueError(
            f"{file} is not valid TOML: {error}. "
            'Write lines such as problem = "star" or depth = [1, 2], and 0.5 for a half.'
        ) from None

    def beside(problem: Any) -> Any:
        if isinstance(problem, list):
            return [beside(one) for one in problem]
        return str(file.parent / Path(problem).expanduser()) if is_mdp_file(problem) else problem

    def located(table: dict[str, Any]) -> dict[str, Any]:
        return {
            name: beside(value) if name == "problem" else value for name, value in table.items()
        }

    return located(top) | {"variants": list(map(located, variants_of(top)))}


def variants_of(top: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The tables to lay over the top level, in turn: one empty one if there are none."""
    variants = top.get("variants") or [{}]
    if not isinstance(variants, list | tuple):
        raise ValueError(
            f"variants={variants!r} is not a list of tables. In TOML, use [[variants]]."
        )
    tables = list(map(by_name, variants))
    for name, value in (item for table in tables for item in table.items()):
        if name in Seeds.model_fields:
            raise ValueError(
                f"{name}={value!r} is inside a variant. Move it to the top level, above every "
                "[[variants]]: all settings run on the same seeds."
            )
    return tables


def is_mdp_file(problem: object) -> bool:
    return str(problem).lower().endswith((".json", ".npz"))


def parse(model: type[BaseModel], values: Mapping[str, Any]) -> Any:
    """Fill `model` from those of `values` that are its own."""
    own = {name: values[name] for name in model.model_fields if values.get(name) is not None}
    own |= {name: choice(name, own[name], CHOICES[name]) for name in own.keys() & CHOICES}
    try:
        return model(**own)
    except ValidationError as error:
        name = str(error.errors()[0]["loc"][0])
    if name not in own:
        raise ValueError(f"{name} is missing. Name one, such as 'star' or 'cartpole'.")
    field = model.model_fields[name]
    kind = "a whole number" if "int" in str(field.annotation) else "a finite number"
    raise ValueError(f"{name}={own[name]!r} is not {kind}. Use {kind} for {field.description}.")
