"""Where training pairs come from: a distribution, a fixed buffer, logs, replay, or rollouts."""

from mqjax.sources.base import Source
from mqjax.sources.exploration import Exploration
from mqjax.sources.fixed import Buffer, Distribution
from mqjax.sources.logged import Logged
from mqjax.sources.replay import Replay
from mqjax.sources.rollouts import Rollouts

__all__ = ["Buffer", "Distribution", "Exploration", "Logged", "Replay", "Rollouts", "Source"]
