"""Drive the pure loop: in pieces that can be stopped and resumed, or inside a caller's trace."""

import math
import time
from collections.abc import Generator, Iterator
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int, PRNGKeyArray

from mqjax._util import checks
from mqjax._util.refusal import Refusal
from mqjax._xla import devices, workers
from mqjax._xla.arrays import as_jax, cast
from mqjax._xla.compiled import Compiled
from mqjax._xla.draws import Stream, as_keys
from mqjax._xla.named_arrays import Signature, Snapshot, arrays_of, signature_of, with_arrays
from mqjax._xla.tracing import is_tracing
from mqjax.q.base import LaneWeights, TrainableQ
from mqjax.training import loop, strays
from mqjax.training.experiment import Experiment
from mqjax.training.groups import Group, precision
from mqjax.training.programs import compile_side_by_side, loop_for

_PIECE_SECONDS = 0.5  # signals, progress and checkpoints come only between compiled calls

End = tuple[LaneWeights, dict[str, Array]]  # the weights and the log


class Run(eqx.Module):
    """The final q, and metrics with one entry per logged step.

    After a batch of keys, every array leads with the axes of that batch.
    """

    q: TrainableQ
    metrics: dict[str, Array]


class Training:
    """One chunk of a group, under way on the default device. Use it under `precision`.

    It goes on from `saved` if that has just the arrays of its state, and otherwise starts afresh.
    """

    def __init__(
        self, group: Group, chunk: Int[np.ndarray, " lanes"], saved: Snapshot | None = None
    ) -> None:
        self._group, self._lanes = group, (group.shared(), group.chunk(chunk))
        self._program, device = loop_for(*self._lanes), jax.default_device.value
        self._kind = device, len(chunk)
        if is_new := device not in self._program.devices:
            compile_side_by_side(self._program, *self._lanes)
        self._progress, self.seconds, self.step = self._program.init(*self._lanes), 0.0, 0
        if saved is not None and saved.signature == signature_of(self._progress):
            self._progress = devices.to_device(with_arrays(self._progress, saved.arrays))
            self.seconds, self.step = saved.seconds, int(self._progress.step)
        if is_new or self._kind not in group.updates_per_second:
            # No steps: this call only compiles, so that the clock leaves that out.
            self._advance(self.step)
            self._program.devices.add(device)
            # Start well short, since the estimate knows nothing of a user's environment.
            group.updates_per_second.setdefault(self._kind, 0.1 / group.seconds(len(chunk), 1))

    def pieces(self) -> Iterator[int]:
        """Train to the end, yielding the number of updates in each piece.

        `seconds` leaves evaluation out: the stride that ends in one is a piece of its own, and
        counts at the pace of the piece before.
        """
        updates_per_second = self._group.updates_per_second
        clock = self._group.experiment.clock
        while self.step < clock.updates:
            pace, free = updates_per_second[self._kind], self._updates_without_evaluation()
            strides = max(int(_PIECE_SECONDS * pace / clock.stride), 1)
            taken = min(strides * clock.stride, free) or clock.stride
            began = time.perf_counter()
            self._advance(self.step + taken)
            elapsed = time.perf_counter() - began if free else taken / pace
            self.seconds, updates_per_second[self._kind] = self.seconds + elapsed, taken / elapsed
            yield taken

    def _updates_without_evaluation(self) -> int:
        """From here on. Where nearly every stride evaluates, no pace can be told apart."""
        experiment, clock = self._group.experiment, self._group.experiment.clock
        if not experiment.eval_episodes or clock.stops < 2 * experiment.log_points:
            return clock.updates - self.step
        rows = experiment.logged_updates
        return int(rows[rows > self.step][0]) - clock.stride - self.step

    def _advance(self, until: int) -> None:
        self._progress = self._program.advance(self._progress, *self._lanes, np.int32(until))
        self.step = int(self._progress.step)
        strays.refuse(self._progress.seen, self._group.experiment)

    def snapshot(self) -> Snapshot:
        return Snapshot(signature_of(self._progress), arrays_of(self._progress), self.seconds)

    @property
    def end(self) -> End:
        return self._progress.learner.weights, self._progress.log

    def results(self) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """The weights as they are stored, and the log, with the lanes first."""
        parameters, log = jax.tree.map(lambda x: np.moveaxis(x, -1, 0), jax.device_get(self.end))
        q, lanes = self._group.experiment.q, self._kind[1]
        shaped = jax.tree.map(lambda x, own: x.reshape(lanes, *own.shape), parameters, q.parameters)
        return q.with_parameters(shaped).weights, log


def state_signature(group: Group, lanes: int) -> Signature:
    """What a snapshot of a chunk with this many lanes must have. Nothing is compiled."""
    with precision(group.experiment.dtype), jax.default_device(group.slots[0]):
        return signature_of(Compiled(loop.init).shapes(group.lanes(np.zeros(lanes, int))))


def train(key: PRNGKeyArray, experiment: Experiment) -> Run:
    """Train one run for each key. Works inside `jit`, `vmap` and `scan`.

    It is fastest when called directly with a batch of keys: it then uses every core.
    """
    checks.instance("experiment", experiment, Experiment, "mq.experiment(settings)")
    keys = as_keys(key)
    if not keys.size:
        raise Refusal(f"key has shape {list(keys.shape)}. Pass at least one key.")
    traced, streams = is_tracing(), Stream.from_keys(keys.ravel())
    streams = streams if traced else jax.device_get(streams)
    group = Group(experiment, [experiment.hyperparameters], np.zeros(keys.size, int), streams)
    chunks = group.deal(np.arange(keys.size))

    def for_each_key(x: Any) -> Any:
        xp: Any = jnp if traced else np  # NumPy's is a view, so a table of features is not copied
        return xp.broadcast_to(x, keys.shape + x.shape) if eqx.is_array(x) else x

    with precision(experiment.dtype):
        weights, log = (_in_one_scan if traced else _on_every_core)(group, chunks, keys.shape)
        q = jax.tree.map(for_each_key, cast(experiment.q, experiment.dtype))
        log["step"] = for_each_key(experiment.logged_steps.astype(np.int32))
        weights = jax.tree.map(lambda x, own: x.reshape(own.shape), weights, q.parameters)
        weights, log = jax.device_put((weights, log))
    return Run(q.with_parameters(weights), log)


def _on_every_core(group: Group, chunks: np.ndarray, shape: tuple[int, ...]) -> End:
    def job(chunk: np.ndarray) -> Generator[int, None, End]:
        with precision(group.experiment.dtype):
            training = Training(group, chunk)
            yield from training.pieces()
            return training.end

    ends = workers.run_long([(group.slots, job(chunk)) for chunk in chunks])
    if group.on_cpu:  # where there may be thousands of chunks
        return _by_key(jax.tree.map(lambda *parts: np.stack(parts), *ends), shape)
    return _by_key_on_device(ends, shape)


def _in_one_scan(group: Group, chunks: np.ndarray, shape: tuple[int, ...]) -> End:
    def train_chunk(chunk: Array) -> End:
        end = loop.run(as_jax(group.lanes(chunk)))
        return end.learner.weights, end.log

    return _by_key(lax.map(train_chunk, chunks), shape)


def _by_key(ends: End, shape: tuple[int, ...]) -> End:
    """From [chunks, ..., lanes] to [*shape, numbers], without the spare lanes."""

    def one(x: Array) -> Array:
        runs = x.reshape(len(x), -1, x.shape[-1]).swapaxes(1, 2).reshape(len(x) * x.shape[-1], -1)
        return runs[: math.prod(shape)].reshape(*shape, -1)

    return jax.tree.map(one, ends)


@partial(jax.jit, static_argnums=1)
def _by_key_on_device(ends: list[End], shape: tuple[int, ...]) -> End:
    return _by_key(jax.tree.map(lambda *parts: jnp.stack(parts), *ends), shape)
