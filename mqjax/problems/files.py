"""Problems and data from JSON or NPZ files."""

import json
import zipfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from mqjax import checks
from mqjax.envs import FiniteMDP
from mqjax.problems.base import Problem
from mqjax.problems.data import Data
from mqjax.spelling import choice
from mqjax.training.experiment import check_discount

T = TypeVar("T")

_REQUIRED = "transitions", "rewards", "discount"
_OPTIONAL = "features", "distribution", "initial_weights", "terminal", "start", "about"


def read_problem(path: str) -> Problem:
    """A finite problem; or from logged transitions, one that has no simulator."""

    def problem(items: list[tuple[str, Any]]) -> Problem:
        if not any("observations" in key.lower() for key, _ in items):
            return _finite_problem(_by_key(items))
        if (logs := (data := Data.of(dict(items))).logs) is None:
            raise ValueError("it holds states, which need a simulator. Give it as data instead.")
        return Problem(logs.environment(), {"data": path}, identity=data.fingerprint, data=data)

    return _read("problem", path, problem)


def read_data(path: str) -> Data:
    return _read("data", path, lambda items: Data.of(dict(items)))


def _read(setting: str, path: str, build: Callable[[list[tuple[str, Any]]], T]) -> T:
    try:
        return build(_items(Path(path).expanduser()))
    except OSError as error:
        fault = f"it cannot be read ({error.strerror}). Check the path."
    except UnicodeDecodeError:
        fault = "it is not UTF-8 text. Save it as UTF-8."
    except json.JSONDecodeError as error:
        fault = f"it is not valid JSON ({error}). Mend it there."
    except zipfile.BadZipFile:
        fault = "it is not an NPZ archive. Write it with numpy.savez."
    except ValueError as error:
        fault = str(error)
    raise ValueError(f"{setting}={path!r}: {fault}")


class _Object(list[tuple[str, Any]]):
    """A JSON object, with its repeated keys still in it."""


def _items(path: Path) -> list[tuple[str, Any]]:
    if path.suffix.lower() != ".json":
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            return list(archive.items())
    contents = json.loads(path.read_text("utf-8-sig"), object_pairs_hook=_Object)
    if not isinstance(contents, _Object):
        raise ValueError(f"its content is not an object. Use one with {', '.join(_REQUIRED)}.")
    return contents


def _by_key(items: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    arrays = {}
    for key, value in items:
        if (name := choice("key", key, _REQUIRED + _OPTIONAL)) in arrays:
            raise ValueError(f"{name} is given twice. Keep one.")
        arrays[name] = value
    return arrays


def _finite_problem(given: dict[str, Any]) -> Problem:
    arrays = {
        name: checks.finite_array(name, value)
        for name, value in given.items()
        if value is not None and name != "about"
    }
    if missing := [name for name in _REQUIRED if name not in arrays]:
        raise ValueError(f"it has no {' or '.join(missing)}. Give it {', '.join(_REQUIRED)}.")
    env = FiniteMDP(*map(arrays.get, ("transitions", "rewards", "terminal", "start")))
    features, distribution, weights = map(
        arrays.get, ("features", "distribution", "initial_weights")
    )
    pairs = env.num_states, env.num_actions
    size = env.num_states * env.num_actions
    if features is not None:
        size = features.shape[-1] if features.ndim == 3 else 1
        checks.shape("features", features, SAK=(*pairs, size))
    if distribution is not None:
        checks.shape("distribution", distribution, SA=pairs)
        distribution = checks.probabilities("distribution", distribution, axes=2)
    if weights is not None:
        checks.shape("initial_weights", weights, K=(size,))
    discount = float(check_discount(arrays["discount"].tolist()))
    return Problem(env, {"discount": discount}, features, distribution, weights)
