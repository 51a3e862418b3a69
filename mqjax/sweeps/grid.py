"""Expand a sweep's settings into the distinct runs that they ask for."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from mqjax import checks
from mqjax.configs import Config, Resolver
from mqjax.settings import Seeds, Settings, by_name, parse, variants_of

MAX_CONFIGS, MAX_ROWS = 10**5, 10**8

_WHEN = dict.fromkeys(("breadth", "estimator"), "from depth 2, in a random environment")
_WHEN["beam"] = "where the tree is wider than it"


class Grid(NamedTuple):
    configs: dict[str, Config]  # by id
    seeds: range
    notes: list[str]  # about settings that were given, yet have no effect


def expand(settings: Mapping[str, Any]) -> Grid:
    """Every list is an axis, and each of `variants` is laid over the top level."""
    top = by_name(settings, "variants")
    seeds, resolve = _seeds(parse(Seeds, top)), Resolver()
    configs: dict[str, Config] = {}
    idle: dict[str, list[bool]] = {}
    twins: dict[str, None] = {}
    for variant in variants_of(top):
        for values in _product({name: top[name] for name in top if name != "variants"} | variant):
            asked = parse(Settings, values)
            config = resolve(asked)
            problem = config.settings.problem
            if (first := configs.setdefault(config.id, config).settings.problem) != problem:
                twins[f"{problem} is the same problem as {first}, and runs once."] = None
            for name in sorted(asked.model_fields_set - {"problem", "log_points"}):
                changed = getattr(config.settings, name) != getattr(asked, name)
                idle.setdefault(name, []).append(changed)

    rows = len(seeds) * sum(config.settings.log_points for config in configs.values())
    if rows > MAX_ROWS:
        raise ValueError(
            f"with seeds={len(seeds)}, this sweep has {rows:,} rows of results, past the limit of "
            f"{MAX_ROWS:,}. Lower seeds or log_points, or shorten an axis."
        )
    notes = [_note(name, flags) for name, flags in idle.items() if any(flags)]
    return Grid(configs, seeds, [*notes, *twins])


def _note(name: str, idle: list[bool]) -> str:
    where = "here" if all(idle) else "in some settings"
    why = f" (it matters only {_WHEN[name]})" if name in _WHEN else ""
    return (
        f"{name} has no effect {where}{why}, so it is not swept{'' if all(idle) else ' in those'}."
    )


def _seeds(asked: Seeds) -> range:
    count = checks.count("seeds", asked.seeds, "Use the number of runs.", most=MAX_ROWS)
    first = checks.count("first_seed", asked.first_seed, "Use 0.", least=0, most=2**32 - count)
    return range(first, first + count)


def _product(values: dict[str, Any]) -> Iterator[dict[str, Any]]:
    axes = {}
    for name, value in values.items():
        axes[name] = value if isinstance(value, list | tuple | range) or np.ndim(value) else [value]
        if not len(axes[name]):
            raise ValueError(f"{name}={value!r} has no values. Give at least one, or leave it out.")
    if (points := math.prod(map(len, axes.values()))) > MAX_CONFIGS:
        longest = max(axes, key=lambda name: len(axes[name]))
        raise ValueError(
            f"the axes make {points:,} combinations, past the limit of {MAX_CONFIGS:,}. "
            f"Shorten one, such as {longest}."
        )
    return (dict(zip(axes, point, strict=True)) for point in itertools.product(*axes.values()))
