"""Digests of what the user's code in an experiment computes."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from mqjax._xla import reach, traces
from mqjax._xla.draws import Stream
from mqjax.q.base import TrainableQ
from mqjax.q.calling import digest_in
from mqjax.rules.base import PerPair, Rule, Weights
from mqjax.training.experiment import Experiment

_STEP = jax.ShapeDtypeStruct((), jnp.int32)


def of_experiment(experiment: Experiment) -> Hashable:
    """`jit` knows that code only by its identity, so this goes with it."""
    return (
        digest_in(experiment.env, experiment.q),
        of_rule(experiment.rule, experiment.q, experiment.batch_size),
        reach.remembered(_of_schedule, experiment.source.exploration),
    )


def of_rule(rule: Rule, q: TrainableQ, batch_size: int) -> str | None:
    """None for a built-in rule. Its arrays are no part of this."""
    return reach.remembered(_of_rule, rule, q, batch_size) if reach.snapshot(rule) else None


class _AnyBatch(NamedTuple):
    """It stands for every batch: each answer depends on all its arguments, in a way of its own."""

    pairs: Any  # an array with one number for each

    @property
    def size(self) -> int:
        return len(self.pairs)

    def value(self, weights: Weights) -> PerPair:
        return self.pairs * _total(weights)

    def target(
        self, weights: Weights, clip: Array | None = None, chooser: Weights = None
    ) -> PerPair:
        target = self.pairs + _total(weights) - _total(chooser)
        return target if clip is None else target * clip

    def add(self, weights: Weights, amounts: PerPair) -> Weights:
        return jax.tree.map(lambda x: x + jnp.sum(amounts), weights)


def _total(weights: Weights) -> Any:
    return sum(x.sum() for x in jax.tree.leaves(weights))


def _of_rule(rule: Rule, q: TrainableQ, batch_size: int) -> str:
    def first_weights(q: TrainableQ) -> Weights:
        lane = q.initial(Stream.from_seeds(jnp.zeros(1, jnp.uint32)))
        return jax.tree.map(lambda x: x[..., 0].astype(float), lane)

    _, weights = traces.trace(first_weights, q)
    batch = _AnyBatch(jax.ShapeDtypeStruct((batch_size,), jnp.result_type(float)))
    with traces.tracing(f"rule={type(rule).__name__}"):
        start, (state, _) = traces.trace(lambda rule, w: (rule.init(w), rule.bound), rule, weights)
        step, _ = traces.trace(type(rule).update, rule, weights, state, batch, _STEP)
    return traces.digest(start) + traces.digest(step)


def _of_schedule(epsilon: Callable[[Array], Any]) -> str:
    with traces.tracing("epsilon"):
        return traces.digest(traces.trace(lambda at, step: at(step), epsilon, _STEP)[0])
