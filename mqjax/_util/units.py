"""Quantities as text."""


def counted(number: int, thing: str) -> str:
    return f"{number:,} {thing}{'s' * (number != 1)}"


def size(count: float) -> str:
    return _largest_unit(count, {"GiB": 2**30, "MiB": 2**20, "KiB": 2**10, "B": 1})


def duration(seconds: float) -> str:
    units = {"days": 86_400, "h": 3600, "min": 60, "s": 1, "ms": 1e-3, "µs": 1e-6, "ns": 1e-9}
    return _largest_unit(seconds, units) if seconds else "0 s"


def _largest_unit(value: float, units: dict[str, float]) -> str:
    name = next((name for name, unit in units.items() if value >= unit), list(units)[-1])
    scaled = value / units[name]
    return f"{scaled:,.0f} {name}" if scaled >= 10 else f"{scaled:.2g} {name}"
