"""Models learned from real transitions, which grow the tree in the simulator's place."""

from mqjax.envs.base import Environment
from mqjax.models.base import Model
from mqjax.models.counts import Counts
from mqjax.models.network import Network
from mqjax.q_functions import count_observations

__all__ = ["Counts", "Model", "Network", "suiting"]


def suiting(env: Environment) -> type[Counts | Network]:
    return Network if count_observations(env) is None else Counts
