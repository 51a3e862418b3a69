"""From the setting `problem` to an environment with its defaults."""

import dataclasses
from typing import Any

import equinox as eqx
import jax

from mqjax import envs, plugins
from mqjax.backend import is_key
from mqjax.envs.base import check_interface
from mqjax.problems import builtin, files
from mqjax.problems.base import Problem, digest
from mqjax.settings import Settings, by_name, is_code, is_mdp_file, parse, read_table
from mqjax.spelling import choice

__all__ = ["Problem", "find"]


def find(name: str, env_params: str | None = None) -> tuple[str, Problem]:
    """The problem that `name` stands for, and that name as results will show it."""
    parameters = read_table(env_params)
    if is_code(name):
        return name, _users(plugins.load("problem", name), parameters)
    if not is_mdp_file(name):
        # Only gymnax and gymnasium know their ids, and they are slow to import.
        own = [*builtin.BY_NAME, *builtin.IDS, *builtin.DEFAULTS_BY_ID]
        known = own if name.strip().lower() in map(str.lower, own) else [*own, *envs.ids()]
        name = choice("problem", name, known, ", an MDP or NPZ file, or module:function")
        if (env_id := builtin.IDS.get(name, name)) not in builtin.BY_NAME:
            return name, builtin.by_id(env_id, parameters)
    if parameters:
        raise ValueError(f"env_params={env_params!r}: problem={name!r} takes none. Leave them out.")
    return name, files.read_problem(name) if is_mdp_file(name) else builtin.BY_NAME[name]()


def _users(code: plugins.Plugin, parameters: dict[str, Any]) -> Problem:
    """From a function or class that makes an environment, gymnax's pair, or a `Problem`."""
    made = code.call_with(parameters)
    problem = made if isinstance(made, Problem) else Problem(made)
    env = problem.env
    if type(env) is tuple or hasattr(env, "step_env"):
        env = envs.Gymnax(*env if type(env) is tuple else [env])
    check_interface(env)
    given = parse(Settings, by_name(problem.defaults) | {"problem": code.name})
    # The function may have read a file, so what it made counts as well as its source.
    leaves = jax.tree.leaves(env) + list(getattr(env, "__dict__", {}).values())
    numbers = [leaf for leaf in leaves if eqx.is_array_like(leaf) and not is_key(leaf)]
    identity = digest(code.fingerprint + repr(parameters), numbers)
    defaults = given.model_dump(exclude_unset=True)
    return dataclasses.replace(problem, env=env, defaults=defaults, identity=identity, code=code)
