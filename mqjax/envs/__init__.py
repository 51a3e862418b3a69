"""Environments as pure functions."""

from mqjax.envs.acrobot import Acrobot, AcrobotState
from mqjax.envs.base import Environment
from mqjax.envs.cartpole import CartPole, CartPoleState
from mqjax.envs.finite import FiniteMDP
from mqjax.spelling import choice

__all__ = [
    "Acrobot",
    "AcrobotState",
    "CartPole",
    "CartPoleState",
    "Environment",
    "FiniteMDP",
    "make",
]

_BY_ID: dict[str, type[CartPole | Acrobot]] = {"CartPole-v1": CartPole, "Acrobot-v1": Acrobot}


def make(name: str) -> CartPole | Acrobot:
    """The environment with this gymnasium id."""
    return _BY_ID[choice("environment", name, _BY_ID)]()
