"""Models learned from real transitions, which grow the tree in the simulator's place."""

from typing import Any

from mqjax.envs.base import Environment, count_observations
from mqjax.models.base import Model
from mqjax.models.counts import Counts
from mqjax.models.network import Network
from mqjax.sources import Logged

__all__ = ["Counts", "Model", "Network", "make", "suiting"]


def suiting(env: Environment) -> type[Counts | Network]:
    return Network if count_observations(env) is None else Counts


def make(env: Environment, logs: Logged | None, **options: Any) -> Model:
    """The kind of model that suits `env`, to be fitted to `logs` first if there are any."""
    model = suiting(env)(env, **options)
    return model.with_logs(env, logs) if logs else model
