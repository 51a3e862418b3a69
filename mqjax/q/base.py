"""Q-functions: callables from one observation to its action values."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from mqjax._util import checks
from mqjax._util.overrides import outranks
from mqjax._util.refusal import Refusal
from mqjax._xla import reach, traces
from mqjax._xla.arrays import over
from mqjax._xla.backend import Packed, is_tracing, separately
from mqjax.envs.base import Environment, Observation, State, count_observations, first_state
from mqjax.envs.reading import read
from mqjax.features import Features
from mqjax.features.box import MAX_FEATURES, checked_box
from mqjax.q.mlp import MLP
from mqjax.q.network import Network, weights_of

QFunction = Callable[[Observation], Float[Array, " A"]]


class TrainableQ(eqx.Module):
    """A q that holds its own weights. After a batch of keys, its arrays lead with their axes.

    Its values are kept within ±`bound`, if a rule's estimate is truncated.
    """

    features: Features
    weights: Float[Array, "*A K"]
    bound: Float[Array, ""] | None = None

    @property
    def runs(self) -> tuple[int, ...]:
        """The shape of the batch of keys that this q came from."""
        return self.weights.shape[: -len(self.features.weight_shape(0))]

    def __call__(self, observation: Observation) -> Float[Array, "*runs A"]:
        observation = checks.as_arrays(observation)
        digest = reach.remembered(digest_of, self, observation)
        return _action_values(Packed.of(self), observation, digest)

    def batched(self, unpacked: PyTree) -> Float[Array, "A *batch"]:
        """The action values of many unpacked observations, with the actions first."""
        weights = jnp.asarray(self.weights)[..., None]
        return within(self.features.values(weights, self.features.encode(unpacked)), self.bound)

    def with_bound(self, bound: Any) -> Self:
        return eqx.tree_at(lambda q: q.bound, self, bound, is_leaf=lambda x: x is None)

    def with_weights(self, weights: Any) -> Self:
        """This q with other weights, such as those from `load_weights`."""
        weights = checks.as_arrays(weights)
        checks.shape("weights", weights, **{"AK"[-self.weights.ndim :]: self.weights.shape})
        return eqx.tree_at(
            lambda q: (q.features, q.weights), self, (self.features.fixed(), weights)
        )

    def check_fits(self, env: Environment) -> None:
        if self.runs:
            raise Refusal(
                f"q holds the weights of several runs, with shape {list(self.weights.shape)}. "
                "Take one with jax.tree.map(lambda x: x[0], q), or use jax.vmap."
            )
        if outranks(self, "__call__", "batched"):
            raise Refusal(
                f"q={type(self).__name__} overrides __call__, which batches of states never call. "
                "Put the change in the features or the network, or pass a plain function."
            )
        observation = first_state(env)[1]
        self.features.check_consistent()
        self.features.check_fits(observation, count_observations(env))
        if (given := jax.eval_shape(lambda seen: self(seen), observation).shape) != (
            env.num_actions,
        ):
            raise Refusal(
                f"q has {' × '.join(map(str, given)) or 'no'} actions, but the environment has "
                f"{env.num_actions}. Give the weights, the features or the network one row or "
                "output per action."
            )


class LinearQ(TrainableQ):
    """q(s, a) = φ(s) · weights[a], or φ(s, a) · weights where the features take the action."""

    def __init__(self, features: Features, weights: Any) -> None:
        if not isinstance(features, Features):
            raise Refusal(
                f"features={features!r} is not a feature map. Use one from mq.features; a "
                "function goes in mq.features.Function, and an array [S, A, K] in Table."
            )
        self.features, self.bound = features, None
        self.weights = (
            weights if eqx.is_inexact_array(weights) else checks.finite_array("weights", weights)
        )
        if self.weights.shape != features.weight_shape(*self.weights.shape[:1] or [0]):
            axes = "[A, K], one row per action," if features.num_actions is None else "[K]"
            raise Refusal(
                f"weights has shape {list(self.weights.shape)}. "
                f"Give it shape {axes} with K = {features.size} features."
            )

    @classmethod
    def zeros(cls, features: Features, num_actions: int) -> "LinearQ":
        checks.instance("features", features, Features, "one from mq.features")
        return cls(features, np.zeros(features.weight_shape(num_actions)))


class NetworkQ(TrainableQ):
    """Any callable pytree from one observation to its action values, such as an equinox module.

    Its floating-point arrays are trained, from the values given. See also `random` and `mlp`.
    """

    features: Network

    def __init__(self, network: PyTree) -> None:
        self.features, self.weights, self.bound = Network(network), weights_of(network), None

    @classmethod
    def random(cls, make: Callable[[PRNGKeyArray], PyTree]) -> "NetworkQ":
        """Each run starts from `make(key)`, with a key of its own."""
        network = make(jax.random.key(0))
        return eqx.tree_at(lambda q: q.features, cls(network), Network(network, make))

    @classmethod
    def mlp(
        cls,
        env: Environment,
        hidden_units: int = 64,
        hidden_layers: int = 2,
        low: Any = None,
        high: Any = None,
    ) -> "NetworkQ":
        """A ReLU network. Inputs are scaled from `low` and `high` to [-1, 1], if given."""
        states, leaves = count_observations(env), jax.tree.leaves(first_state(env)[1])
        units = checks.count("hidden_units", hidden_units, "Use 64, say.")
        layers = checks.count("hidden_layers", hidden_layers, "Use 2, say.", least=0, most=64)
        sizes = (states or sum(leaf.size for leaf in leaves), *[units] * layers, env.num_actions)
        if (weights := sum(map(math.prod, pairwise(sizes)))) > MAX_FEATURES:
            raise Refusal(
                f"hidden_units={units} and hidden_layers={layers} make {weights:,} weights, past "
                f"the limit of {MAX_FEATURES:,}. Use a smaller network."
            )
        box = None if states or (low is None and high is None) else checked_box(low, high)
        if box is not None:
            checks.shape("low", box[0], D=sizes[:1])
        return cls.random(_MakeMLP(sizes, box, states is not None))

    @property
    def network(self) -> PyTree:
        """The module itself, with this q's weights in it."""
        return self.features.with_weights(jnp.asarray(self.weights))


@dataclass(frozen=True)
class _MakeMLP:
    """Unlike a lambda, it equals another of the same shape, which saves a compilation."""

    sizes: tuple[int, ...]
    box: Any
    one_hot: bool

    def __call__(self, key: PRNGKeyArray) -> MLP:
        return MLP(key, self.sizes, self.box, self.one_hot)


def within(values: Array, bound: Any) -> Array:
    return values if bound is None else jnp.clip(values, -bound, bound)


def digest_in(env: Environment, q: Any = None) -> tuple[str | None, str | None]:
    """Of what the user's code in `env`, and in a trainable q, computes now; None for no code."""
    reading = read(env)
    if isinstance(q, TrainableQ) and reach.snapshot(q):
        return reading and reading.digest, reach.remembered(digest_of, q, first_state(env)[1])
    return reading and reading.digest, None


def digest_of(q: TrainableQ, observation: Observation) -> str:
    """The arrays in q are inputs of the trace, and so no part of this."""

    def work(q: TrainableQ, observation: Observation) -> Any:
        one = jax.tree.map(lambda x: x[(0,) * len(q.runs)] if eqx.is_array(x) else x, q)
        return one.features.users_work(one.weights, observation)

    with traces.tracing("the network" if isinstance(q, NetworkQ) else "the feature map"):
        return traces.digest(traces.trace(work, q, observation)[0])


def needs_capture(q: Any) -> bool:
    """Whether q is a user's function on its way into a compiled call; see `closures.Captured`."""
    checks.function("q", q)
    return not isinstance(q, TrainableQ) and not is_tracing()


def values_in(
    env: Environment, q: QFunction, states: State, batch: tuple[int, ...]
) -> Float[Array, "A *batch"]:
    """Any q, in a batch of the simulator's states."""
    if isinstance(q, TrainableQ):
        unpacked = over(batch, lambda state: q.features.unpack(env.observe(state)), states)
        return separately(q.batched, unpacked)
    return jnp.stack(over(batch, lambda state: list(jnp.asarray(q(env.observe(state)))), states))


def numbers_per_leaf(env: Environment, q: QFunction, states: State, count: int) -> int:
    """Roughly what one of `count` states takes up while q is worked out there."""
    products = q.features.products(env.num_actions) if isinstance(q, TrainableQ) else 4096
    return 1 + sum(x.size for x in jax.tree.leaves(states)) // max(count, 1) + products // 16


def dtype_of(env: Environment, q: QFunction, states: State) -> np.dtype:
    """Of q's values in a vector of states, once q is known to fit the environment."""
    if isinstance(q, TrainableQ):
        q.check_fits(env)
    values = jax.eval_shape(jax.vmap(lambda state: jnp.asarray(q(env.observe(state)))), states)
    one = jax.ShapeDtypeStruct(values.shape[1:], values.dtype)
    checks.shape("q(observation)", one, A=(env.num_actions,))
    return jnp.promote_types(values.dtype, jnp.float32)


@partial(jax.jit, static_argnums=2)
def _action_values(packed: Packed, observation: Observation, digest: str | None) -> Array:
    if (q := packed.unpacked()).runs:
        return jax.vmap(lambda one: _action_values(one, observation, digest))(packed)
    if isinstance(q, NetworkQ):  # as it is, so that its own derivatives hold
        return jnp.asarray(q.network(observation))
    q.features.check_fits(observation, None)
    batch_of_one = jax.tree.map(lambda x: x[None], observation)
    return q.batched(jax.vmap(q.features.unpack)(batch_of_one))[..., 0]
