"""Where training pairs come from: a distribution, a fixed buffer, logs, or play with replay."""

from mqjax.sources.base import Source
from mqjax.sources.exploration import Exploration
from mqjax.sources.fixed import Buffer, Distribution
from mqjax.sources.logged import Logged
from mqjax.sources.replay import Replay

__all__ = ["Buffer", "Distribution", "Exploration", "Logged", "Replay", "Source"]
