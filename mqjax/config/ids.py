"""A config's id: a hash of what determines its results. Contents count, and names of files do not.

The user's code counts by its trace, which shows every constant that it reaches, wherever that
came from: another module, a global or a file.
"""

import hashlib
import json
from collections.abc import Callable, Hashable
from typing import Any

import jax

from mqjax._xla import reach, traces
from mqjax.config import build, revisions, user_code
from mqjax.config.problems.base import digest_of_env
from mqjax.config.resolve import Config
from mqjax.envs.base import first_state
from mqjax.envs.precision import for_present_mode
from mqjax.q.base import TrainableQ, digest_of
from mqjax.q.files import stored_arrays
from mqjax.training import digests


class Identifier:
    """Gives configs their ids, tracing the user's code as it stands now, and each part once."""

    def __init__(self) -> None:
        reach.forget()
        self._known: dict[Hashable, Any] = {}

    def __call__(self, config: Config) -> str:
        """Settings at their declared defaults are left out, so that adding one changes no id."""
        values = config.settings.model_dump(exclude={"problem", "preset"}, exclude_defaults=True)
        if values.get("network") == "mlp":  # as every network was before there was a choice
            del values["network"]
        if path := values.get("initial_q"):
            values["initial_q"] = self._once(
                path, lambda: traces.digest_of_arrays(stored_arrays(path))
            )
        if config.data is not None:
            values["data"] = config.data.fingerprint
        if mended := revisions.applying_to(config):
            values["revisions"] = mended
        if config.users_code:
            with jax.enable_x64(config.settings.dtype == "float64"):
                values |= self._users_parts(config)
        text = json.dumps(values, sort_keys=True) + config.problem.fingerprint
        for code in config.users_code:
            self._once(code, lambda: user_code.note_imports(code))  # noqa: B023
        # The letter keeps a spreadsheet from reading an id as a number.
        return "c" + hashlib.sha256(text.encode()).hexdigest()[:15]

    def _users_parts(self, config: Config) -> dict[str, str]:
        settings, problem, features, rule, _ = config
        env, parts = for_present_mode(problem.env), {}
        if problem.code is not None:
            parts["problem"] = self._once((problem, settings.dtype), lambda: digest_of_env(env))
        if not (features.is_users or rule.is_users):
            return parts

        read = {
            *features.parameters,
            "features",
            "ranges",
            "initial_weights",
            "feature_scale",
            "initial_q",
        }
        key = problem, settings.dtype, *(value for name, value in settings if name in read)
        q: TrainableQ = self._once((key, "q"), lambda: build.q_function(config))
        if features.is_users:
            parts["features"] = self._once(
                key, lambda: _of_part(features, digest_of(q, first_state(env)[1]), q)
            )
        if rule.is_users:
            built = build.rule(config)
            parts["rule"] = _of_part(rule, digests.of_rule(built, q, settings.batch_size), built)
        return parts

    def _once(self, key: Hashable, compute: Callable[[], Any]) -> Any:
        if key not in self._known:
            self._known[key] = compute()
        return self._known[key]


def _of_part(code: user_code.Plugin, digest: str | None, part: Any) -> str:
    source = code.source if digest and traces.is_partial(digest) else None
    return traces.hashed(code.attribute, digest, traces.digest_of_arrays(part), source)
