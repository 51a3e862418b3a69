"""Keeping each run's learned model up to date, and scoring it on steps that it has not seen."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from mqjax._xla.arrays import merge_axes, where
from mqjax._xla.draws import Stream, below
from mqjax.models.base import ERRORS, Knowledge, Model, Pool, Steps
from mqjax.sources import Replay
from mqjax.training.experiment import Experiment

_HELD_OUT, _MOST_HELD_OUT = 10, 4096  # one logged row in ten, up to this many


class Modelling(NamedTuple):
    knowledge: Knowledge
    errors: Float[Array, "3 lanes"]  # the mean over the latest blocks that were scored
    blocks: Int[Array, " lanes"]  # scored since the last row of metrics

    def columns(self) -> dict[str, Array]:
        return dict(zip(ERRORS, self.errors, strict=True))

    def after_row(self, is_due: Array) -> "Modelling":
        return self._replace(blocks=jnp.where(is_due, 0, self.blocks))


def start(experiment: Experiment, model: Model, streams: Stream) -> Modelling:
    """Knowing nothing; or, if the model has logs, having been fitted to them."""
    knowledge = model.start(experiment.env, streams.fork(0), experiment.dtype)
    lanes = len(streams.first)
    errors, blocks = jnp.full((3, lanes), jnp.nan, experiment.dtype), jnp.zeros(lanes, jnp.int32)
    if (logs := model.logs) is None:
        return Modelling(knowledge, errors, blocks)

    # Shuffled, since a fixed stride could keep time with the episodes or the actions.
    rows = np.random.default_rng(0).permutation(len(logs.actions)).astype(np.int32)
    held, rest = np.split(rows, [min(len(rows) // _HELD_OUT, _MOST_HELD_OUT)])
    knowledge = model.note(knowledge, logs.rows(rest[:, None]))
    pool = _among(logs.rows(rest[:, None]))
    knowledge = model.practise(knowledge, pool, streams.fork(1), None)
    if len(held):
        unseen = logs.rows(np.repeat(held[:, None], lanes, 1))
        errors = model.errors(knowledge, unseen).mean(1)
        if model.has_gaps:  # a pair that was only held out should not stay unknown
            knowledge = model.note(knowledge, unseen)
    return Modelling(knowledge, errors, blocks)


def after_block(
    experiment: Experiment, now: Modelling, player: Any, roots: Steps, streams: Stream, steps: Array
) -> Modelling:
    """Score the block's real steps, and only then learn from them."""
    model, source = experiment.model, experiment.source
    assert model is not None
    fresh = merge_axes(roots, 2)
    pool: Pool = _among(fresh)
    if isinstance(source, Replay):
        fresh = source.played(player, steps)
        pool = lambda bits: source.draw(player, bits, steps[-1] + 1)  # noqa: E731
    blocks, scored = now.blocks + 1, model.errors(now.knowledge, fresh).mean(1)
    errors = where(blocks[None] > 1, now.errors + (scored - now.errors) / blocks, scored)
    knowledge = model.note(now.knowledge, fresh)
    knowledge = model.practise(knowledge, pool, streams.fork(2).fork(steps[0]), len(steps))
    return Modelling(knowledge, errors, blocks)


def _among(steps: Steps) -> Pool:
    count, lanes = steps[1].shape
    return lambda bits: jax.tree.map(lambda x: x[below(bits, count), jnp.arange(lanes)], steps)
