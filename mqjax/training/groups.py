"""Runs that share one compilation, and how they are dealt into lanes."""

import math
from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int, PyTree

from mqjax._util import checks, units
from mqjax._util.refusal import Refusal
from mqjax._xla import backend, devices, layout
from mqjax._xla.arrays import cast
from mqjax._xla.backend import Packed
from mqjax._xla.draws import Stream
from mqjax.envs import FiniteMDP
from mqjax.training import costs, digests, hyperparameters, loop
from mqjax.training.experiment import Experiment
from mqjax.training.rounding import needs_compensation


class Group:
    """Run i is `experiment` with the dials `each[which[i]]` and the draws of `streams[i]`.

    `memory` bounds the bytes that all calls in flight hold together; see `devices.memory_budget`.
    """

    def __init__(
        self,
        experiment: Experiment,
        each: Sequence[PyTree],
        which: Int[np.ndarray, " runs"],
        streams: Stream,
        memory: int | None = None,
    ) -> None:
        xp: Any = jnp if backend.is_tracing() else np
        experiment = experiment.with_dials(hyperparameters.stacked(each))
        self._compensated = needs_compensation(
            experiment.rule, experiment.discount, experiment.steps, experiment.dtype
        )
        experiment = eqx.tree_at(lambda e: e.rule, experiment, experiment.rule.simplified())
        with precision(experiment.dtype):
            self.experiment = cast(experiment, experiment.dtype)
            self.digest = digests.of_experiment(self.experiment)
            self.optimal_q = None
            if isinstance(experiment.env, FiniteMDP):
                self.optimal_q = xp.asarray(_optimal_q(experiment))
        self.which, self.streams, self.runs = xp.asarray(which), streams, len(which)
        self._dials = Packed.of(self.experiment.dials())
        pairs = zip(*map(jax.tree.leaves, (each[0], self.experiment.dials())), strict=True)
        self._by_lane = [
            hyperparameters.is_number(own) for own, kept in pairs if eqx.is_array(kept)
        ]
        self._on_device: dict[Any, Packed] = {}
        self.paces: dict[tuple[Any, int], float] = {}  # steps a second, by device and lanes

        self.costs = costs.estimate(self.experiment)
        with jax.default_device(min(devices.choices(), key=partial(self._ranking, memory))):
            self.slots, self.on_cpu = devices.slots(), backend.on_cpu()
            self.layout = self._lay_out(devices.memory_budget(memory))

    def _ranking(self, memory: int | None, device: Any) -> tuple[bool, float]:
        """Few runs are faster on CPU cores, since a step on a GPU has a fixed cost."""
        with jax.default_device(device):
            lanes = math.ceil(self.runs / len(devices.slots()))
            too_large = self.costs.least_bytes > devices.memory_budget(memory)
            return too_large, self.costs.seconds(lanes, 1, backend.on_cpu())

    def _lay_out(self, budget: int) -> layout.Layout:
        if self.costs.least_bytes > budget:
            raise Refusal(
                f"one run needs {units.size(self.costs.least_bytes)}, and each of the "
                f"{len(self.slots)} in flight may have {units.size(budget)}. "
                "Lower buffer_size, bins or log_points, or raise memory."
            )
        parts = self.experiment.q.features, self.experiment.model
        return layout.for_runs(
            self.runs,
            self.experiment.leaves_per_step,
            any(part.is_wide for part in parts if part is not None),
            run_bytes=self.costs.run_bytes,
            leaf_bytes=self.costs.leaf_bytes,
            budget=budget - self.costs.shared_bytes,
        )

    def seconds(self, lanes: int, steps: int) -> float:
        """An estimate for one chunk."""
        return self.costs.seconds(lanes, steps, self.on_cpu)

    def peak_bytes(self, lanes: int) -> int:
        """About the most that one chunk holds."""
        leaves = min(
            self.layout.room, lanes * self.experiment.leaves_per_step * self.experiment.block
        )
        shared, per_run, per_leaf, _ = self.costs
        return shared + lanes * per_run + leaves * per_leaf

    def deal(self, runs: Int[np.ndarray, " runs"]) -> Int[np.ndarray, "chunks lanes"]:
        """Chunks of one shape: spare lanes repeat the last run."""
        return np.pad(runs, (0, -len(runs) % self.layout.lanes), "edge").reshape(
            -1, self.layout.lanes
        )

    def lanes(self, chunk: Int[Array | np.ndarray, " lanes"]) -> loop.Lanes:
        return joined(self.experiment, self.own(chunk))

    def own(self, chunk: Int[Array | np.ndarray, " lanes"]) -> "Own":
        which = self.which[chunk]
        arrays = zip(self._dials.arrays, self._by_lane, strict=True)
        return Own(
            Packed([x[which] if by_lane else x for x, by_lane in arrays], self._dials.rest),
            Stream(*(word[chunk] for word in self.streams)),
            None if self.optimal_q is None else self.optimal_q[..., which],
            self.layout.room,
            self._compensated,
            self.digest,
        )

    def shared(self) -> Packed:
        """The experiment without its dials, copied once to each device."""
        if (device := jax.default_device.value) not in self._on_device:
            bare = self.experiment.with_dials(jax.tree.map(lambda x: 0, self.experiment.dials()))
            self._on_device[device] = devices.to_device(Packed.of(bare))
        return self._on_device[device]


class Own(NamedTuple):
    """What sets a chunk apart from the others of its group."""

    dials: Packed
    streams: Stream
    optimal_q: Any
    room: int
    compensated: bool
    digest: Hashable  # of the user's code, so that a change to what it reads compiles anew


def joined(experiment: Experiment, own: Own) -> loop.Lanes:
    whole = experiment.with_dials(own.dials.unpacked())
    return loop.Lanes(whole, own.streams, own.optimal_q, own.room, own.compensated)


def precision(dtype: str) -> AbstractContextManager[Any]:
    """The mode in which to compute in `dtype`. Inside a trace, the caller has chosen it."""
    if not backend.is_tracing():
        return jax.enable_x64(dtype == "float64")
    if dtype == "float64" and not jax.enable_x64.value:
        raise Refusal(
            "dtype='float64' inside jit or vmap needs JAX's 64-bit mode. Make the outer call "
            "under `with jax.enable_x64(True):`, or call train directly."
        )
    return nullcontext()


def _optimal_q(experiment: Any) -> Any:
    """q* as [A, S, discounts], solved in float64 on the host."""
    env, discounts, dtype = experiment.env, experiment.discount, experiment.dtype

    def solve(env: FiniteMDP, discounts: Any) -> np.ndarray:
        distinct, which = np.unique(discounts, return_inverse=True)
        tables = np.stack([env.optimal_q(discount).T for discount in distinct], -1)
        return tables[..., which].astype(dtype)

    if not checks.is_traced(env, discounts):
        return solve(env, discounts)
    shape = jax.ShapeDtypeStruct((env.num_actions, env.num_states, len(discounts)), dtype)
    return jax.pure_callback(
        solve, shape, *lax.stop_gradient((env, discounts)), vmap_method="sequential"
    )
