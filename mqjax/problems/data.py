"""Offline data from an NPZ file: the simulator's states with actions, or logged transitions."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from mqjax import checks
from mqjax.problems.base import digest
from mqjax.sources import Logged

LOGS = "observations", "actions", "rewards", "next_observations", "terminals"
PAIRS = "states", "actions"


@dataclass(frozen=True, eq=False)
class Data:
    arrays: dict[str, Any]
    logs: Logged | None

    @classmethod
    def of(cls, given: dict[str, Any]) -> "Data":
        """Other keys, such as a logger's `timeouts`, are left alone."""
        named = {key.strip().lower(): value for key, value in given.items()}
        keys = PAIRS if "states" in named and not named.keys() & LOGS[2:] else LOGS
        if missing := [key for key in keys if key not in named]:
            raise ValueError(
                f"it has no {' or '.join(missing)}. Give logged transitions the keys "
                f"{', '.join(LOGS)}; or give a buffer just {' and '.join(PAIRS)}."
            )
        if keys is PAIRS:
            return cls({key: checks.finite_array(key, named[key]) for key in keys}, None)
        logs = Logged(*(named[key] for key in keys))
        return cls(logs.experience._asdict() | {"actions": logs.actions}, logs)

    @cached_property
    def fingerprint(self) -> str:
        return digest("", list(self.arrays.values()))
