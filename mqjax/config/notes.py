"""What a user should know before training: what has no effect, and what was assumed."""

from collections.abc import Iterator

import numpy as np

from mqjax.config.problems import Problem
from mqjax.config.problems.data import Data
from mqjax.config.resolve import Config
from mqjax.config.settings import Settings
from mqjax.envs.reading import FORESEEN, read

_WHEN = dict.fromkeys(
    ("breadth", "estimator", "sampling"), "where a tree compares actions in a random environment"
)
_WHEN["beam"] = "where the tree is wider than it"


class Notes:
    """Gathers them over the configs of a sweep, and says each once."""

    def __init__(self) -> None:
        self._idle: dict[str, list[bool]] = {}
        self._others: dict[str, None] = {}
        self._seen: set[tuple[Problem, Data | None]] = set()

    def add(self, asked: Settings, config: Config) -> None:
        settings = config.settings
        for name in sorted(
            asked.model_fields_set - {"problem", "env_params", "log_points", "steps"}
        ):
            value, wanted = getattr(settings, name), getattr(asked, name)
            unrecorded = {"gradient_clip": 0, "eval_episodes": 0, "eval_depth": settings.act_depth}
            is_unsaid = unrecorded.get(name) == wanted
            changed = value != wanted and not is_unsaid
            self._idle.setdefault(name, []).append(changed)
        if asked.steps not in (None, settings.steps):
            self.say(
                f"steps={asked.steps:,} is run as {settings.steps:,}, a whole number of rollouts."
            )
        if settings.rule == "regularized-target" and not settings.eta:
            self.say(
                "regularized-target with eta=0 is a plain moving average of the weights, and can "
                "diverge. The published rule needs eta above 0."
            )
        logs = config.data if settings.source == "logged" else None
        if (config.problem, logs) not in self._seen:
            self._seen.add((config.problem, logs))
            for note in *config.problem.assumptions, *_of_env(config), *_of_logs(logs):
                self.say(f"{settings.problem}: {note}")

    def say(self, note: str) -> None:
        self._others[note] = None

    def __iter__(self) -> Iterator[str]:
        for name, idle in self._idle.items():
            if any(idle):
                where, those = ("here", "") if all(idle) else ("in some settings", " in those")
                why = f" (it matters only {_WHEN[name]})" if name in _WHEN else ""
                yield f"{name} has no effect {where}{why}, so it is not swept{those}."
        yield from self._others


def _of_env(config: Config) -> Iterator[str]:
    """A tree in such an environment is refused, but depth 1 has none."""
    if (reading := read(config.problem.env)) and reading.is_foreseeable:
        yield FORESEEN


def _of_logs(data: Data | None) -> Iterator[str]:
    if data is None or data.logs is None or data.logs.experience.observation.dtype.kind != "i":
        return
    (before, _, after, ended, legal), actions = data.logs.experience, data.logs.actions
    count = actions.max() + 1 if legal is None else legal.shape[1]
    rows, then = np.nonzero(~ended[:, None] & (np.ones(count, bool) if legal is None else legal))
    needed = np.unique(after[rows].astype(int) * count + then)
    if missing := len(np.setdiff1d(needed, before.astype(int) * count + actions)):
        yield (
            f"the logs lack {missing:,} of the {len(needed):,} pairs of the states that "
            "they lead to. Those take part in each max untrained; with tabular features, a low "
            "initial_weights keeps them from winning it."
        )
