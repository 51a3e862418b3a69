"""What a feature map provides, so that q and its update never need the vector φ.

Batch axes come last, which is how CPUs vectorise them, and the very last one is the *lane*:
the run to which an element belongs. Weights end in a lane axis too, of size 1 if all share them.
"""

import abc
from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar, Self, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from mqjax._util.overrides import outranks
from mqjax._util.refusal import Refusal
from mqjax._xla.arrays import pick
from mqjax._xla.backend import separately
from mqjax._xla.draws import Stream
from mqjax.envs.base import Observation

Code: TypeAlias = PyTree
"""φ in whatever compact form its map likes. It does not depend on the weights."""

Weights = Float[Array, "*weights lanes"]
Amounts = Float[Array, "A batch lanes"]
Actions = Int[Array, "batch lanes"]
PerPair = Float[Array, "batch lanes"]
Adder = Callable[[Weights, PerPair], Weights]


class Features(eqx.Module):
    """A map φ of the observation, with weights [A, K], or of observation and action, with [K]."""

    if TYPE_CHECKING:

        @property
        def size(self) -> int: ...

    else:
        size: eqx.AbstractVar[int]  # K, the length of φ: a field, an attribute or a property

    defined_by: ClassVar[str] = ""  # the method that a subclass writes to give φ

    @property
    def num_actions(self) -> int | None:
        """A, if φ depends on the action."""
        return None

    def weight_shape(self, num_actions: int) -> tuple[int, ...]:
        return (num_actions, self.size) if self.num_actions is None else (self.size,)

    @property
    def working_shape(self) -> tuple[int, ...]:
        """The axes into which the training loop splits K, so that `add` needs no reshaping."""
        return (self.size,)

    @property
    def batch_axis(self) -> int:
        """Where the batch axes begin in the arrays that `encode` returns."""
        return 0

    @property
    def is_wide(self) -> bool:
        """Whether one run's weights are best handled alone, not in lanes beside other runs'."""
        return False

    def products(self, num_actions: int) -> int:
        """Roughly the multiplications in q of one observation, for estimates of cost."""
        return num_actions * self.size

    @abc.abstractmethod
    def __call__(self, observation: Observation) -> Float[Array, "*A K"]:
        """φ for one observation, written out."""

    @abc.abstractmethod
    def check_fits(self, observation: Observation, num_states: int | None) -> None:
        """Refuse an environment by the shape of its observation or its number of states."""

    def check_consistent(self) -> None:
        """Refuse a subclass that changes φ only where q and its update do not read it."""
        for name in {"__call__", "active"} - {self.defined_by}:
            if all(outranks(self, name, used) for used in ("unpack", "encode", "values")):
                raise Refusal(
                    f"features={type(self).__name__} overrides {name}, which q never calls. Derive "
                    "it from mq.features.Dense, or from Sparse and give it `active` alone."
                )

    def users_work(self, weights: Float[Array, "*A K"], observation: Observation) -> PyTree:
        """Whatever code of the user's this map can run, for a digest of its trace."""
        if type(self).values.__module__.startswith("mqjax."):
            return self(observation)
        code = self.encode(jax.vmap(jax.vmap(self.unpack))(_as_one_pair(observation)))
        values = self.values(lane := weights[..., None], code)
        return values, self.add(lane, code, values)

    def unpack(self, observation: Observation) -> PyTree:
        """Split one observation into parts that `vmap` will keep as separate arrays."""
        return observation

    def encode(self, unpacked: PyTree) -> Code:
        """Do the work that needs no weights, for a batch of unpacked observations."""
        return unpacked

    @abc.abstractmethod
    def values(self, weights: Weights, code: Code) -> Float[Array, "A *batch"]:
        """q for every action."""

    @abc.abstractmethod
    def add(self, weights: Weights, code: Code, amounts: Amounts) -> Weights:
        """weights + Σ amount · φ(s, a), over actions and the batch."""

    def gradient(self, weights: Weights, code: Code, amounts: Amounts) -> Weights:
        """Σ amount · φ(s, a), with φ the gradient of q at these weights."""
        return self.add(jnp.zeros_like(weights), code, amounts)

    def masked(self, weights: Weights, code: Code, values: Array) -> Array | None:
        """Which of these values only mark an action as illegal; None if none can."""
        return None

    def taken(self, weights: Weights, code: Code, action: Actions) -> tuple[PerPair, Adder]:
        """q(s, a), and a function that adds Σ amount · φ(s, a) to any weights.

        φ is the gradient of q at these weights, which matters only to a network.
        """
        values = separately(self.values, weights, code)
        return separately(pick, values, action), lambda base, amounts: self.add(
            base, code, per_action(amounts, action, len(values))
        )

    def initial(self, weights: Weights, streams: Stream) -> Weights:
        """Where each run starts: at q's own weights, unless the map draws others."""
        return weights

    def fixed(self) -> Self:
        """This map, without drawing initial weights."""
        return self


def _as_one_pair(observation: Observation) -> Observation:
    return jax.tree.map(lambda x: x[None, None], observation)


def per_action(amounts: PerPair, action: Actions, num_actions: int) -> Amounts:
    taken = jnp.arange(num_actions)[:, None, None] == action
    return separately(lambda: jnp.where(taken, amounts, 0))


def spread(weights: Weights, batch_axes: int) -> Array:
    """Insert axes before the lanes, so that weights broadcast against a batch."""
    return jnp.expand_dims(weights, range(weights.ndim - 1, weights.ndim + batch_axes - 2))
