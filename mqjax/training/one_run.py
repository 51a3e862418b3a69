"""Running a rule, which is written for one run, in every lane."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from mqjax._xla.lanes import in_every_lane
from mqjax._xla.packed import Packed
from mqjax._xla.tracing import trace_state
from mqjax.q.base import LaneWeights
from mqjax.rules.base import PerPair, Rule, RuleState, Weights
from mqjax.training.batches import LaneBatch
from mqjax.training.values import Double


class Updated(NamedTuple):
    weights: LaneWeights
    state: RuleState
    largest_return: Array | None  # of the trees, if the rule grew them; see `Paths`


def init(rule: Rule, weights: LaneWeights, compensated: bool) -> RuleState:
    """The rule's arrays lead with an axis of lanes, and those of the result end in one."""
    start = lambda rule, weights: rule.unpacked().init(weights, compensated)  # noqa: E731
    return jax.vmap(start, (0, -1), -1)(Packed.of(rule), weights)


def update(rule: Rule, state: RuleState, batch: LaneBatch, step: Array) -> Updated:
    def one_run(lane: Array, rule: Packed, weights: Weights, state: RuleState, q: Array) -> Updated:
        view = _OneRun(batch, lane, weights, q)
        weights, state = rule.unpacked().update(weights, state, view, step)
        return Updated(weights, state, view.largest_return)

    lanes, rest = jnp.arange(batch.values.shape[-1]), (batch.weights, state, batch.values)
    return jax.vmap(one_run, (0, 0, -1, -1, -1), -1)(lanes, Packed.of(rule), *rest)


class _OneRun:
    """One lane of a batch, as `rules.base.Batch` describes it."""

    def __init__(
        self, batch: LaneBatch, lane: Int[Array, ""], weights: Weights, values: PerPair
    ) -> None:
        self._batch, self._lane, self._weights, self._values = batch, lane, weights, values
        self._trace = trace_state()
        self.largest_return: PerPair | None = None

    @property
    def size(self) -> int:
        return self._batch.size

    def value(self, weights: Weights) -> PerPair:
        if weights is self._weights:
            return self._values
        return self._differentiable(LaneBatch.value, weights)

    def target(
        self, weights: Weights, clip: Array | None = None, chooser: Weights = None
    ) -> PerPair:
        weights = weights if chooser is None else Double(chooser, weights)
        clip = None if clip is None else jnp.asarray(clip, self._values.dtype)
        if trace_state() != self._trace:  # in the rule's own `grad` or `cond`, which nothing leaves
            return self._differentiable(LaneBatch.target, weights, clip)
        like = self._values, self._values
        targets, self.largest_return = self._call(LaneBatch.search, weights, clip, like=like)
        return targets

    def add(self, weights: Weights, amounts: PerPair) -> Weights:
        amounts = jnp.broadcast_to(amounts, self._values.shape).astype(self._values.dtype)
        return self._call(LaneBatch.add, weights, amounts, like=weights)

    def _call(self, method: Any, weights: Weights, *others: Any, like: Any) -> Any:
        is_present = weights is self._weights  # which the batch has at hand, with their lanes

        def call(batch: LaneBatch, own: tuple[Any, ...]) -> Any:
            return jax.tree.unflatten(
                jax.tree.structure(like),
                jax.tree.leaves(method(batch, batch.weights if is_present else own[0], *own[1:])),
            )

        own = None if is_present else weights, *others
        return in_every_lane(call, self._lane, self._batch, own, like)

    def _differentiable(self, method: Any, weights: Weights, *others: Any) -> PerPair:
        """JAX cannot differentiate `in_every_lane`, so the gradient is one more such call."""
        if trace_state() == self._trace:
            return self._call(method, weights, *others, like=self._values)
        held = Packed.of((self._batch, self._lane, self._values))
        return _with_gradient(method, held, weights, others)


def _forward(method: Any, held: Packed, weights: Weights, others: tuple[Any, ...]) -> Any:
    batch, lane, like = held.unpacked()
    call = lambda batch, own: method(batch, *own)  # noqa: E731
    return in_every_lane(call, lane, batch, (weights, *others), like), (held, weights, others)


def _backward(method: Any, inputs: tuple[Any, ...], amounts: PerPair) -> tuple[Any, ...]:
    held, weights, others = inputs
    batch, lane, _ = held.unpacked()

    def gradient(batch: LaneBatch, own: tuple[Any, ...]) -> LaneWeights:
        weights, others, amounts = own
        return jax.vjp(lambda w: method(batch.differentiable(), w, *others), weights)[1](amounts)[0]

    return None, in_every_lane(gradient, lane, batch, (weights, others, amounts), weights), None


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _with_gradient(method: Any, held: Packed, weights: Weights, others: tuple[Any, ...]) -> Array:
    return _forward(method, held, weights, others)[0]


_with_gradient.defvjp(_forward, _backward)
