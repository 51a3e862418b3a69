"""What the maps that cover a box of observations share."""

from collections.abc import Sequence
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from mqjax._util import checks
from mqjax._util.refusal import Refusal
from mqjax.envs.base import Observation
from mqjax.features.base import Features
from mqjax.features.batched.factored import Coordinates

MAX_FEATURES = 2**24


class OverBox(Features):
    """Features of a vector, laid out between `low` and `high`. Observations may leave the box."""

    low: tuple[float, ...] = eqx.field(static=True)
    high: tuple[float, ...] = eqx.field(static=True)

    training_defaults: ClassVar[dict[str, Any]] = {"learning_rate": 0.1}

    def check_fits(self, observation: Any, num_states: int | None) -> None:
        if (given := getattr(observation, "shape", None)) != (len(self.low),):
            raise Refusal(
                f"the observation has shape {given and list(given)}, but the grid has "
                f"{len(self.low)} dimensions. Observe a vector, and give low and high one entry "
                "per element."
            )

    def _coordinates(self, observation: Observation) -> Coordinates:
        observation = jnp.asarray(observation, float)
        self.check_fits(observation, None)
        return tuple(observation)

    def _fractions(self, coordinates: Coordinates) -> Coordinates:
        """Each coordinate as a share of its range, held within [0, 1]."""
        ranges = zip(coordinates, self.low, self.high, strict=True)
        return tuple(jnp.clip((x - low) * (1 / (high - low)), 0, 1) for x, low, high in ranges)

    def _check_size(self, name: str, value: Any) -> None:
        if self.size > MAX_FEATURES:
            raise Refusal(
                f"{name}={value} makes {self.size:,} features in {len(self.low)} dimensions, past "
                f"the limit of {MAX_FEATURES:,}. Lower {name}, or use features='network'."
            )


def checked_box(low: Any, high: Any) -> tuple[tuple[float, ...], tuple[float, ...]]:
    if low is None or high is None:
        raise Refusal(
            f"low={low} and high={high}: the observations are unbounded, and these features need "
            "ranges. Give each element the range in which it usually lies."
        )
    low = np.atleast_1d(checks.finite_array("low", low))
    high = np.atleast_1d(checks.finite_array("high", high))
    checks.shape("low", low, D=(low.size,))
    checks.shape("high", high, D=low.shape)
    if not ((low < high) & (high - low < 1e30)).all():
        raise Refusal(
            f"low={low.tolist()} and high={high.tolist()} are not ranges that a grid can "
            "cover. Give each dimension a low below its high, near the values that occur."
        )
    return tuple(low.tolist()), tuple(high.tolist())


def checked_bins(bins: int | Sequence[int], dimensions: int) -> tuple[int, ...]:
    counts: Any = bins if np.ndim(bins) else [bins] * dimensions
    checks.shape("bins", counts, D=(dimensions,))
    return tuple(checks.count("bins", count, "Use 2 to 10 cells or so.") for count in counts)
