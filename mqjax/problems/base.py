"""A problem: an environment, and the settings that suit it."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from mqjax.envs import FiniteMDP
from mqjax.plugins import Plugin


@dataclass(frozen=True, eq=False)
class Problem:
    """An environment and its default settings; for a finite one, perhaps its own arrays too."""

    env: Any
    defaults: Mapping[str, Any] = field(default_factory=dict)
    features: np.ndarray | None = None  # [S, A, K]
    distribution: np.ndarray | None = None  # [S, A]
    initial_weights: np.ndarray | None = None  # [K]
    identity: str = ""  # whatever else sets it apart from others of its environment's class
    code: Plugin | None = None
    data: Any = None  # the `Data` that it was made from

    @cached_property
    def fingerprint(self) -> str:
        """A hash of what defines the problem."""
        arrays: list[Any] = [self.features, self.distribution, self.initial_weights]
        if isinstance(env := self.env, FiniteMDP):
            arrays += [env.transitions, env.rewards, env.terminal, env.start]
        return digest(type(self.env).__name__ + self.identity, arrays)


def digest(text: str, arrays: list[Any]) -> str:
    hashed = hashlib.sha256(text.encode())
    for array in arrays:
        hashed.update(repr(np.shape(array)).encode())
        hashed.update(b"" if array is None else (np.asarray(array, "<f8") + 0).tobytes())
    return hashed.hexdigest()
