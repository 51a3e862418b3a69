"""The ids that start with "pgx/" or "jumanji/". Only making one imports its library."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import jax

from mqjax._util import checks
from mqjax._util.refusal import Refusal
from mqjax._util.spelling import choice
from mqjax.envs.adapters import jumanji_tasks
from mqjax.envs.adapters.jumanji import Jumanji
from mqjax.envs.adapters.pgx import Pgx

_TASKS = {
    "pgx": """
        2048 minatar-asterix minatar-breakout minatar-freeway minatar-seaquest
        minatar-space_invaders
    """,
    "jumanji": """
        BinPack-v2 CVRP-v1 FlatPack-v0 Game2048-v1 GraphColoring-v1 Knapsack-v1 Maze-v0
        Minesweeper-v0 PacMan-v1 RubiksCube-v0 RubiksCube-partly-scrambled-v0 SlidingTilePuzzle-v0
        Snake-v1 Sudoku-v0 Sudoku-very-easy-v0 TSP-v1 Tetris-v0
    """,
}
_PLAYERS = dict.fromkeys(
    """
    animal_shogi backgammon chess connect_four gardner_chess go_9x9 go_19x19 hex kuhn_poker
    leduc_holdem othello shogi tic_tac_toe
    """.split(),  # noqa: SIM905
    "two",
) | {"sparrow_mahjong": "three", "bridge_bidding": "four"}


def ids() -> list[str]:
    """Those of the libraries that are installed."""
    return [name for library in _TASKS if find_spec(library) for name in _ids_of(library)]


def is_extra(name: object) -> bool:
    return str(name).strip().lower().startswith(tuple(f"{library}/" for library in _TASKS))


def spelt(setting: str, name: str) -> str:
    """The id that `name` spells. A task that is not offered is refused with the reason."""
    library, _, task = name.strip().lower().partition("/")
    if library == "pgx" and task in _PLAYERS:
        raise Refusal(
            f"{setting}={name!r} is a {_PLAYERS[task]}-player game, and Q-learning has one player. "
            f"Use one of: {', '.join(_ids_of(library))}."
        )
    for kind, reason in jumanji_tasks.REFUSED.items():
        if library == "jumanji" and task.partition("-v")[0] == kind.lower():
            raise Refusal(f"{setting}={name!r} {reason}. {jumanji_tasks.ADVICE}")
    known = choice(setting, name, _ids_of(library))
    try:
        with jax.enable_x64(False):  # both make their constants as they load
            import_module(library)
    except ImportError as error:
        raise Refusal(
            f"{setting}={name!r} needs {library}, which cannot be imported ({error}). "
            f'Run: pip install "mqjax[{library}]"'
        ) from error
    return known


def defaults(name: str) -> dict[str, Any]:
    """The parameters that an id takes, each with a value of its kind."""
    source = _source(name)
    own = {"time_limit": 1000} | ({} if name.startswith("pgx/") else {"observation": None})
    generator = getattr(source, "generator", None)
    return _numbers(_arguments(generator)) | _numbers(_arguments(source)) | own


def make(name: str, parameters: dict[str, Any]) -> Pgx | Jumanji:
    """`parameters` go to the adapter, the task's constructor or its generator's, by their names."""
    given = dict(parameters)
    own = {key: given.pop(key) for key in ("time_limit", "observation") if key in given}
    adapter = Pgx if name.startswith("pgx/") else Jumanji
    source = _source(name)
    if not given:
        return adapter(source, **own)
    generator = getattr(source, "generator", None)
    drawn, arguments = _arguments(generator), _arguments(source)
    given = {key: _checked(key, value, (drawn | arguments)[key]) for key, value in given.items()}
    with _blaming(name, given):
        changes = {key: value for key, value in given.items() if key in arguments}
        if rest := {key: value for key, value in given.items() if key not in arguments}:
            with jax.enable_x64(False):
                changes["generator"] = type(generator)(**drawn | rest)
        return adapter(_source(name, **changes), **own)


def adapted(env: Any) -> Any:
    """`env` in its adapter if it is a pgx or Jumanji instance, and otherwise as it is."""
    adapters: dict[str, Callable[[Any], Any]] = {"pgx.core": Pgx, "jumanji.env": Jumanji}
    for kind in type(env).__mro__:
        if kind.__module__ in adapters:
            return adapters[kind.__module__](env)
    return env


def _ids_of(library: str) -> list[str]:
    return [f"{library}/{task}" for task in _TASKS[library].split()]


def _source(name: str, **arguments: Any) -> Any:
    library, _, task = name.partition("/")
    with jax.enable_x64(False):  # so that an id makes the same task in either mode
        if library == "pgx":  # whose `make` takes no arguments
            return type(import_module(library).make(task))(**arguments)
        return import_module(library).make(task, **arguments)


def _arguments(made: Any) -> dict[str, Any]:
    """What `made` was constructed with, as far as its attributes tell."""
    names = inspect.signature(type(made).__init__).parameters if made is not None else ()
    return {
        name: getattr(made, attribute)
        for name in names
        for attribute in (f"_{name}", name)
        if hasattr(made, attribute)
    }


def _numbers(arguments: dict[str, Any]) -> dict[str, Any]:
    """Those that a settings file can hold. `debug` only adds to what the adapter discards."""
    return {k: v for k, v in arguments.items() if isinstance(v, int | float) and k != "debug"}


def _checked(name: str, value: Any, default: Any) -> Any:
    """`value` with the type of `default`, so that 0 and 0.0 make equal environments."""
    fix = f"The default is {default}."
    if isinstance(default, bool):
        return bool(value)
    if isinstance(default, int):
        return checks.count(name, value, fix)
    return float(checks.scalar(name, value, "[0, 1]" if "prob" in name else "(0, inf)", fix))


@contextmanager
def _blaming(name: str, parameters: dict[str, Any]) -> Iterator[None]:
    """Turn whatever a library raises on a bad value into a refusal."""
    try:
        yield
    except Refusal:
        raise
    except (ArithmeticError, AssertionError, LookupError, TypeError, ValueError) as error:
        raise Refusal(
            f"{name} does not run with {parameters} ({error!r}). Use values that it documents."
        ) from error
