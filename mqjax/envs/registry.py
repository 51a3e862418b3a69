"""Environments by id. A library is imported only for an id that needs it."""

import dataclasses
import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import jax.numpy as jnp
import numpy as np

from mqjax._util import checks
from mqjax._util.parameters import typed_like
from mqjax._util.refusal import Refusal
from mqjax._util.spelling import choice
from mqjax._xla.tracing import outside_any_trace
from mqjax.envs.acrobot import Acrobot
from mqjax.envs.adapters import extras
from mqjax.envs.adapters.gymnax import DOWNLOADS, Gymnax
from mqjax.envs.adapters.toy_text import from_table
from mqjax.envs.cartpole import CartPole
from mqjax.envs.finite import FiniteMDP
from mqjax.envs.garnet import random_mdp

_NATIVE: dict[str, type[CartPole | Acrobot]] = {"CartPole-v1": CartPole, "Acrobot-v1": Acrobot}
_TABLES = "FrozenLakeEnv", "CliffWalkingEnv", "TaxiEnv"
_MNIST = "MNISTBandit-bsuite"

Maker = Callable[[str, dict[str, Any]], Any]


def ids() -> list[str]:
    """Every id that `make` takes, with pgx's and Jumanji's if those are installed.

    Those with continuous actions need `actions=` as well.
    """
    return [*dict(_makers()), *extras.ids()]


def make(name: str, /, **parameters: Any) -> Any:
    """The environment with this id, in any letter case.

    `parameters` are a gymnax environment's `EnvParams` fields, its constructor's arguments or
    `actions`; a toy-text environment's arguments; a pgx or Jumanji task's numbers and flags, or
    `time_limit`; or, for "random", those of `random_mdp`.
    """
    known, maker = _found(name)
    with outside_any_trace():  # constructors read their arrays, even inside a jit
        return maker(known, read_parameters(known, parameters))


def read_parameters(name: str, parameters: dict[str, Any]) -> dict[str, Any]:
    """As `make` reads them: each of the kind of its default."""
    if not parameters:
        return {}
    known, maker = _found(name)
    with outside_any_trace():
        return typed_like(_DEFAULTS[maker](known), parameters)


def _found(name: str) -> tuple[str, Maker]:
    if extras.is_extra(name):
        with outside_any_trace():  # importing a library makes arrays
            return extras.spelt("environment", name), _extra
    spelt = str(name).strip().lower()
    if spelt == _MNIST.lower():
        raise Refusal(DOWNLOADS)
    for known, maker in _makers():
        if known.lower() == spelt:
            return known, maker
    return _found(choice("environment", name, ids()))


def _makers() -> Iterator[tuple[str, Maker]]:
    """Each id with its maker, lazily and the cheapest imports first."""
    yield from dict.fromkeys(_NATIVE, _native).items()
    yield "random", _random

    import gymnasium

    for name, spec in gymnasium.registry.items():
        if str(spec.entry_point).endswith(_TABLES):
            yield name, _toy_text

    import gymnax

    yield from (
        (name, _gymnax) for name in gymnax.registered_envs if name not in {*_NATIVE, _MNIST}
    )


def _native(name: str, parameters: dict[str, Any]) -> CartPole | Acrobot | Gymnax:
    native = _NATIVE[name]
    return _gymnax(name, parameters, (native.low, native.high)) if parameters else native()


def _random(name: str, parameters: dict[str, Any]) -> FiniteMDP:
    return random_mdp(**_spelt(name, parameters, _random_defaults(name)))


def _toy_text(name: str, parameters: dict[str, Any]) -> FiniteMDP:
    spec, creator = _toy_text_source(name)
    given = spec.kwargs | _spelt(name, parameters, _toy_text_defaults(name))
    if given.get("fickle_passenger"):
        raise Refusal(
            f"fickle_passenger={given['fickle_passenger']!r} is not in Taxi's table: it acts on "
            "a hidden state. Leave it out."
        )
    if given.get("map_name", "") is None and given.get("desc") is None:
        raise Refusal("map_name=None draws a new map every time. Pass one as desc=[...].")
    limit = given.pop("max_episode_steps", spec.max_episode_steps)
    if limit is not None:
        limit = checks.count("max_episode_steps", limit, "Use None for no limit.")
    with _blaming(name, parameters):
        return from_table(creator(**given), limit)


def _gymnax(name: str, parameters: dict[str, Any], ranges: Any = None) -> Gymnax:
    import gymnax

    env, params = gymnax.make(name)
    fields = [field.name for field in dataclasses.fields(params)]
    given = _spelt(name, parameters, _gymnax_defaults(name))
    actions = given.pop("actions", None)
    changes = {
        field: _as_field(field, given.pop(field), getattr(params, field))
        for field in fields
        if field in given
    }
    with _blaming(name, parameters):
        if given:
            env, params = gymnax.make(name, **given)
        # As arrays, so that an axis of them compiles once.
        real = [name for name, value in changes.items() if isinstance(value, float)]
        params = dataclasses.replace(params, **changes)
        return Gymnax(env, params, actions=actions, ranges=ranges, traced=real)


def _extra(name: str, parameters: dict[str, Any]) -> Any:
    return extras.make(name, parameters and _spelt(name, parameters, extras.defaults(name)))


def _toy_text_source(name: str) -> tuple[Any, Callable[..., Any]]:
    import gymnasium
    from gymnasium.envs.registration import load_env_creator

    spec = gymnasium.spec(name)
    return spec, load_env_creator(str(spec.entry_point))


def _random_defaults(name: str) -> dict[str, Any]:
    return _arguments(random_mdp)


def _toy_text_defaults(name: str) -> dict[str, Any]:
    spec, creator = _toy_text_source(name)
    return _arguments(creator) | {"max_episode_steps": spec.max_episode_steps or 100}


def _gymnax_defaults(name: str) -> dict[str, Any]:
    import gymnax

    env, params = gymnax.make(name)
    return _arguments(type(env)) | vars(params) | {"actions": None}


_DEFAULTS: dict[Maker, Callable[[str], dict[str, Any]]] = {
    _native: _gymnax_defaults,
    _random: _random_defaults,
    _toy_text: _toy_text_defaults,
    _gymnax: _gymnax_defaults,
    _extra: extras.defaults,
}


def _arguments(function: Callable[..., Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    return {name: one.default for name, one in parameters.items() if name != "render_mode"}


def _spelt(name: str, parameters: dict[str, Any], valid: Iterable[str]) -> dict[str, Any]:
    spelt = {choice(f"{name} parameter", key, valid): value for key, value in parameters.items()}
    if len(spelt) < len(parameters):
        raise Refusal(f"{name} is given a parameter twice, among {list(parameters)}. Keep one.")
    return spelt


def _as_field(field: str, value: Any, default: Any) -> Any:
    """`value` with the type of `default`, since gymnax's code does not mix 1 with 1.0."""
    fix = f"The default is {default}."
    if field == "max_steps_in_episode":
        return type(default)(checks.count(field, value, fix, most=2**31 - 1))
    if isinstance(default, bool):
        return checks.instance(field, value, bool, "true or false")
    if isinstance(default, int):
        return checks.count(field, value, fix, least=0)
    if isinstance(default, float):
        return float(checks.scalar(field, value, "(-inf, inf)", fix))
    if np.ndim(default):
        return jnp.asarray(checks.finite_array(field, value), jnp.result_type(default))
    return value


@contextmanager
def _blaming(name: str, parameters: dict[str, Any]) -> Iterator[None]:
    """Turn whatever a library raises on a bad value into a ValueError."""
    try:
        yield
    except (ArithmeticError, AssertionError, AttributeError, LookupError, TypeError) as error:
        if not parameters:
            raise
        raise Refusal(
            f"{name} does not run with {parameters} ({error!r}). Use values that it documents."
        ) from error
