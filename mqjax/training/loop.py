"""The one training loop, as pure functions: `init`, then `advance`.

Runs go side by side in *lanes*, the last axis of every batch, under one step counter.
"""

from enum import IntEnum
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Int, PyTree

from mqjax.arrays import take, where
from mqjax.backend import separately
from mqjax.draws import Stream
from mqjax.features.base import Weights
from mqjax.sources import Player, Replay
from mqjax.training import batches, metrics
from mqjax.training.experiment import Experiment
from mqjax.training.metrics import QTable, Tally


class Purpose(IntEnum):
    """The first part of a draw's address; the step and the place in the tree follow."""

    START = 0
    PLAY = 1
    LEARN = 2


class Lanes(NamedTuple):
    """Runs that advance together. The experiment's dials have one entry for each."""

    experiment: Experiment
    streams: Stream
    optimal_q: QTable | None
    room: int  # for leaves; see `layout`


class Learner(NamedTuple):
    weights: Weights
    rule_state: PyTree
    player: Player | None
    tally: Tally


class Progress(NamedTuple):
    learner: Learner
    step: Int[Array, ""]
    row: Int[Array, ""]
    log: dict[str, Array]  # each [log_points, lanes]


def init(lanes: Lanes) -> Progress:
    experiment, streams, optimal_q, _ = lanes
    weights = jnp.asarray(experiment.q.weights)
    weights = weights.reshape(*weights.shape[:-1], *experiment.q.features.working_shape, 1)
    weights = jnp.broadcast_to(weights, weights.shape[:-1] + streams.first.shape)
    player = None
    if isinstance(source := experiment.source, Replay):
        start = streams.fork(Purpose.START)
        player = source.start(experiment.env, start, experiment.block, weights.dtype)
    tally = Tally.start(experiment, weights)
    row = jax.eval_shape(lambda: metrics.measure(experiment, weights, tally, optimal_q))
    log = jax.tree.map(lambda x: jnp.zeros((experiment.log_points, *x.shape), x.dtype), row)
    learner = Learner(weights, experiment.rule.init(weights), player, tally)
    return Progress(learner, jnp.int32(0), jnp.int32(0), log)


def advance(progress: Progress, lanes: Lanes, until: Int[Array, ""]) -> Progress:
    """Train up to any step. Going on from there gives the same results as never stopping."""
    return lax.while_loop(lambda now: now.step < until, partial(_block, lanes, until), progress)


def run(lanes: Lanes) -> Progress:
    """Train from start to finish, as one `scan` over the blocks."""
    block = partial(_block, lanes, lanes.experiment.steps)
    return lax.scan(lambda now, _: (block(now), None), init(lanes), length=lanes.experiment.blocks)[
        0
    ]


def _block(lanes: Lanes, until: ArrayLike, progress: Progress) -> Progress:
    """Finish the block that is under way, or as much of it as comes before `until`."""
    experiment, streams, optimal_q, room = lanes
    env, source, features = experiment.env, experiment.source, experiment.q.features
    first = progress.step - progress.step % experiment.block
    steps = first + jnp.arange(experiment.block, dtype=jnp.int32)
    end = jnp.minimum(first + experiment.block, until)

    learn = streams.fork(Purpose.LEARN)
    batch_at = batches.prepare(experiment, progress.learner.player, learn, steps, room)
    if isinstance(source, Replay):
        luck = source.luck(env, streams.fork(Purpose.PLAY), steps, experiment.dtype)

    def one_step(step: Array, learner: Learner) -> Learner:
        weights, rule_state, player, tally = learner
        batch = batch_at(step - first)
        tally = tally.after_update(batch, weights)
        weights, rule_state = experiment.rule.update(weights, rule_state, batch, step)
        if isinstance(source, Replay) and player is not None:
            code = batches.encode(experiment, player.state, player.age.shape)
            q = separately(features.values, weights, code)
            player, ended, score = source.play(env, player, q, take(luck, step - first), step)
            tally = tally.after_play(ended, score)
        return Learner(weights, rule_state, player, tally)

    def until_next_row(progress: Progress) -> Progress:
        """Rows fall where they will, so a block may be run in several stretches."""
        due = jnp.asarray(experiment.logged_steps, jnp.int32)[progress.row]
        stop = jnp.minimum(due, end)
        learner = lax.fori_loop(progress.step, stop, one_step, progress.learner)
        row = lax.cond(
            stop == due,
            partial(metrics.measure, experiment, learner.weights, learner.tally, optimal_q),
            lambda: jax.tree.map(lambda x: jnp.zeros(x.shape[1:], x.dtype), progress.log),
        )
        # A row that is not yet due is blank, and is written over when it is.
        write = partial(lax.dynamic_update_index_in_dim, index=progress.row, axis=0)
        log = jax.tree.map(write, progress.log, row)
        tally = where(stop == due, learner.tally.after_row(row), learner.tally)
        return Progress(learner._replace(tally=tally), stop, progress.row + (stop == due), log)

    return lax.while_loop(lambda progress: progress.step < end, until_next_row, progress)
