"""Code that a setting names as "module:name", with a hash of its source for config ids."""

import ast
import hashlib
import importlib
import importlib.metadata
import importlib.util
import inspect
import sys
import sysconfig
from functools import cache, lru_cache
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import psutil

from mqjax import catalog

_INSTALLED = [Path(sysconfig.get_path(kind)) for kind in ("stdlib", "purelib", "platlib")]
_INSTALLED.append(Path(__file__).parent)

_imported: dict[str, str] = {}  # the source that each of the user's modules was run from


class Plugin(NamedTuple):
    name: str
    target: Any
    fingerprint: str  # empty if it is built in
    folder: str | None = None  # where to import it from

    @property
    def parameters(self) -> dict[str, Any]:
        """Their defaults, by name; None where there is none."""
        return parameters_of(self.target)

    @property
    def required(self) -> int:
        parameters = inspect.signature(self.target).parameters.values()
        return sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters)

    def call(self, **offered: Any) -> Any:
        """With those of the values offered that it asks for."""
        wanted = offered.keys() & self.parameters
        return self.call_with({name: offered[name] for name in wanted if offered[name] is not None})

    def call_with(self, arguments: dict[str, Any]) -> Any:
        if self.fingerprint:
            try:
                inspect.signature(self.target).bind(**arguments)
            except TypeError as error:
                raise ValueError(
                    f"{self.name} cannot be called with {sorted(arguments)} ({error}). Its "
                    f"parameters are: {', '.join(self.parameters) or 'none'}. Give those that "
                    "no setting fills a default."
                ) from None
        return self.target(**arguments)


def load(setting: str, name: str) -> Plugin:
    """The module is looked for in the working folder too, or is given as a path ending in .py."""
    place, _, attribute = name.rpartition(":")
    if name in (*catalog.RULES.values(), *catalog.FEATURES.values()):
        return Plugin(name, attrgetter(attribute)(importlib.import_module(place)), "")
    try:
        folder, module = _import(place)
        sources = _current_sources(module)
    except (ImportError, SyntaxError, OSError) as error:
        raise ValueError(
            f"{setting}={name!r} cannot be loaded ({error}). Name a module in the working folder "
            "or on the Python path, or a file, as in my_module:make or code/my_module.py:make."
        ) from None
    target = getattr(module, attribute, None)
    if not callable(target):
        raise ValueError(
            f"{setting}={name!r}: {module.__name__} has no function or class {attribute!r}. "
            "Name one after the colon."
        )
    digest = hashlib.sha256(repr((attribute, sorted(sources.values()))).encode()).hexdigest()
    return Plugin(name, target, digest, str(folder))


def _import(place: str) -> tuple[Path, ModuleType]:
    file = Path(place).expanduser().resolve() if place.endswith(".py") else None
    folder = file.parent if file else Path.cwd()
    if not place or (place.startswith(".") and not file):
        raise ImportError("it names no module")
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    before = set(sys.modules)
    module = importlib.import_module(file.stem if file else place)
    if file and Path(module.__file__ or "").resolve() != file:
        raise ImportError(f"the name {file.stem} is taken by {module.__file__}")
    _imported.update((k, v) for k, v in _sources(module, {}).items() if k not in before)
    return folder, module


def _current_sources(module: ModuleType) -> dict[str, str]:
    """Run again whatever was edited after its import, so that the hash is of the code that runs."""
    sources, began = _sources(module, {}), psutil.Process().create_time()

    def is_stale(name: str) -> bool:
        if name in _imported:
            return _imported[name] != sources[name]
        return (
            name != "__main__" and Path(inspect.getfile(sys.modules[name])).stat().st_mtime > began
        )

    if any(map(is_stale, sources)):
        for name in reversed([name for name in sources if name != "__main__"]):
            # Python trusts its cache through an edit in the same second.
            cached = importlib.util.cache_from_source(inspect.getfile(sys.modules[name]))
            Path(cached).unlink(missing_ok=True)
            importlib.reload(sys.modules[name])
        sources = _sources(module, {})
    _imported.update(sources)
    return sources


def _sources(module: ModuleType, found: dict[str, str]) -> dict[str, str]:
    """Of a module, and of all that it imports apart from installed packages."""
    if not str(getattr(module, "__file__", "")).endswith(".py"):
        raise ImportError(f"{module.__name__} has no source file, by which results are known")
    found[module.__name__] = source = importlib.util.decode_source(
        Path(inspect.getfile(module)).read_bytes()
    )
    for node in ast.walk(ast.parse(source)):
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        if isinstance(node, ast.ImportFrom):
            base = "." * node.level + (node.module or "")
            base = importlib.util.resolve_name(base, module.__package__)
            names = [base, *(f"{base}.{alias.name}" for alias in node.names)]
        for name in names:
            if name not in found and _is_own(name):
                _sources(sys.modules[name], found)
    return found


def _is_own(name: str) -> bool:
    """Whether a module is the user's. Packages may be installed in any folder on the path."""
    file = Path(getattr(sys.modules.get(name), "__file__", None) or "")
    if file.suffix != ".py" or any(map(file.is_relative_to, _INSTALLED)):
        return False
    return not any(file in _installed_in(folder) for folder in file.parents)


@cache
def _installed_in(folder: Path) -> set[Any]:
    """Only an installer writes a RECORD. Of an editable package it lists no sources."""
    packages = importlib.metadata.distributions(path=[str(folder)])
    return {file.locate() for p in packages if p.read_text("RECORD") for file in p.files or ()}


@lru_cache(maxsize=64)
def parameters_of(target: Any) -> dict[str, Any]:
    parameters = inspect.signature(target).parameters.values()
    return {p.name: None if p.default is p.empty else p.default for p in parameters}
