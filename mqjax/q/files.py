"""A q in a file: safetensors with a JSON description, and never any code."""

import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import numpy as np

from mqjax._util import checks, storage
from mqjax._util.refusal import Refusal
from mqjax._util.storage import Arrays, Header
from mqjax._util.trees import changed
from mqjax._xla.named_arrays import arrays_of, with_arrays
from mqjax._xla.packed import Packed
from mqjax.features import Fourier, Gaussian, Polynomial, Table, Tabular, Tuples
from mqjax.features.tile import Tile, coprime_displacement, odd_displacement
from mqjax.q.base import TrainableQ
from mqjax.q.cnn import CNN
from mqjax.q.description import ROUNDING, Description, describe, differences
from mqjax.q.linear import LinearQ
from mqjax.q.mlp import MLP
from mqjax.q.network import NetworkQ

_FIX = "Name a file that save_q wrote."
_BUILT_IN: dict[str, Any] = {
    kind.__name__.lower(): kind
    for kind in (Tabular, Table, Gaussian, Tile, Fourier, Polynomial, Tuples)
}


def save_q(path: str | os.PathLike[str], q: TrainableQ) -> None:
    """Write q, which may hold a batch of runs. An old file is replaced whole, or not at all."""
    checks.instance("q", q, TrainableQ, "run.q, an mq.LinearQ or an mq.NetworkQ")
    once = _arrays(first := _first_run(q))
    # What all runs share, such as a table of features, is stored only once.
    batched = {k: x for k, x in _arrays(q).items() if k == "weights" or (x != once[k]).any()}
    name, arguments = _built_in(first)
    about = {
        "features": name,
        "arguments": arguments,
        "structure": _structure(first),
        "runs": q.runs,
        "batched": list(batched),
    }
    storage.write(Path(path).expanduser(), once | batched, about)


def load_q(path: str | os.PathLike[str], like: TrainableQ | None = None) -> TrainableQ:
    """Read what `save_q` wrote. For features or a network of your own, pass a q `like` it."""
    about, arrays = _read(file := Path(path).expanduser())
    runs, batched = tuple(about["runs"]), about["batched"]
    first = arrays | {name: arrays[name][(0,) * len(runs)] for name in batched}
    if like is None:
        q = _rebuilt(file, about, first).with_bound(first.get("bound"))
    else:
        checks.instance("like", like, TrainableQ, "a q with the same features or network")
        q = _with_odd_tiles(_first_run(like)) if about["format"] == 1 else _first_run(like)
        q = q.with_bound(first.get("bound"))  # like the weights, it comes from training
        if mismatch := next(_mismatches(file, q, about, first), None):
            raise Refusal(
                f"like is not built as the q in {file} was: {mismatch}. Build it the same way"
                f"{', or leave it out' if about['features'] else ''}."
            )
    shared = {name: first.get(name, ours) for name, ours in arrays_of(q).items()}
    spread = {name: np.broadcast_to(x, runs + x.shape) for name, x in shared.items()}
    q = with_arrays(q, spread | {name: arrays[name] for name in batched})
    return q.with_weights(arrays["weights"])


def stored_arrays(path: str | os.PathLike[str]) -> Arrays:
    return _read(Path(path).expanduser())[1]


def _arrays(q: TrainableQ) -> Arrays:
    """What is trained is one array, whatever its structure."""
    return arrays_of(q.with_parameters(None)) | {"weights": np.asarray(q.weights)}


def _structure(q: TrainableQ) -> Description:
    """Without what is trained."""
    described = describe("q", q.with_parameters(None))
    return {path: x for path, x in described.items() if path not in ("q.weights", "q.parameters")}


def _read(file: Path) -> tuple[Header, Arrays]:
    """As format 2 has them."""
    try:
        about, arrays = storage.read(file, _FIX)
    except OSError as error:
        raise Refusal(f"{file} holds no q that can be read ({error.strerror}). {_FIX}") from None
    if not (about.keys() >= {"features", "arguments", "runs"} and "weights" in arrays):
        raise Refusal(f"{file} holds no q. {_FIX}")
    if about["format"] == 1:
        arrays = {key if key == "weights" else f"features.{key}": x for key, x in arrays.items()}
        about["batched"] = ["weights"]
        if about["features"] == "tile":
            about["arguments"]["displacement"] = odd_displacement(len(about["arguments"]["low"]))
    return about, arrays


def _first_run(q: TrainableQ) -> TrainableQ:
    """Without the function that draws a network's initial weights, which is no part of a q."""
    first = with_arrays(q, {name: x[(0,) * len(q.runs)] for name, x in arrays_of(q).items()})
    return first.with_parameters(first.parameters)


def _built_in(q: TrainableQ) -> tuple[str | None, dict[str, Any]]:
    """A built-in map's name, and those of its constructor's arguments that are not arrays."""
    if type(q) is NetworkQ and type(mlp := q.parameters) is MLP:
        sizes = [len(mlp.layers[0][0]), *(len(biases) for _, biases in mlp.layers)]
        inputs = {"box": mlp.box, "one_hot": mlp.one_hot}
        return "network", {"sizes": sizes, "layer_norm": bool(mlp.norms)} | inputs
    if type(q) is NetworkQ and type(cnn := q.parameters) is CNN:
        patch, *sizes = (matrix.shape[1] for matrix, _ in cnn.layers)
        sizes.append(len(cnn.layers[-1][1]))
        return "cnn", {"patch": patch, "sizes": sizes, "layer_norm": bool(cnn.norms)}
    if type(q) is not LinearQ or (kind := type(q.features)) not in _BUILT_IN.values():
        return None, {}
    fields = {field.name: getattr(q.features, field.name) for field in dataclasses.fields(kind)}
    return kind.__name__.lower(), {
        key: value for key, value in fields.items() if not eqx.is_array(value)
    }


def _rebuilt(file: Path, about: Header, arrays: Arrays) -> TrainableQ:
    name, arguments, weights = about["features"], about["arguments"], arrays["weights"]
    if name in ("network", "cnn"):
        return NetworkQ((CNN if name == "cnn" else MLP)(jax.random.key(0), **arguments))
    if name not in _BUILT_IN:
        raise Refusal(
            f"{file} holds the weights for features or a network of your own, but not their code. "
            "Build such a q, and pass it as like=."
        )
    own = {key.removeprefix("features."): x for key, x in arrays.items() if "." in key}
    return LinearQ(_BUILT_IN[name](**arguments, **own), weights)


def _mismatches(file: Path, like: TrainableQ, about: Header, arrays: Arrays) -> Iterator[str]:
    """How `like` differs from the first run that was saved, as far as the file tells."""
    if (shape := list(arrays["weights"].shape)) != list(like.weights.shape):
        yield f"weights has shape {list(like.weights.shape)}, but had {shape}"
    if about["format"] > 1:
        saved = about["structure"]
    elif about["features"]:
        saved = _structure(_rebuilt(file, about, arrays))
    else:
        saved = {}
        if name := _built_in(like)[0]:
            yield f"its features are the built-in {name!r}, but were your own"
    for path in differences(ours := _structure(like), saved):
        yield f"{path} is {ours[path]}, but was {saved[path]}"
    for name, array in _arrays(like).items():
        if name != "weights" and name in arrays and not _close(array, arrays[name]):
            yield f"q.{name} holds other values"


def _close(first: np.ndarray, second: np.ndarray) -> bool:
    if first.shape != second.shape or not eqx.is_inexact_array(first):
        return np.array_equal(first, second)
    return np.allclose(first, second, rtol=ROUNDING, atol=np.finfo("f").tiny, equal_nan=True)


def _with_odd_tiles(tree: Any) -> Any:
    """Give each `Tile` with the default displacement the one that format 1 stands for."""

    def with_odd(node: Any) -> Any:
        if isinstance(node, Packed):
            return Packed.of(_with_odd_tiles(node.unpacked()))
        if isinstance(node, Tile):
            dimensions = len(node.low)
            if node.displacement == coprime_displacement(dimensions, node.tilings):
                return changed(node, displacement=odd_displacement(dimensions))
        return node

    return jax.tree.map(with_odd, tree, is_leaf=lambda x: isinstance(x, Packed | Tile))
