"""The model of a continuous problem: a small network for the change, the reward and the end."""

import math
from functools import partial
from itertools import pairwise
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PyTree

from mqjax._util import checks
from mqjax._util.refusal import Refusal
from mqjax._xla.arrays import cast, over_lanes, repeat
from mqjax._xla.draws import Stream
from mqjax._xla.products import written_out
from mqjax.envs.adapters.gymnax import as_environment
from mqjax.envs.base import Environment, first_state
from mqjax.envs.experience import Experience
from mqjax.envs.reading import has_masks
from mqjax.lookahead.simulators import Outcome
from mqjax.models.base import Model, Steps
from mqjax.q.mlp import MLP
from mqjax.sources.base import Pool

_BATCH = 64
_STEPS_PER_UPDATE = 8  # of play


class NetworkFit(NamedTuple):
    """Every array leads with the lanes. The statistics are of `_columns`."""

    network: MLP
    moments: PyTree
    seen: Float[Array, " lanes"]
    mean: Float[Array, "lanes columns"]
    variance: Float[Array, "lanes columns"]


class Network(Model):
    """It predicts the mean next observation and reward, and the chance of termination.

    So its trees are deterministic, and that chance discounts whatever lies beyond a step. Where
    some actions are illegal, it also predicts which: those that it thinks likely to be.

    Args:
        model_units: in each of two hidden layers.
        model_rate: Adam's step size.
        model_updates: minibatches in a fit to logs. In play there is one for every 8 steps.
    """

    units: int = eqx.field(static=True)
    rate: float = eqx.field(static=True)
    updates: int = eqx.field(static=True)
    observed: tuple[int, ...] = eqx.field(static=True)

    is_wide: ClassVar[bool] = True

    def __init__(
        self,
        env: Environment,
        model_units: int = 64,
        model_rate: float = 0.003,
        model_updates: int = 10_000,
    ) -> None:
        env = as_environment(env)
        if not isinstance(observation := first_state(env)[1], jax.ShapeDtypeStruct):
            raise Refusal("model='learned' needs each observation as one array. Stack its parts.")
        self.num_actions, self.deterministic, self.observed = (
            env.num_actions,
            True,
            observation.shape,
        )
        self.logs, self.has_masks = None, has_masks(env)
        self.units = checks.count("model_units", model_units, "Use 64, say.", most=2048)
        self.rate = float(checks.scalar("model_rate", model_rate, "(0, inf)", "Use 0.003, say."))
        self.updates = checks.count("model_updates", model_updates, "Use 10000, say.", most=10**7)

    def start(self, env: Environment, streams: Stream, dtype: DTypeLike) -> NetworkFit:
        def one(key: Array) -> NetworkFit:
            network = cast(MLP(key, self._sizes), dtype)
            # Until it has learned something, it predicts the mean.
            network = eqx.tree_at(lambda mlp: mlp.layers[-1][0], network, replace_fn=jnp.zeros_like)
            statistics = jnp.zeros(2 * self._numbers + 1, dtype)
            moments = self._optimizer(None).init(network)
            return NetworkFit(network, moments, jnp.zeros((), dtype), statistics, statistics)

        return jax.vmap(one)(streams.keys())

    def update(self, fit: NetworkFit, fresh: Steps) -> NetworkFit:
        """Merge the statistics (Chan, Golub and LeVeque, 1979)."""
        new = _columns(fresh[0])
        seen = fit.seen + len(new)
        share, shift = (len(new) / seen)[:, None], new.mean(0) - fit.mean
        variance = (1 - share) * (fit.variance + share * shift**2) + share * new.var(0)
        return fit._replace(seen=seen, mean=fit.mean + share * shift, variance=variance)

    def train(self, fit: NetworkFit, pool: Pool, streams: Stream, steps: int | None) -> NetworkFit:
        optimizer = self._optimizer(steps)

        def descend(fit: NetworkFit, batch: Steps) -> NetworkFit:
            gradient = written_out(jax.grad(self._loss), fit.network, fit, batch)
            change, moments = optimizer.update(gradient, fit.moments)
            return fit._replace(network=eqx.apply_updates(fit.network, change), moments=moments)

        def update(index: Array, fit: NetworkFit) -> NetworkFit:
            batch = pool(streams.fork(index).fork(jnp.arange(_BATCH)[:, None]).first)
            return over_lanes(descend, fit, batch, out_axis=0)

        updates = self.updates if steps is None else -(-steps // _STEPS_PER_UPDATE)
        return repeat(updates, update, fit)

    def step(
        self, fit: NetworkFit, streams: Stream, observations: Array, actions: Array
    ) -> Outcome:
        nodes, lanes = streams.first.shape, len(fit.seen)
        observations = jnp.broadcast_to(observations, nodes + self.observed)
        pairs = (
            observations.reshape(-1, lanes, *self.observed),
            jnp.broadcast_to(actions, nodes).reshape(-1, lanes),
        )
        predicted = over_lanes(self._predict, fit, pairs)
        return jax.tree.map(lambda x: x.reshape(*nodes, *x.shape[2:]), predicted)

    def errors(self, fit: NetworkFit, unseen: Steps) -> Float[Array, "3 steps lanes"]:
        real, actions = unseen
        after, reward, ends, *_ = over_lanes(self._predict, fit, (real.observation, actions))
        changes = slice(self._numbers, -1)
        usual = jnp.sqrt(fit.variance + fit.mean**2)[:, changes]
        misses = abs(after - real.after).reshape(*actions.shape, -1) / jnp.where(
            usual > 0, usual, 1
        )
        return jnp.stack(
            [
                jnp.where(real.terminated, 0, misses.mean(-1)),
                abs(reward - real.reward),
                abs(ends - real.terminated),
            ]
        )

    def numbers(self, env: Environment) -> tuple[int, int]:
        weights = sum(inputs * outputs for inputs, outputs in pairwise(self._sizes))
        return 4 * weights, weights

    @property
    def _numbers(self) -> int:
        """In an observation."""
        return math.prod(self.observed)

    @property
    def _sizes(self) -> tuple[int, ...]:
        outputs = self._numbers + 2 + self.has_masks * self.num_actions
        return self._numbers + self.num_actions, self.units, self.units, outputs

    def _optimizer(self, steps: int | None) -> Any:
        """A fit to logs has an end, so its rate can fall to nothing."""
        import optax  # a third of a second that most runs do not need

        falling = optax.cosine_decay_schedule(self.rate, self.updates, float(steps is not None))
        return optax.adam(falling)

    def _outputs(self, network: MLP, fit: NetworkFit, observations: Array, actions: Array) -> Array:
        """The change and the reward in standard units, and the logits of the end and the mask."""
        flat = observations.reshape(len(actions), -1)
        inputs = _standard(flat, fit, slice(flat.shape[1]))
        taken = jax.nn.one_hot(actions, self.num_actions, dtype=inputs.dtype)
        return jax.vmap(network)(jnp.concatenate([inputs, taken], 1))

    def _predict(self, fit: NetworkFit, pairs: tuple[Array, Array]) -> Outcome:
        outputs, own = written_out(self._outputs, fit.network, fit, *pairs), self._numbers
        standard, ends, logits = jnp.split(outputs, [own + 1, own + 2], 1)
        values = fit.mean[own:] + jnp.sqrt(fit.variance[own:]) * standard
        after, legal = pairs[0] + values[:, :-1].reshape(pairs[0].shape), None
        if self.has_masks:  # if none seems legal, the likeliest is
            legal = logits >= jnp.minimum(logits.max(1, keepdims=True), 0)
        return Outcome(after, values[:, -1], lax.logistic(ends[:, 0]), legal=legal)

    def _loss(self, network: MLP, fit: NetworkFit, batch: Steps) -> Float[Array, ""]:
        (real, actions), own = batch, self._numbers
        outputs = self._outputs(network, fit, real.observation, actions)
        standard, ends, logits = jnp.split(outputs, [own + 1, own + 2], 1)
        misses = standard - _standard(_columns(real)[:, own:], fit, slice(own, None))
        beyond = jnp.square(misses[:, :-1]).sum(1)
        if real.legal is not None:
            beyond += _surprise(logits, real.legal).sum(1)
        certain = jnp.square(misses[:, -1]) + _surprise(ends[:, 0], real.terminated)
        return jnp.mean(jnp.where(real.terminated, 0, beyond) + certain)


def _surprise(logits: Array, happened: Array) -> Array:
    return jax.nn.softplus(jnp.where(happened, -1, 1) * logits)


def _columns(real: Experience) -> Float[Array, "*batch columns"]:
    """The observation, its change, and the reward."""
    flat = partial(jnp.reshape, shape=(*real.reward.shape, -1))
    before, after = (flat(x).astype(real.reward.dtype) for x in (real.observation, real.after))
    change = jnp.where(flat(real.terminated), 0, after - before)  # past an end, anything goes
    return jnp.concatenate([before, change, flat(real.reward)], -1)


def _standard(values: Array, fit: NetworkFit, columns: slice) -> Array:
    mean, spread = fit.mean[columns], jnp.sqrt(fit.variance[columns])
    # A constant's spread is only rounding, which must not be magnified.
    return (values - mean) / jnp.where(spread > 1e-5 * abs(mean), spread, 1)
