"""Our own experiments on what lies past the papers. Each is a folder of ordinary sweep files."""

from pathlib import Path
from typing import Any, NamedTuple

from mqjax.config.settings import LENGTHS, overridden, read_settings

_FOLDER = Path(__file__).with_name("study_files")
_SHORT_SHARE = 0.05  # of each run's length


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
    """Every arm still runs: briefly, on one problem and few seeds."""
    lengths = {
        name: type(settings[name])(_SHORT_SHARE * settings[name])
        for name in LENGTHS
        if name in settings
    }
    problem = settings["problem"]
    problem = problem[0] if type(problem) is list else problem
    variants = [one for one in settings["variants"] if problem in one.get("problem", [problem])]
    small = {"problem": problem, "seeds": 2, "tuning_seeds": 1, "log_points": 2, "tune_on": None}
    return overridden(settings | {"variants": variants}, lengths | small)
