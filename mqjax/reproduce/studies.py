"""Our own experiments on what lies past the papers. Each is a folder of ordinary sweep files."""

from pathlib import Path
from typing import Any, NamedTuple

from mqjax.config.settings import overridden, read_settings

_FOLDER = Path(__file__).with_name("study_files")
_SHORT = {"steps": 2000, "budget_seconds": 3}  # the most in a short run


class Comparison(NamedTuple):
    file: Path
    settings: dict[str, Any]

    @property
    def title(self) -> str:
        """The comment that opens its file."""
        return self.file.read_text("utf-8").partition("\n")[0].removeprefix("# ")

    @property
    def metric(self) -> str:
        return self.settings["metric"]


def names() -> list[str]:
    return sorted(folder.name for folder in _FOLDER.iterdir())


def comparisons(name: str, short: bool = False) -> list[Comparison]:
    files = sorted((_FOLDER / name).glob("*.toml"))
    return [
        Comparison(file, _shortened(read_settings(file)) if short else read_settings(file))
        for file in files
    ]


def _shortened(settings: dict[str, Any]) -> dict[str, Any]:
    """Every arm still runs: briefly, on one problem and few seeds, and tuning only two rates."""

    def narrowed(table: dict[str, Any]) -> dict[str, Any]:
        axes = {name: value for name, value in table.items() if type(value) is list}
        firsts = {name: axis[: 1 + (name == "learning_rate")] for name, axis in axes.items()}
        return table | firsts

    top = narrowed(settings)
    (problem,) = top["problem"] if type(top["problem"]) is list else [top["problem"]]
    variants = [one for one in settings["variants"] if problem in one.get("problem", [problem])]
    lengths = {name: min(settings[name], most) for name, most in _SHORT.items() if name in settings}
    tune = ["learning_rate"] if "tune" in settings else None
    small = {"problem": problem, "seeds": 2, "log_points": 2}
    small |= {"tune": tune, "tuning_seeds": 1, "tune_on": None}
    return overridden(top | {"variants": list(map(narrowed, variants))}, lengths | small)
