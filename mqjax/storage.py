"""The one kind of file that mqjax stores: safetensors, with a JSON header under the key "mqjax"."""

import json
import os
import uuid
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

FORMAT = 1


def write(path: Path, arrays: dict[str, Any], about: dict[str, Any]) -> None:
    """The file appears whole or not at all."""
    text = json.dumps({"format": FORMAT, "versions": versions(), **about})
    contiguous = {name: np.require(array, requirements="C") for name, array in arrays.items()}
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with partial.open("wb") as file:
            file.write(safetensors.numpy.save(contiguous, {"mqjax": text}))
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def header(path: Path, fix: str = "Name a file that mqjax wrote.") -> dict[str, Any]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            about = json.loads(file.metadata()["mqjax"])
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged ({error}). {fix}") from None
    if about["format"] > FORMAT:
        raise ValueError(
            f"{path} has format {about['format']}, newer than {FORMAT}. Upgrade mqjax."
        )
    return about


@cache
def versions() -> dict[str, str]:
    return {name: version(name) for name in ("mqjax", "jax", "jaxlib", "numpy", "optax")}
