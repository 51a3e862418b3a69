"""How the weights move. A rule gets the target as a function, so each runs at any depth."""

from mqjax.rules.base import Proposal, Rule
from mqjax.rules.double_q import DoubleQ
from mqjax.rules.q_learning import QLearning
from mqjax.rules.rivals import Coupled, GreedyGQ, RegularizedTarget, TargetNetwork, TruncatedTarget
from mqjax.rules.schedules import Decaying, Linear

__all__ = [
    "Coupled",
    "Decaying",
    "DoubleQ",
    "GreedyGQ",
    "Linear",
    "Proposal",
    "QLearning",
    "RegularizedTarget",
    "Rule",
    "TargetNetwork",
    "TruncatedTarget",
]
