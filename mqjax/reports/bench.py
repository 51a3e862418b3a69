"""Measure what `build_targets` costs, by depth, breadth and sampling, and how accurate it is."""

import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np
import pandas as pd

from mqjax._xla.arrays import as_jax, cast
from mqjax.config.build import assemble
from mqjax.config.resolve import Config
from mqjax.envs import FiniteMDP
from mqjax.envs.base import is_deterministic
from mqjax.lookahead.shape import Lookahead
from mqjax.lookahead.targets import Request, build_targets
from mqjax.reports import accuracy
from mqjax.sources import Buffer
from mqjax.sweeps.grid import Grid, expand
from mqjax.training.experiment import Experiment

_LEAVES, _MOST_ROOTS = 2**21, 2**17  # per timed call: enough to hide its overhead
_DISTINCT_ROOTS = 4096
_TIMING_SECONDS = 0.25


def grid(
    problem: Any, depth: Any, breadth: Any, sampling: Any = "independent", **others: Any
) -> Grid:
    """The distinct trees among these axes, checked. Their roots come from a fixed buffer."""
    roots = {"source": "buffer", "buffer_size": _DISTINCT_ROOTS}
    trees = expand(
        {"problem": problem, "depth": depth, "breadth": breadth, "sampling": sampling}
        | others
        | roots
    )
    for config in trees.configs.values():
        Lookahead(config.settings.depth, config.settings.breadth).check_size(config.problem.env)
    return trees


def measure(configs: Iterable[Config]) -> Iterator[dict[str, Any]]:
    """Yield a row for each config. `seconds` and `simulator_calls` are for one target."""
    for config in configs:
        experiment, settings = assemble(config), config.settings
        row = {"problem": settings.problem} | _measure(experiment)
        if isinstance(experiment.env, FiniteMDP):
            row |= accuracy.measure(experiment.env, experiment.lookahead, settings.discount)
        yield row


def tabulate(rows: Iterable[dict[str, Any]]) -> pd.DataFrame:
    """Add the prediction: (mA)^(n-1) leaves, each at the problem's median time per leaf."""
    table = pd.DataFrame(rows)
    per_leaf = (table["seconds"] / table["leaves"]).groupby(table["problem"]).transform("median")
    return table.assign(predicted_seconds=table["leaves"] * per_leaf)


def _measure(experiment: Experiment) -> dict[str, Any]:
    env, q = as_jax(cast((experiment.env, experiment.q), "float32"))
    lookahead, buffer, key = experiment.lookahead, experiment.source, jax.random.key(0)
    assert isinstance(buffer, Buffer)
    roots = min(max(_LEAVES // lookahead.shape(env).leaves, 1), _MOST_ROOTS)
    pairs = as_jax(
        jax.tree.map(lambda x: np.resize(x, (roots, *x.shape[1:])), (buffer.states, buffer.actions))
    )
    tree: dict[str, Any] = {
        name: getattr(lookahead, name) for name in ("depth", "breadth", "sampling")
    }

    def call() -> jax.Array:
        return build_targets(key, env, q, *pairs, **tree, discount=experiment.discount)

    first, times = _timed(call), [_timed(call)]
    while sum(times) < _TIMING_SECONDS:
        times.append(_timed(call))
    request = Request(key, env, q, pairs[0], pairs[1], lookahead, experiment.discount)
    return tree | {
        "deterministic": is_deterministic(env),
        "leaves": lookahead.shape(env).leaves,
        "simulator_calls": lookahead.shape(env).nodes,
        "roots": roots,
        "seconds": min(times) / roots,
        "compile_seconds": max(first - min(times), 0),
        "peak_bytes": request.peak_bytes(),
    }


def _timed(call: Callable[[], jax.Array]) -> float:
    start = time.perf_counter()
    call().block_until_ready()
    return time.perf_counter() - start
