"""Deal runs into lanes and keep every core busy with them."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int, PRNGKeyArray

from mqjax import backend, checks, layout
from mqjax.arrays import cast
from mqjax.draws import Stream, as_keys
from mqjax.envs import FiniteMDP
from mqjax.q_functions import LinearQ
from mqjax.sources import Replay
from mqjax.training import loop
from mqjax.training.experiment import Experiment

_PIECE_SECONDS = 0.5  # Ctrl-C and progress are seen only between compiled calls
_FIRST_PIECE_CALLS = 2**18

_init = backend.Compiled(loop.init)
_advance = backend.Compiled(loop.advance, donate_first=True)


class Run(eqx.Module):
    """The final q, and metrics with one entry per logged step.

    After a batch of keys, every array leads with the axes of that batch.
    """

    q: LinearQ
    metrics: dict[str, Array]


class Outcome(NamedTuple):
    """Results with a leading axis of runs."""

    weights: Any
    log: dict[str, Any]
    seconds: Any


class Group:
    """Runs of experiments that differ only in their dials, and so share one compilation."""

    def __init__(
        self, experiments: Sequence[Experiment], which: Int[np.ndarray, " runs"], streams: Stream
    ) -> None:
        """Run i trains `experiments[which[i]]` with the draws of `streams[i]`."""
        xp: Any = jnp if backend.is_tracing() else np
        dials = [eqx.partition(experiment.dials(), eqx.is_array) for experiment in experiments]
        stacked = jax.tree.map(lambda *xs: xp.stack(xs), *(arrays for arrays, _ in dials))
        experiment = experiments[0].with_dials(eqx.combine(stacked, dials[0][1]))
        experiment = eqx.tree_at(lambda e: e.rule, experiment, experiment.rule.simplified())
        with _precision(experiment.dtype):
            self.experiment = cast(experiment, experiment.dtype)
        self.optimal_q = None
        if isinstance(experiment.env, FiniteMDP):
            optimal_q = _optimal_q(experiment.env, experiment.discount, experiment.dtype)
            self.optimal_q = xp.asarray(optimal_q)
        self.which, self.streams, self.runs = xp.asarray(which), streams, len(which)

        lanes = layout.lanes_for_runs(
            self.runs,
            experiment.leaves_per_step,
            experiment.q.features.is_wide,
            _bytes_per_run(experiment),
        )
        # Spare lanes repeat the last run, so that every chunk has one shape.
        self.chunks = (
            np.arange(-(-self.runs // lanes) * lanes).clip(max=self.runs - 1).reshape(-1, lanes)
        )

    def lanes(self, chunk: Int[Array, " lanes"]) -> loop.Lanes:
        which = self.which[chunk]
        dials = jax.tree.map(lambda x: x[which] if eqx.is_array(x) else x, self.experiment.dials())
        return loop.Lanes(
            self.experiment.with_dials(dials),
            Stream(*(word[chunk] for word in self.streams)),
            None if self.optimal_q is None else self.optimal_q[..., which],
        )


def train(key: PRNGKeyArray, experiment: Experiment) -> Run:
    """Train one run for each key. Works inside `jit`, `vmap` and `scan`.

    It is fastest when called directly with a batch of keys: it then uses every core.
    """
    checks.instance("experiment", experiment, Experiment, "mq.experiment(settings)")
    keys = as_keys(key)
    if not keys.size:
        raise ValueError(f"key has shape {list(keys.shape)}. Pass at least one key.")
    streams, which = Stream.from_keys(keys.ravel()), np.zeros(keys.size, int)
    if backend.is_tracing():
        xp: Any = jnp
        outcome = _train_traced(Group([experiment], which, streams))
    else:
        xp = np
        with train_groups([Group([experiment], which, jax.device_get(streams))]) as outcomes:
            outcome = next(outcomes)

    def for_each_key(x: Any) -> Any:
        return xp.broadcast_to(x, keys.shape + x.shape) if eqx.is_array(x) else x

    weights = outcome.weights.reshape(keys.shape + experiment.q.weights.shape)
    log = {name: rows.reshape(*keys.shape, -1) for name, rows in outcome.log.items()}
    with _precision(experiment.dtype):
        weights, log = jax.device_put(
            (weights, log | {"step": for_each_key(experiment.logged_steps.astype(np.int32))})
        )
        q = jax.tree.map(for_each_key, cast(experiment.q, experiment.dtype))
    return Run(eqx.tree_at(lambda q: q.weights, q, weights), log)


@contextmanager
def train_groups(
    groups: Sequence[Group], report: Callable[[Group, int], None] = lambda group, updates: None
) -> Iterator[Iterator[Outcome]]:
    """Train in the background, for as long as the caller reads each group's outcome.

    `report` hears from any thread how many more updates are done.
    """
    stop = threading.Event()
    jobs = [
        partial(_train_chunk, group, chunk, partial(report, group), stop)
        for group in groups
        for chunk in group.chunks
    ]
    try:
        outcomes = backend.in_parallel(jobs)
        yield (
            jax.tree.map(lambda *xs: np.concatenate(xs), *(next(outcomes) for _ in group.chunks))
            for group in groups
        )
    finally:
        stop.set()


def _train_chunk(
    group: Group, chunk: Any, report: Callable[[int], None], stop: threading.Event
) -> Outcome:
    experiment, runs = group.experiment, chunk[-1] - chunk[0] + 1
    if stop.is_set():
        raise CancelledError
    with _precision(experiment.dtype):
        lanes = group.lanes(chunk)
        # No blocks: this call only compiles, so that the clock below leaves that out.
        progress = _advance(_init(lanes), lanes, np.int32(0))
        piece = _FIRST_PIECE_CALLS / (len(chunk) * experiment.block * experiment.calls_per_step)
        done, seconds = 0, 0.0
        while done < experiment.steps and not stop.is_set():
            blocks = min(max(int(piece), 1), experiment.blocks - done // experiment.block)
            began = time.perf_counter()
            progress = _advance(progress, lanes, np.int32(blocks))
            reached, elapsed = int(progress.step), time.perf_counter() - began
            report(runs * (reached - done))
            done, seconds, piece = reached, seconds + elapsed, blocks * _PIECE_SECONDS / elapsed
        results = jax.device_get((progress.learner.weights, progress.log))
    weights, log = jax.tree.map(lambda x: np.moveaxis(x, -1, 0)[:runs], results)
    return Outcome(weights, log, np.full(runs, seconds / runs))


def _train_traced(group: Group) -> Outcome:
    def train_chunk(chunk: Array) -> Any:
        lanes = group.lanes(chunk)
        progress = loop.advance(loop.init(lanes), lanes, group.experiment.blocks)
        return jax.tree.map(
            lambda x: jnp.moveaxis(x, -1, 0), (progress.learner.weights, progress.log)
        )

    results = lax.map(train_chunk, group.chunks)
    weights, log = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[: group.runs], results)
    return Outcome(weights, log, None)


def _bytes_per_run(experiment: Experiment) -> int:
    """Roughly: the weights, the log, and a replay buffer of states that have a few fields."""
    capacity = experiment.source.capacity if isinstance(experiment.source, Replay) else 0
    numbers = experiment.q.weights.size + 8 * (experiment.log_points + capacity)
    return numbers * np.dtype(experiment.dtype).itemsize


def _precision(dtype: str) -> AbstractContextManager[Any]:
    """The mode in which to compute in `dtype`. Inside a trace, the caller has chosen it."""
    if not backend.is_tracing():
        return jax.enable_x64(dtype == "float64")
    if dtype == "float64" and not jax.enable_x64.value:
        raise ValueError(
            "dtype='float64' inside jit or vmap needs JAX's 64-bit mode. Make the outer call "
            "under `with jax.enable_x64(True):`, or call train directly."
        )
    return nullcontext()


def _optimal_q(env: FiniteMDP, discounts: Any, dtype: str) -> Any:
    """q* as [A, S, discounts], solved in float64 on the host."""

    def solve(env: FiniteMDP, discounts: Any) -> np.ndarray:
        distinct, which = np.unique(discounts, return_inverse=True)
        return np.stack([env.optimal_q(discount).T for discount in distinct], -1)[
            ..., which
        ].astype(dtype)

    if not checks.is_traced(env, discounts):
        return solve(env, discounts)
    shape = jax.ShapeDtypeStruct((env.num_actions, env.num_states, len(discounts)), dtype)
    return jax.pure_callback(
        solve, shape, *lax.stop_gradient((env, discounts)), vmap_method="sequential"
    )
