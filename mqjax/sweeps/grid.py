"""Expand a sweep's settings into the distinct runs that they ask for."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from mqjax._util import checks
from mqjax._util.refusal import Refusal
from mqjax.config.ids import Identifier
from mqjax.config.notes import Notes
from mqjax.config.resolve import Config, Resolver
from mqjax.config.settings import Seeds, Settings, by_name, parse, variants_of

MAX_CONFIGS, MAX_ROWS = 10**5, 10**8


class Grid(NamedTuple):
    configs: dict[str, Config]  # by id
    seeds: range
    notes: list[str]  # see `Notes`


def expand(settings: Mapping[str, Any]) -> Grid:
    """Every list is an axis, and each of `variants` is laid over the top level."""
    top = by_name(settings, "variants")
    seeds, resolve, identify, notes = _seeds(parse(Seeds, top)), Resolver(), Identifier(), Notes()
    configs: dict[str, Config] = {}
    for variant in variants_of(top):
        for values in _product({name: top[name] for name in top if name != "variants"} | variant):
            config = resolve(asked := parse(Settings, values))
            first, problem = configs.setdefault(identify(config), config), config.settings.problem
            if first.settings.problem != problem:
                notes.say(
                    f"{problem} is the same problem as {first.settings.problem}, and runs once."
                )
            notes.add(asked, config)

    rows = len(seeds) * sum(config.settings.log_points for config in configs.values())
    if rows > MAX_ROWS:
        raise Refusal(
            f"with seeds={len(seeds)}, this sweep has {rows:,} rows of results, past the limit of "
            f"{MAX_ROWS:,}. Lower seeds or log_points, or shorten an axis."
        )
    return Grid(configs, seeds, list(notes))


def _seeds(asked: Seeds) -> range:
    count = checks.count("seeds", asked.seeds, "Use the number of runs.", most=MAX_ROWS)
    first = checks.count("first_seed", asked.first_seed, "Use 0.", least=0, most=2**32 - count)
    return range(first, first + count)


def _product(values: dict[str, Any]) -> Iterator[dict[str, Any]]:
    axes = {}
    for name, value in values.items():
        axes[name] = value if isinstance(value, list | tuple | range) or np.ndim(value) else [value]
        if not len(axes[name]):
            raise Refusal(f"{name}={value!r} has no values. Give at least one, or leave it out.")
    if (points := math.prod(map(len, axes.values()))) > MAX_CONFIGS:
        longest = max(axes, key=lambda name: len(axes[name]))
        raise Refusal(
            f"the axes make {points:,} combinations, past the limit of {MAX_CONFIGS:,}. "
            f"Shorten one, such as {longest}."
        )
    return (dict(zip(axes, point, strict=True)) for point in itertools.product(*axes.values()))
