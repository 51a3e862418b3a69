"""Features that are an outer product of one short vector per dimension."""

import abc
import math

from jaxtyping import Array, Float

from mqjax._xla.backend import on_cpu
from mqjax.envs.base import Observation
from mqjax.features.batched.base import Batched
from mqjax.features.batched.factored import Coordinates, Factor, Factors, Narrow, Wide, outer
from mqjax.features.batched.factored_gpu import NarrowOnGpu, WideOnGpu
from mqjax.features.box import OverBox

_NARROW = 256  # features up to which many lanes of weights fit a core's cache


class Factored(OverBox):
    """φ[i, j, …] = factors[0][i] · factors[1][j] · …, flattened in row-major order."""

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, ...]:
        """The length of each factor."""

    @abc.abstractmethod
    def factors(self, coordinates: Coordinates) -> list[Factor]:
        """Elementwise in the coordinates, which may be numbers or arrays of one shape."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __call__(self, observation: Observation) -> Float[Array, " K"]:
        return outer(self.factors(self._coordinates(observation))).ravel()

    def batched(self) -> Batched:
        return self._product_of(self.factors)

    def _product_of(self, factors: Factors) -> Batched:
        narrow, wide = (Narrow, Wide) if on_cpu() else (NarrowOnGpu, WideOnGpu)
        return (wide if self.size > _NARROW else narrow)(self, factors)
