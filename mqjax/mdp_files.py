"""Finite problems from JSON or NPZ files."""

import json
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from mqjax import checks
from mqjax.envs import FiniteMDP
from mqjax.problems import Problem
from mqjax.spelling import choice
from mqjax.training.experiment import check_discount

_REQUIRED = "transitions", "rewards", "discount"
_OPTIONAL = "features", "distribution", "initial_weights", "terminal", "start", "about"
_DEFAULTS = {"learning_rate": 0.1, "steps": 100_000}


def read(path: str) -> Problem:
    try:
        return _problem(_arrays(Path(path).expanduser()))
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
    raise ValueError(f"problem={path!r}: {fault}")


def _arrays(path: Path) -> dict[str, Any]:
    if path.suffix.lower() == ".npz":
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            return _by_key(archive.items())
    contents = json.loads(path.read_text("utf-8-sig"), object_pairs_hook=_by_key)
    return checks.instance("its content", contents, dict, f"an object with {', '.join(_REQUIRED)}")


def _by_key(items: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    arrays = {}
    for key, value in items:
        if (name := choice("key", key, _REQUIRED + _OPTIONAL)) in arrays:
            raise ValueError(f"{name} is given twice. Keep one.")
        arrays[name] = value
    return arrays


def _problem(given: dict[str, Any]) -> Problem:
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
    return Problem(env, _DEFAULTS | {"discount": discount}, features, distribution, weights)
