"""Digests of what the user's code in an experiment computes."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from mqjax._xla import reach, traces
from mqjax.features.base import PerPair, Weights
from mqjax.q.base import TrainableQ, digest_in
from mqjax.rules import Rule
from mqjax.sources import Replay
from mqjax.training.experiment import Experiment

_STEP = jax.ShapeDtypeStruct((), jnp.int32)


def of_experiment(experiment: Experiment) -> Hashable:
    """`jit` knows that code only by its identity, so this goes with it. The dials are stacked."""
    source, q = experiment.source, experiment.q
    return (
        digest_in(experiment.env, q),
        of_rule(experiment.rule, q, experiment.batch_size, len(experiment.discount)),
        reach.remembered(_of_schedule, source.epsilon) if isinstance(source, Replay) else None,
    )


def of_rule(rule: Rule, q: TrainableQ, batch_size: int, lanes: int) -> str | None:
    """None for a built-in rule. Its numbers, one for each lane, are no part of this."""
    shape = (*q.weights.shape[:-1], *q.features.working_shape, lanes)
    return reach.remembered(_of_rule, rule, shape, batch_size)


class _AnyBatch(NamedTuple):
    """It stands for every batch: each answer depends on all its arguments, in a way of its own."""

    pairs: Any  # an array with one number for each

    def value(self, weights: Weights) -> PerPair:
        return self.pairs * weights.sum()

    def target(self, weights: Weights, clip: Array | None = None) -> PerPair:
        target = self.pairs + weights.sum()
        return target if clip is None else target * clip

    def add(self, weights: Weights, amounts: PerPair) -> Weights:
        return weights + jnp.sum(amounts)


def _of_rule(rule: Rule, shape: tuple[int, ...], batch_size: int) -> str:
    weights, pairs = (
        jax.ShapeDtypeStruct(x, jnp.result_type(float)) for x in (shape, (batch_size, shape[-1]))
    )
    with traces.tracing(f"rule={type(rule).__name__}"):
        start, (state, _) = traces.trace(lambda rule, w: (rule.init(w), rule.bound), rule, weights)
        step, _ = traces.trace(type(rule).update, rule, weights, state, _AnyBatch(pairs), _STEP)
    return traces.digest(start) + traces.digest(step)


def _of_schedule(epsilon: Callable[[Array], Any]) -> str:
    with traces.tracing("epsilon"):
        return traces.digest(traces.trace(lambda at, step: at(step), epsilon, _STEP)[0])
