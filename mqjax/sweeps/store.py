"""A folder of results, which processes can share and a kill cannot damage.

Each file is named after the runs in it, and appears whole or not at all, so no locks are needed.
docs/format.md describes it.
"""

import hashlib
import json
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import safetensors

from mqjax import storage
from mqjax.sweeps import tables
from mqjax.sweeps.tables import RunId, Runs

_ABANDONED_SECONDS = 3600


class Entry(NamedTuple):
    """A stored file, of which only the header has been read."""

    path: Path
    about: dict[str, Any]

    @property
    def ids(self) -> list[RunId]:
        return [(config_id, seed) for config_id, seed in self.about["runs"]]

    def arrays(self, wanted: Callable[[str], bool] = lambda name: True) -> dict[str, np.ndarray]:
        with safetensors.safe_open(self.path, "numpy") as file:
            return {name: file.get_tensor(name) for name in filter(wanted, file.keys())}

    def runs(self) -> Runs:
        return Runs(self.ids, self.about["settings"], self.arrays(lambda name: name != "weights"))


class Shelf(NamedTuple):
    """One kind of file in a results folder."""

    folder: Path

    def path(self, ids: list[RunId]) -> Path:
        name = hashlib.sha256(json.dumps(ids).encode()).hexdigest()[:20]
        return self.folder / f"{name}.safetensors"

    def entries(self) -> Iterator[Entry]:
        for path in sorted(self.folder.glob("[!.]*.safetensors")):
            with suppress(FileNotFoundError):  # another process has finished with a checkpoint
                yield Entry(path, storage.header(path, "Delete it and sweep again."))

    def write(self, ids: list[RunId], arrays: dict[str, Any], **about: Any) -> None:
        try:
            storage.write(self.path(ids), arrays, {"runs": ids, **about})
        except OSError as error:
            advice = "What was stored is safe: make room, and run the same sweep again."
            raise OSError(f"cannot write in {self.folder} ({error.strerror}). {advice}") from error


class Store:
    def __init__(self, out: str | os.PathLike[str]) -> None:
        self.folder = Path(out).expanduser()
        self.results = Shelf(self.folder / "runs")
        self.checkpoints = Shelf(self.folder / "checkpoints")

    def results_of(self, config_ids: Iterable[str]) -> list[Entry]:
        wanted = set(config_ids)
        return [
            entry for entry in self.results.entries() if wanted & entry.about["settings"].keys()
        ]

    def drop_needless_checkpoints(self) -> None:
        """Those whose runs have all finished in other chunks."""
        if checkpoints := list(self.checkpoints.entries()):
            done = {run for entry in self.results.entries() for run in entry.ids}
            for checkpoint in checkpoints:
                if done.issuperset(checkpoint.ids):
                    checkpoint.path.unlink(missing_ok=True)

    def prepare(self) -> None:
        """Make the folder, and clear out what killed processes left half-written."""
        make_folder(self.folder)
        for shelf in self.results, self.checkpoints:
            for partial in shelf.folder.glob(".*.partial"):
                with suppress(FileNotFoundError):
                    if time.time() - partial.stat().st_mtime > _ABANDONED_SECONDS:
                        partial.unlink()


def make_folder(folder: Path) -> Path:
    """Find out before any work whether its results can be written."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise ValueError(
            f"out={str(folder)!r} cannot hold results ({error.strerror}). Use a writable folder."
        ) from None
    return folder


def load(out: str | os.PathLike[str]) -> pd.DataFrame:
    """Every run stored in a folder, in the form that `sweep` returns."""
    batches = [entry.runs() for entry in _stored(out)]
    settings = {name: one for runs in batches for name, one in runs.settings.items()}
    return tables.to_frame(batches, tables.in_order(settings))


def load_weights(out: str | os.PathLike[str]) -> dict[RunId, np.ndarray]:
    """The final weights of every stored run, by config id and seed."""
    weights: dict[RunId, np.ndarray] = {}
    for entry in reversed(_stored(out)):  # so that the first copy of a run wins, as in `load`
        stored = entry.arrays(lambda name: name == "weights")["weights"]
        weights.update(zip(entry.ids, stored, strict=True))
    return weights


def _stored(out: str | os.PathLike[str]) -> list[Entry]:
    if entries := list(Store(out).results.entries()):
        return entries
    raise ValueError(
        f"out={str(out)!r} holds no finished runs. Name a folder that a sweep wrote, "
        "or DIR/NAME after `mqjax reproduce NAME --out DIR`."
    )
