"""Expand a sweep's settings into the distinct runs that they ask for."""

import hashlib
import itertools
import json
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from mqjax import checks, problems
from mqjax.assembly import resolve
from mqjax.settings import Seeds, Settings, by_name, parse

MAX_ROWS = 10**8


class Grid(NamedTuple):
    configs: list[Settings]
    seeds: range
    ignored: list[str]  # settings that were given, yet have no effect on any run


def expand(settings: Mapping[str, Any]) -> Grid:
    """Every list is an axis, and each of `variants` is laid over the top level."""
    top = by_name(settings, "variants")
    variants = top.pop("variants", None) or [{}]
    checks.instance("variants", variants, list, 'a list such as [{"depth": 4}, {"eta": 0.1}]')
    seeds = _seeds(parse(Seeds, top))
    configs: dict[Settings, None] = {}  # a set that keeps its order
    given, used = set(), set()
    for variant in map(by_name, variants):
        for name in variant.keys() & Seeds.model_fields:
            raise ValueError(
                f"{name}={variant[name]!r} is inside a variant. Move it to the top level: "
                "all settings run on the same seeds."
            )
        for values in _product(top | variant, len(seeds)):
            asked = parse(Settings, values)
            config = resolve(asked)
            configs[config] = None
            given |= asked.model_fields_set
            used |= {n for n in asked.model_fields_set if getattr(config, n) == getattr(asked, n)}
    rows = len(seeds) * sum(config.log_points for config in configs)
    _check_rows(rows, len(seeds))
    return Grid(list(configs), seeds, sorted(given - used - {"log_points"}))


def config_id(config: Settings) -> str:
    """A hash of the settings in effect and of the problem's arrays.

    Settings at their declared defaults are left out, so that adding one changes no id.
    """
    described = json.dumps(config.model_dump(exclude_defaults=True), sort_keys=True)
    fingerprint = problems.BY_NAME[config.problem]().fingerprint
    return hashlib.sha256((described + fingerprint).encode()).hexdigest()[:16]


def _seeds(asked: Seeds) -> range:
    count = checks.count("seeds", asked.seeds, "Use the number of runs of each setting.")
    first = checks.count("first_seed", asked.first_seed, "Use 0.", least=0, most=2**32 - count)
    return range(first, first + count)


def _product(values: dict[str, Any], seeds: int) -> Iterator[dict[str, Any]]:
    axes = {}
    for name, value in values.items():
        axes[name] = value if isinstance(value, list | tuple | range) or np.ndim(value) else [value]
        if not len(axes[name]):
            raise ValueError(f"{name}={value!r} has no values. Give at least one, or leave it out.")
    _check_rows(seeds * math.prod(map(len, axes.values())), seeds)
    return (dict(zip(axes, point, strict=True)) for point in itertools.product(*axes.values()))


def _check_rows(rows: int, seeds: int) -> None:
    if rows > MAX_ROWS:
        raise ValueError(
            f"with seeds={seeds}, this sweep has at least {rows:,} rows of results, past the "
            f"limit of {MAX_ROWS:,}. Lower seeds or log_points, or shorten an axis."
        )
