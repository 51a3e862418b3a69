"""A folder of results: one safetensors file for each config and range of seeds.

A file appears whole or not at all, and only ever replaces one with the same runs.
"""

import json
import os
import tempfile
import uuid
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pandas as pd
import safetensors.numpy

from mqjax.settings import Settings
from mqjax.sweeps.tables import Runs, to_frame

FORMAT = 1
_SUFFIX = ".runs.safetensors"


def open_folder(out: str | os.PathLike[str]) -> Path:
    """Make the folder, and find out before any training whether it can be written."""
    folder = Path(out).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise ValueError(
            f"out={str(out)!r} cannot hold results ({error.strerror}). Use a writable folder."
        ) from None
    return folder


def save(folder: Path, runs: Runs) -> None:
    arrays = {"seeds": runs.seeds, "weights": runs.weights, **runs.columns}
    about = {
        "format": FORMAT,
        "config_id": runs.config_id,
        "settings": runs.settings,
        "versions": {name: version(name) for name in ("mqjax", "jax", "jaxlib", "optax")},
    }
    contiguous = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    partial = folder / f".{uuid.uuid4().hex}.partial"
    try:
        with partial.open("wb") as file:
            file.write(safetensors.numpy.save(contiguous, {"mqjax": json.dumps(about)}))
            file.flush()
            os.fsync(file.fileno())
        partial.replace(folder / f"{runs.config_id}-{runs.seeds[0]}-{runs.seeds[-1]}{_SUFFIX}")
    finally:
        partial.unlink(missing_ok=True)


def load(out: str | os.PathLike[str]) -> pd.DataFrame:
    """Every run stored in a folder, in the form that `sweep` returns."""
    frame = to_frame(_read_folder(out)).drop_duplicates(["config_id", "seed", "step"])
    order = [
        name for name in (*Settings.model_fields, "config_id", "seed", "step") if name in frame
    ]
    return frame.sort_values(order, ignore_index=True)


def load_weights(out: str | os.PathLike[str]) -> dict[tuple[str, int], np.ndarray]:
    """The final weights of every stored run, by config id and seed."""
    return {
        (runs.config_id, int(seed)): weights
        for runs in reversed(_read_folder(out))  # where two files overlap, `load` takes the first
        for seed, weights in zip(runs.seeds, runs.weights, strict=True)
    }


def _read_folder(out: str | os.PathLike[str]) -> list[Runs]:
    paths = sorted(Path(out).expanduser().glob(f"[!.]*{_SUFFIX}"))
    if not paths:
        raise ValueError(
            f"out={str(out)!r} holds no results. Name a folder that mq.sweep wrote, "
            "or DIR/NAME after `mqjax reproduce NAME --out DIR`."
        )
    return [_read(path) for path in paths]


def _read(path: Path) -> Runs:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            about, arrays = (
                json.loads(file.metadata()["mqjax"]),
                {name: file.get_tensor(name) for name in file.keys()},
            )
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"{path} is damaged ({error}). Delete it and run the sweep again."
        ) from None
    if about["format"] > FORMAT:
        raise ValueError(
            f"{path} has format {about['format']}, newer than {FORMAT}. Upgrade mqjax."
        )
    return Runs(
        about["config_id"], about["settings"], arrays.pop("seeds"), arrays.pop("weights"), arrays
    )
