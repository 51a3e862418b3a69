"""From the setting `problem` to an environment with its defaults."""

import dataclasses
from typing import Any

import jax

from mqjax import envs
from mqjax._util.parameters import read_table, table_text, typed_like
from mqjax._util.refusal import Refusal
from mqjax._util.spelling import choice
from mqjax.config import user_code
from mqjax.config.problems import builtin, files
from mqjax.config.problems.base import Problem
from mqjax.config.settings import Settings, by_name, is_code, is_mdp_file, parse
from mqjax.envs.adapters import extras
from mqjax.envs.base import check_interface
from mqjax.envs.registry import read_parameters

__all__ = ["Problem", "find"]


def find(name: str, env_params: str | None = None) -> tuple[str, str | None, Problem]:
    """The problem that `name` stands for, after its name and parameters as results show them."""
    parameters = read_table(env_params)
    if is_code(name):
        code = user_code.load("problem", name)
        parameters = typed_like(code.kinds, parameters)
        return name, table_text(parameters), _users(code, parameters)
    if not is_mdp_file(name):
        name = _spelt(name)
        if (env_id := builtin.IDS.get(name, name)) not in builtin.BY_NAME:
            parameters = read_parameters(env_id, parameters)
            return name, table_text(parameters), builtin.by_id(env_id, parameters)
    if parameters:
        raise Refusal(f"env_params={env_params!r}: problem={name!r} takes none. Leave them out.")
    return name, None, files.read_problem(name) if is_mdp_file(name) else builtin.BY_NAME[name]()


def _spelt(name: str) -> str:
    if extras.is_extra(name):
        return extras.spelt("problem", name)
    # Only gymnax and gymnasium know their ids, and they are slow to import.
    own = [*builtin.BY_NAME, *builtin.IDS, *builtin.DEFAULTS_BY_ID]
    known = own if name.strip().lower() in map(str.lower, own) else [*own, *envs.ids()]
    return choice("problem", name, known, ", an MDP or NPZ file, or module:function")


def _users(code: user_code.Plugin, parameters: dict[str, Any]) -> Problem:
    """From a function or class that makes an environment, gymnax's pair, or a `Problem`."""
    made = code.call_with(parameters)
    problem = made if isinstance(made, Problem) else Problem(made)
    env = extras.adapted(problem.env)
    if type(env) is tuple or hasattr(env, "step_env"):
        pair = env if type(env) is tuple else (env, env.default_params)
        # As arrays, so that an axis of env_params compiles once.
        fields = jax.tree.leaves_with_path(pair[1]) if parameters else []
        real = [path[0].name for path, x in fields if len(path) == 1 and isinstance(x, float)]
        env = envs.Gymnax(*pair, traced=real)
    check_interface(env)
    given = parse(Settings, by_name(problem.defaults) | {"problem": code.name})
    return dataclasses.replace(
        problem,
        env=env,
        defaults=given.model_dump(exclude_unset=True),
        identity=repr((code.attribute, parameters, problem.identity)),
        code=code,
        assumptions=env.assumptions if isinstance(env, envs.FiniteMDP) else (),
    )
