"""`mqjax check`: what is wrong with an environment."""

from argparse import Namespace

from mqjax.config import problems
from mqjax.config.settings import Settings, parse
from mqjax.envs import check_env


def main(options: Namespace) -> None:
    settings = parse(Settings, vars(options))
    name, _, problem = problems.find(settings.problem, settings.env_params)
    check_env(problem.env)
    print(f"{name}: no fault found.")
