"""What a run records about itself."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from mqjax._util.sums import Sum
from mqjax._xla.arrays import max_over_rows
from mqjax._xla.draws import Stream
from mqjax.envs import FiniteMDP
from mqjax.envs.base import State
from mqjax.envs.episodes import greedy_returns, required_limit
from mqjax.features.base import Weights
from mqjax.training.batches import Batch, action_values, encode
from mqjax.training.experiment import Experiment

DIVERGED_AT = 1e6  # times the problem's scale

PerLane = Float[Array, " lanes"]
QTable = Float[Array, "A S lanes"]


class Tally(NamedTuple):
    """Running totals, kept between one row of metrics and the next."""

    initial: PerLane  # the largest initial |q|
    gain: PerLane  # the largest |discounted sum of rewards| on a path of a tree
    peak: PerLane  # the largest |q| of a training pair
    diverged: Bool[Array, " lanes"]
    scores: Sum
    episodes: Int[Array, " lanes"]

    @classmethod
    def start(cls, experiment: Experiment, weights: Weights) -> "Tally":
        finite = isinstance(experiment.env, FiniteMDP)
        # With |φ| ≤ 1, the norm of the weights bounds |q| over states that cannot be listed.
        initial = _magnitude(_q_table(experiment, weights)[1]) if finite else _norm(weights)
        zero = jnp.zeros_like(initial)
        scores = Sum.starting_at(zero)
        return cls(initial, zero, zero, zero.astype(bool), scores, zero.astype(jnp.int32))

    def after_update(self, batch: Batch, weights: Weights) -> "Tally":
        return self._replace(
            gain=jnp.maximum(self.gain, max_over_rows(batch.gain())),
            peak=jnp.maximum(self.peak, max_over_rows(abs(batch.value(weights)))),
        )

    def after_play(self, ended: Bool[Array, " lanes"], score: PerLane) -> "Tally":
        scores = self.scores.plus(jnp.where(ended, score, 0))
        return self._replace(scores=scores, episodes=self.episodes + ended)

    def after_row(self, row: dict[str, Array]) -> "Tally":
        scores, episodes = jax.tree.map(jnp.zeros_like, (self.scores, self.episodes))
        return self._replace(diverged=row["diverged"], scores=scores, episodes=episodes)


def measure(
    experiment: Experiment, weights: Weights, tally: Tally, optimal_q: QTable | None
) -> dict[str, Array]:
    """One row of metrics. Errors and norms are infinite, not NaN, so that no mean skips them."""
    row, peak = {"weight_norm": _norm(weights)}, tally.peak
    if isinstance(env := experiment.env, FiniteMDP) and optimal_q is not None:
        (q, legal_q), live = _q_table(experiment, weights), ~jnp.asarray(env.terminal)[:, None]
        gaps = jnp.where(live, q - optimal_q, 0)
        row["q_error"] = _magnitude(gaps)
        bias = gaps.sum((0, 1)) / (env.num_actions * live.sum()).astype(gaps.dtype)
        row["q_bias"] = jnp.where(jnp.isnan(bias), jnp.inf, bias)
        peak = jnp.maximum(peak, _magnitude(legal_q))
    if experiment.plays:
        row["episode_return"] = tally.scores.total / tally.episodes.astype(weights.dtype)
        row["episodes"] = tally.episodes
    # A reward r at every level gains r (1 − γⁿ) / (1 − γ), so this is about max |r| / (1 − γ).
    earnable = tally.gain / (1 - experiment.discount**experiment.lookahead.depth)
    scale = jnp.maximum(jnp.maximum(1, tally.initial), earnable)
    bounded = jnp.isfinite(_magnitude(weights)) & (peak <= DIVERGED_AT * scale)
    return row | {"diverged": tally.diverged | ~bounded}


def greedy_return(experiment: Experiment, weights: Weights, streams: Stream) -> PerLane:
    episodes = streams.fork(jnp.arange(experiment.eval_episodes)[:, None])

    def values(states: State, _: Stream) -> Array:
        return action_values(experiment, weights, states, episodes.first.shape)

    limit = required_limit(experiment.env, experiment.time_limit)
    scores = greedy_returns(experiment.env, values, episodes, limit, weights.dtype)
    return jnp.where(jnp.isfinite(_magnitude(weights)), scores.mean(0), jnp.nan)


def _q_table(experiment: Experiment, weights: Weights) -> tuple[QTable, QTable]:
    """q in every state of a finite problem, 0 in the terminal ones; and the same, 0 if masked."""
    env = experiment.env
    assert isinstance(env, FiniteMDP)
    states = jnp.broadcast_to(
        jnp.arange(env.num_states)[:, None], (env.num_states, weights.shape[-1])
    )
    q = action_values(experiment, weights, states, states.shape)
    q = jnp.where(jnp.asarray(env.terminal)[:, None], 0, q)
    masked = experiment.q.features.masked(weights, encode(experiment, states, states.shape), q)
    return q, q if masked is None else jnp.where(masked, 0, q)


def _magnitude(values: Array) -> PerLane:
    sizes = jnp.where(jnp.isnan(values), jnp.inf, abs(values))
    return sizes.reshape(-1, sizes.shape[-1]).max(0)


def _norm(weights: Weights) -> PerLane:
    """The Euclidean norm, scaled so that the squares neither overflow nor vanish."""
    unit = _magnitude(weights)
    squares = jnp.square(weights / unit).reshape(-1, len(unit)).sum(0)
    return jnp.where((unit > 0) & jnp.isfinite(unit), unit * jnp.sqrt(squares), unit)
