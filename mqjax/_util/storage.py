"""The one kind of file that mqjax stores: safetensors, with a JSON header under the key "mqjax".

The header holds a checksum of the arrays, and has one of its own, so it can be trusted alone.
"""

import hashlib
import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from mqjax._util.refusal import Refusal

FORMAT = 2
MAX_HEADER_BYTES = 99_000_000  # of safetensors' 100 MB; the rest is for its list of the arrays

# Other dtypes, such as complex128, are stored as their bytes, along one more axis.
_NATIVE = {"bool", "bfloat16", "float16", "float32", "float64"} | {
    f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)
}

Header = dict[str, Any]
Arrays = dict[str, np.ndarray]


def write(path: Path, arrays: dict[str, Any], about: Header) -> None:
    """The file appears whole or not at all."""
    if not fits(about):
        raise Refusal(
            f"the header of {path} would pass the limit of {MAX_HEADER_BYTES:,} bytes. "
            "Keep large tables in a file of their own, not in settings such as env_params."
        )
    stored = {name: np.require(array, requirements="C") for name, array in arrays.items()}
    dtypes = {name: str(x.dtype) for name, x in stored.items() if str(x.dtype) not in _NATIVE}
    stored |= {name: stored[name][..., None].view(np.uint8) for name in dtypes}
    common = {"format": FORMAT, "versions": versions(), "sha256": _digest(stored), "dtypes": dtypes}
    text = json.dumps(common | about)
    metadata = {"mqjax": text, "sha256": hashlib.sha256(text.encode()).hexdigest()}

    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with partial.open("wb") as file:
            file.write(safetensors.numpy.save(stored, metadata))
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def fits(about: Header) -> bool:
    """Whether one file can hold this header, which is escaped again as a string in safetensors'."""
    return len(json.dumps(json.dumps(about))) <= MAX_HEADER_BYTES


def header(path: Path, fix: str) -> Header:
    """The header alone. `fix` ends the message if the file is damaged."""
    with _opened(path, fix) as (about, _):
        return about


def read(path: Path, fix: str) -> tuple[Header, Arrays]:
    """The header and the arrays, of one and the same file even while it is being replaced."""
    with _opened(path, fix) as (about, file):
        arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    if about["format"] == 1:
        return about, arrays
    if _digest(arrays) != about["sha256"]:
        raise Refusal(f"{path} is damaged: its arrays do not match their checksum. {fix}")
    dtypes = about["dtypes"].items()
    return about, arrays | {name: arrays[name].view(dtype)[..., 0] for name, dtype in dtypes}


@cache
def versions() -> dict[str, str]:
    return {name: version(name) for name in ("mqjax", "jax", "jaxlib", "numpy", "optax")}


@contextmanager
def _opened(path: Path, fix: str) -> Iterator[tuple[Header, Any]]:
    path.open("rb").close()  # safetensors calls every file that it cannot open missing
    try:
        with safetensors.safe_open(path, "numpy") as file:
            yield _checked(path, file.metadata(), fix), file
    except (safetensors.SafetensorError, json.JSONDecodeError, KeyError, TypeError) as error:
        raise Refusal(f"{path} is damaged, or is not mqjax's ({error}). {fix}") from None


def _checked(path: Path, metadata: dict[str, str], fix: str) -> Header:
    about = json.loads(text := metadata["mqjax"])
    if about["format"] > FORMAT:
        raise Refusal(f"{path} has format {about['format']}, newer than {FORMAT}. Upgrade mqjax.")
    checksum = None if about["format"] == 1 else hashlib.sha256(text.encode()).hexdigest()
    if metadata.get("sha256") != checksum:
        raise Refusal(f"{path} is damaged: its header does not match its checksum. {fix}")
    return about


def _digest(arrays: Arrays) -> str:
    digest = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        digest.update(json.dumps([name, array.dtype.name, array.shape]).encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
