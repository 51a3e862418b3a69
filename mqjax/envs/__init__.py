"""Environments as pure functions."""

from mqjax.envs.acrobot import Acrobot, AcrobotState
from mqjax.envs.adapters.gymnax import Gymnax
from mqjax.envs.adapters.jumanji import Jumanji
from mqjax.envs.adapters.pgx import Pgx
from mqjax.envs.base import Environment
from mqjax.envs.cartpole import CartPole, CartPoleState
from mqjax.envs.check import check_env
from mqjax.envs.finite import FiniteMDP
from mqjax.envs.garnet import random_mdp
from mqjax.envs.registry import ids, make

__all__ = [
    "Acrobot",
    "AcrobotState",
    "CartPole",
    "CartPoleState",
    "Environment",
    "FiniteMDP",
    "Gymnax",
    "Jumanji",
    "Pgx",
    "check_env",
    "ids",
    "make",
    "random_mdp",
]
