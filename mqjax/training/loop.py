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

from mqjax._util.state_numbers import state_number
from mqjax._xla.arrays import Slices, over, where
from mqjax._xla.backend import as_kernel
from mqjax._xla.draws import Stream
from mqjax.envs.base import State, count_observations
from mqjax.envs.reading import read
from mqjax.features.base import Weights
from mqjax.models.base import Steps
from mqjax.sources import Logged, Replay
from mqjax.sources.replay import Player
from mqjax.training import batches, metrics, modelling
from mqjax.training.experiment import Experiment
from mqjax.training.metrics import QTable, Tally
from mqjax.training.modelling import Modelling


class Purpose(IntEnum):
    """The first part of a draw's address; the step and the place in the tree follow."""

    START = 0
    PLAY = 1
    LEARN = 2
    WEIGHTS = 3
    MODEL = 4
    EVALUATE = 5


class Lanes(NamedTuple):
    """Runs that advance together. The experiment's dials have one entry for each."""

    experiment: Experiment
    streams: Stream
    optimal_q: QTable | None
    room: int  # for leaves; see `layout`
    compensated: bool  # see `rounding`


class Learner(NamedTuple):
    weights: Weights
    rule_state: PyTree
    player: Player | None
    tally: Tally


class Progress(NamedTuple):
    learner: Learner
    model: Modelling | None  # it changes only between blocks
    step: Int[Array, ""]
    row: Int[Array, ""]
    log: dict[str, Array]  # each [log_points, lanes]
    seen: Int[Array, "2"] | None  # the lowest and highest numbered observation; see `_may_stray`


class Block(NamedTuple):
    """What can be known of some steps before the weights are."""

    steps: Int[Array, " block"]
    ahead: batches.Ahead
    luck: Slices | None
    real: Steps | None  # the roots' own steps, for a model to learn from
    seen: Int[Array, "2"] | None


def init(lanes: Lanes) -> Progress:
    experiment, streams, *_ = lanes
    features, weights = experiment.q.features, jnp.asarray(experiment.q.weights)
    weights = weights.reshape(*weights.shape[:-1], *features.working_shape, 1)
    weights = jnp.broadcast_to(weights, weights.shape[:-1] + streams.first.shape)
    weights = features.initial(weights, streams.fork(Purpose.WEIGHTS))
    player = model = None
    if experiment.model is not None:
        model = modelling.start(experiment, experiment.model, streams.fork(Purpose.MODEL))
    if isinstance(source := experiment.source, Replay):
        start, records = streams.fork(Purpose.START), model is not None
        player = source.start(experiment.env, start, experiment.block, weights.dtype, records)
    rule_state = experiment.rule.init(weights, lanes.compensated)
    learner = Learner(weights, rule_state, player, Tally.start(experiment, weights))
    seen = jnp.zeros(2, jnp.int32) if _may_stray(experiment) else None
    progress = Progress(learner, model, jnp.int32(0), jnp.int32(0), {}, seen)
    row = jax.eval_shape(partial(_row, lanes), progress)
    log = jax.tree.map(lambda x: jnp.zeros((experiment.log_points, *x.shape), x.dtype), row)
    return progress._replace(log=log)


def advance(progress: Progress, lanes: Lanes, until: Int[Array, ""]) -> Progress:
    """Train up to any step. Going on from there gives the same results as never stopping."""

    def block(now: Progress) -> Progress:
        return as_kernel(_learn, lanes, now, as_kernel(_prepare, lanes, now), until)

    return lax.while_loop(lambda now: now.step < until, block, progress)


def run(lanes: Lanes) -> Progress:
    """Train from start to finish, as one `scan` over the blocks."""

    def block(now: Progress, _: None) -> tuple[Progress, None]:
        return _learn(lanes, now, _prepare(lanes, now), lanes.experiment.steps), None

    return lax.scan(block, init(lanes), length=lanes.experiment.blocks)[0]


def _prepare(lanes: Lanes, progress: Progress) -> Block:
    (experiment, streams, *_), source = lanes, lanes.experiment.source
    first = progress.step - progress.step % experiment.block
    steps = first + jnp.arange(experiment.block, dtype=jnp.int32)
    roots = batches.draw(experiment, progress.learner.player, streams.fork(Purpose.LEARN), steps)
    luck = None
    if isinstance(source, Replay):
        play = streams.fork(Purpose.PLAY)
        luck = Slices(source.luck(experiment.env, play, steps, experiment.dtype))
    real = progress.model and (roots.states, roots.actions)
    seen = None if progress.seen is None else _seen(experiment, roots, progress.seen)
    return Block(steps, _grower(lanes, progress).ahead(roots), luck, real, seen)


def _may_stray(experiment: Experiment) -> bool:
    """Whether numbered observations could leave their range, as only the user's code can."""
    return count_observations(experiment.env) is not None and read(experiment.env) is not None


def _seen(experiment: Experiment, roots: batches.Roots, so_far: Array) -> Int[Array, "2"]:
    if roots.observed:
        before, _, after, ended = roots.states
        numbers = jnp.stack([before, jnp.where(ended, before, after)])
    else:
        numbers = over(roots.actions.shape, experiment.env.observe, roots.states)
    numbers = jnp.append(state_number(numbers), so_far)
    return jnp.stack([numbers.min(), numbers.max()])


def _grower(lanes: Lanes, progress: Progress) -> batches.Grower:
    return batches.Grower(lanes.experiment, progress.model and progress.model.knowledge, lanes.room)


def _learn(lanes: Lanes, progress: Progress, block: Block, until: ArrayLike) -> Progress:
    """Finish the block that is under way, or as much of it as comes before `until`."""
    (experiment, streams, *_), (steps, ahead, luck, real, seen) = lanes, block
    env, source = experiment.env, experiment.source
    first, end = steps[0], jnp.minimum(steps[-1] + 1, until)
    trees_at = partial(_grower(lanes, progress).trees, ahead)

    def one_step(step: Array, learner: Learner) -> Learner:
        weights, rule_state, player, tally = learner
        batch = batches.Batch(experiment, trees_at(step - first), weights)
        weights, rule_state = experiment.rule.update(weights, rule_state, batch, step)
        tally = tally.after_update(batch, learner.weights)
        if isinstance(source, Replay) and player is not None and luck is not None:
            now, limit = luck[step - first], experiment.time_limit
            q = _for_acting(experiment, weights, player.state, now.explores)
            player, ended, score = source.play(env, player, q, now, step, limit)
            tally = tally.after_play(ended, score)
        return Learner(weights, rule_state, player, tally)

    def until_next_row(progress: Progress) -> Progress:
        """Rows fall where they will, so a block may be run in several stretches."""
        due = jnp.asarray(experiment.logged_steps, jnp.int32)[progress.row]
        stop = jnp.minimum(due, end)
        learner = lax.fori_loop(progress.step, stop, one_step, progress.learner)
        row = lax.cond(
            stop == due,
            partial(_row, lanes, progress._replace(learner=learner, step=stop)),
            lambda: jax.tree.map(lambda x: jnp.zeros(x.shape[1:], x.dtype), progress.log),
        )
        # A row that is not yet due is blank, and is written over when it is.
        write = partial(lax.dynamic_update_index_in_dim, index=progress.row, axis=0)
        log = jax.tree.map(write, progress.log, row)
        tally = where(stop == due, learner.tally.after_row(row), learner.tally)
        model = progress.model and progress.model.after_row(stop == due)
        return Progress(
            learner._replace(tally=tally), model, stop, progress.row + (stop == due), log, seen
        )

    progress = lax.while_loop(lambda progress: progress.step < end, until_next_row, progress)
    if real is None or isinstance(source, Logged):
        return progress
    lesson = progress.learner.player, real, streams.fork(Purpose.MODEL), steps
    # A loop of one turn or none, where `cond` would copy the model's tables.
    turns = (progress.step > steps[-1]).astype(jnp.int32)
    refit = lambda _, model: modelling.after_block(experiment, model, *lesson)  # noqa: E731
    return progress._replace(model=lax.fori_loop(0, turns, refit, progress.model))


def _for_acting(experiment: Experiment, weights: Weights, state: State, explores: Array) -> Array:
    values = partial(batches.action_values, experiment, weights, state, explores.shape)
    if explores.size > 1 or not experiment.q.features.is_wide:
        return values()
    unread = jnp.zeros((experiment.env.num_actions, 1), weights.dtype)
    return lax.cond(explores[0], lambda: unread, values)


def _row(lanes: Lanes, progress: Progress) -> dict[str, Array]:
    (experiment, streams, optimal_q, *_), (weights, _, _, tally) = lanes, progress.learner
    row = metrics.measure(experiment, weights, tally, optimal_q)
    if experiment.eval_episodes:
        episodes = streams.fork(Purpose.EVALUATE).fork(progress.step)
        row["eval_return"] = metrics.greedy_return(experiment, weights, episodes)
    return row | (progress.model.columns() if progress.model else {})
