"""A problem: an environment, and the settings that suit it."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import jax
import numpy as np

from mqjax._xla import traces
from mqjax.config.user_code import Plugin
from mqjax.envs import FiniteMDP
from mqjax.envs.reading import read, traced
from mqjax.envs.trials import play_twice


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
    preset_defaults: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # by preset
    assumptions: tuple[str, ...] = ()  # made in reading the user's arrays

    @cached_property
    def fingerprint(self) -> str:
        """A hash of what defines the problem."""
        arrays: list[Any] = [self.features, self.distribution, self.initial_weights]
        if isinstance(env := self.env, FiniteMDP):
            arrays += [env.transitions, env.rewards, env.terminal, env.start]
            arrays += [env.legal] * env.has_masks
        identity = type(env).__name__ + self.identity
        if self.code is not None:
            with jax.enable_x64(False):
                identity += _of_users_env(env, self.code)
        return digest(identity, arrays)


def digest_of_env(env: Any) -> str:
    """Of what it computes, in the mode that JAX is in. A finite problem's tables speak for it."""
    return "" if type(env) is FiniteMDP else (read(env) or traced(env)).digest


def _of_users_env(env: Any, code: Plugin) -> str:
    text = digest_of_env(env)
    ranges = [getattr(env, name, None) for name in ("low", "high")]
    text += digest("", ranges) + traces.digest_of_arrays(env)
    if traces.is_partial(text):
        # No trace shows what a callback does, so its source counts, and what it does in play.
        text += code.source + digest("", list(play_twice(env)[0]))
    return text


def digest(text: str, arrays: list[Any]) -> str:
    hashed = hashlib.sha256(text.encode())
    for array in arrays:
        hashed.update(repr(np.shape(array)).encode())
        hashed.update(b"" if array is None else (np.asarray(array, "<f8") + 0).tobytes())
    return hashed.hexdigest()
