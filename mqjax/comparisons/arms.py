"""The arms that a sweep's settings describe, each with the candidates that it chooses among."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from mqjax._util import checks
from mqjax._util.refusal import Refusal
from mqjax._util.spelling import choice
from mqjax.config.settings import LENGTHS, OfArm, Settings, laid_over, parse, variants_of
from mqjax.sweeps.grid import axes_of, product

Values = dict[str, Any]  # one for each setting that is given

_OF_PROBLEM = "problem", "env_params"


class Arm(NamedTuple):
    """One variant, at one point of the axes that it does not tune."""

    name: str
    fixed: Values
    axes: dict[str, list[Any]]  # those that it tunes
    asked: OfArm

    @property
    def candidates(self) -> list[Values]:
        return list(product(self.axes))

    @property
    def tuning_problems(self) -> list[Values]:
        return [{"problem": name} for name in self.asked.tune_on] or [{}]


def is_comparison(top: Mapping[str, Any]) -> bool:
    tables = top, *variants_of(top)
    return any(table.get(name) is not None for table in tables for name in OfArm.model_fields)


def read(top: Mapping[str, Any]) -> list[Arm]:
    """An arm that has no name is called by what sets it apart."""
    arms = [arm for variant in variants_of(top) for arm in _of_variant(top, variant)]
    for name in {name for arm in arms for name in arm.asked.tune}:
        if not any(name in arm.axes for arm in arms):
            raise Refusal(
                f"tune names {name}, but no arm has values of it to choose among. Give it a list "
                "of two or more, or take it out of tune."
            )
    if not any(arm.axes for arm in arms) and (given := arms[0].asked.tune_on):
        raise Refusal(f"tune_on={list(given)} has no use without tune. Name the axes to tune.")
    places = Counter((arm.name, *(repr(arm.fixed.get(x)) for x in _OF_PROBLEM)) for arm in arms)
    for (name, problem, _), count in places.items():
        if count > 1:
            raise Refusal(f"name={name!r} is that of {count} arms on {problem}. Give each its own.")
    return arms


def _of_variant(top: Mapping[str, Any], variant: Mapping[str, Any]) -> Iterator[Arm]:
    values = laid_over(top, variant)
    asked, axes = _checked(parse(OfArm, values), values), axes_of(values)
    tuned = {name: list(axes[name]) for name in asked.tune if len(axes.get(name, ())) > 1}
    others = {name: axis for name, axis in axes.items() if name not in tuned}
    telling = [
        name
        for name, axis in others.items()
        if name not in _OF_PROBLEM and (len(axis) > 1 or (asked.name is None and name in variant))
    ]
    for fixed in product(others):
        words = [asked.name, *(f"{name} = {fixed[name]}" for name in telling)]
        yield Arm(", ".join(filter(None, words)) or "default", fixed, tuned, asked)


def _checked(asked: OfArm, values: Mapping[str, Any]) -> OfArm:
    if len(lengths := [name for name in LENGTHS if values.get(name) is not None]) > 1:
        given = " and ".join(f"{name}={values[name]!r}" for name in lengths)
        raise Refusal(f"{given} each set the length of a run. Keep one.")
    if asked.budget_calls is not None:
        checks.count("budget_calls", asked.budget_calls, "Use the calls of one run, such as 1e6.")
    if asked.budget_seconds is not None:
        checks.scalar("budget_seconds", asked.budget_seconds, "(0, inf)", "Use 60, say.")
    if asked.name is not None and not asked.name.strip():
        raise Refusal(f"name={asked.name!r} is blank. Use a label such as 'depth 4'.")
    tunable = [name for name in Settings.model_fields if name not in _NOT_TUNABLE]
    names = (choice("tune", name.replace("-", "_"), tunable) for name in asked.tune)
    return asked.model_copy(update={"tune": tuple(dict.fromkeys(names))})


# These change the task or how it is scored, so the best value would only be the easiest.
_NOT_TUNABLE = *_OF_PROBLEM, "time_limit", "eval_episodes", "log_points"
