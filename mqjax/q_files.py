"""A q in a file: safetensors with a JSON description, and never any code."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import numpy as np
import safetensors.numpy

from mqjax import catalog, checks, plugins, storage
from mqjax.features.network import Network
from mqjax.mlp import MLP
from mqjax.q_functions import LinearQ, NetworkQ, TrainableQ


def save_q(path: str | os.PathLike[str], q: TrainableQ) -> None:
    """Write q, which may hold a batch of runs. An old file is replaced whole, or not at all."""
    checks.instance("q", q, TrainableQ, "run.q, an mq.LinearQ or an mq.NetworkQ")
    first = jax.tree.map(lambda x: np.asarray(x)[(0,) * len(q.runs)], q)
    name, arguments = _described(first)
    arrays = {key: value for key, value in arguments.items() if eqx.is_array(value)}
    plain = {key: value for key, value in arguments.items() if key not in arrays}
    about = {"features": name, "arguments": plain, "runs": q.runs}
    storage.write(Path(path).expanduser(), arrays | {"weights": np.asarray(q.weights)}, about)


def load_q(path: str | os.PathLike[str], like: TrainableQ | None = None) -> TrainableQ:
    """Read what `save_q` wrote. For features or a network of your own, pass a q `like` it."""
    file = Path(path).expanduser()
    try:
        about, arrays = storage.header(file), safetensors.numpy.load_file(file)
        weights, runs, name = arrays.pop("weights"), tuple(about["runs"]), about["features"]
    except (OSError, KeyError) as error:
        raise ValueError(f"{file} holds no q ({error}). Name a file that save_q wrote.") from None
    if like is None:
        like = _rebuilt(file, name, about["arguments"] | arrays, weights[(0,) * len(runs)])
    checks.instance("like", like, TrainableQ, "a q with the same features or network")
    q = jax.tree.map(lambda x: x[(0,) * len(like.runs)], like).with_weights(
        weights[(0,) * len(runs)]
    )
    q = jax.tree.map(lambda x: np.broadcast_to(x, runs + x.shape), q)
    return eqx.tree_at(lambda q: q.weights, q, weights)


def _described(q: TrainableQ) -> tuple[str | None, dict[str, Any]]:
    """A built-in map's name, and its fields, which are its constructor's arguments."""
    if isinstance(q.features, Network):
        if type(mlp := q.features.with_weights(q.weights)) is not MLP:
            return None, {}
        sizes = [len(mlp.layers[0][0]), *(len(biases) for _, biases in mlp.layers)]
        return "network", {"sizes": sizes, "box": mlp.box, "one_hot": mlp.one_hot}
    kind = type(q.features)
    names = {place: name for name, place in catalog.FEATURES.items()}
    if (name := names.get(f"{kind.__module__}:{kind.__qualname__}")) is None:
        return None, {}
    return name, {field.name: getattr(q.features, field.name) for field in dataclasses.fields(kind)}


def _rebuilt(file: Path, name: str | None, arguments: dict[str, Any], weights: Any) -> TrainableQ:
    if name == "network":
        return NetworkQ(MLP(jax.random.key(0), **arguments))
    if name not in catalog.FEATURES:
        raise ValueError(
            f"{file} holds the weights for features or a network of your own, but not their code. "
            "Build such a q, and pass it as like=."
        )
    return LinearQ(plugins.load("features", catalog.FEATURES[name]).target(**arguments), weights)
