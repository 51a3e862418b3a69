"""The setting `env_params`: a table, kept as TOML, whose values are read as other settings are."""

import datetime
import json
import os
import re
import tomllib
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from mqjax._util.refusal import Refusal

_FLAGS = {"true": True, "false": False}


def read_table(value: Any) -> dict[str, Any]:
    """From a mapping, or from TOML's inline table, with or without its braces."""
    if value is None or isinstance(value, Mapping):
        return dict(value or {})
    text = str(value).strip()
    try:
        return tomllib.loads("table = " + (text if text[:1] == "{" else f"{{{text}}}"))["table"]
    except tomllib.TOMLDecodeError:
        raise Refusal(
            f"env_params={value!r} is not a table. Write one as in TOML, with quotes around "
            """text: is_slippery = false, map_name = "8x8"."""
        ) from None


def table_text(value: Any) -> str | None:
    """One spelling for each table, which `read_table` reads back."""
    items = sorted((str(name), item) for name, item in read_table(value).items())
    return ", ".join(f"{_key(name)} = {_written(name, item)}" for name, item in items) or None


def typed_like(defaults: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Read "false" as a flag, and "1e6" or 1e6 as a count, where the default is one."""
    known = {name.lower(): default for name, default in defaults.items()}
    return {
        name: _typed(name, value, defaults.get(name, known.get(name.strip().lower())))
        for name, value in given.items()
    }


def _typed(name: str, value: Any, default: Any) -> Any:
    if isinstance(default, bool):
        if (flag := _FLAGS.get(str(value).strip().lower(), value)) in (0, 1):
            return flag
        raise Refusal(f"{name}={value!r} is not true or false. Use one of those.")
    if not isinstance(default, int | float):
        return value
    if isinstance(value, str):
        with suppress(ValueError):
            value = float(value)
    if isinstance(value, str | datetime.date | datetime.time):
        raise Refusal(f"{name}={value!r} is not a number. Use one, such as {default}.")
    is_count = isinstance(default, int) and isinstance(value, float) and value.is_integer()
    return int(value) if is_count else value


def _key(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else json.dumps(name, ensure_ascii=False)


def _written(name: str, value: Any) -> str:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return f"{{{table_text(value) or ''}}}"
    if isinstance(value, list | tuple | range):
        return f"[{', '.join(_written(name, item) for item in value)}]"
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, float):
        return repr(value)
    if isinstance(value, int | str | os.PathLike):
        return json.dumps(value, default=os.fspath, ensure_ascii=False)
    raise Refusal(
        f"env_params has {name}={value!r}, which TOML cannot hold. Use numbers, flags, text, lists "
        "and tables, and leave out what should keep its default."
    )
