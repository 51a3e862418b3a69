"""From options as people type them to submitit's parameters, and an environment that obeys them."""

import math
import os
import re
import shlex
import tomllib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from mqjax._util.refusal import Refusal

_UNPREFIXED = "name timeout_min mem_gb nodes cpus_per_task gpus_per_node tasks_per_node"
_UNPREFIXED += " stderr_to_stdout cluster"
_EXTRA = "slurm_additional_parameters"

# Checkpoints make a requeued task cheap, so a modest time limit and many requeues suit any sweep.
_DEFAULTS = {"cluster": "slurm", "name": "mqjax", "timeout_min": 60, "cpus_per_task": 1}
_DEFAULTS |= {"slurm_max_num_timeout": 1000, "local_max_num_timeout": 1000}

# sbatch prefers its variables to the flags in a script. Most are named after their flag.
_MEMORY = "MEM_PER_NODE MEM_PER_CPU MEM_PER_GPU"
_VARIABLES = dict.fromkeys(("mem", "mem_gb", "mem_per_cpu", "mem_per_gpu"), _MEMORY)
_VARIABLES |= {"name": "JOB_NAME", "num_gpus": "GPUS_PER_NODE", "cpus_per_task": "CPUS_PER_GPU"}
# These are settled here: the array, its logs and warnings, requeueing, and what tasks inherit.
_SETTLED = "ARRAY_INX OUTPUT ERROR OPEN_MODE SIGNAL TIMELIMIT WAIT REQUEUE NO_REQUEUE EXPORT"
_SETTLED += " GET_USER_ENV"
# Other SLURM_ variables describe a job that this command runs in, and srun would take them up.
_SITE_VARIABLES = re.compile(r"SLURM_(CONF.*|JWT|SACK_.*|CLUSTERS|HINT|UMASK|MPI_TYPE)")


def read(pairs: Iterable[tuple[str, str]]) -> dict[str, Any]:
    """Read the KEY=VALUE texts. Lists and tables that are given several times add up."""
    options: dict[str, Any] = {}
    for typed, text in pairs:
        key = typed.strip().lower().replace("-", "_")
        if key not in _UNPREFIXED.split() and not key.startswith(("slurm_", "local_")):
            key = f"slurm_{key}"
        reader = _READERS.get(key) or _READERS.get(key.partition("_")[2], _text)
        _add(options, key, reader(key, text.strip()))
    return options


def _add(table: dict[str, Any], key: str, value: Any) -> None:
    if isinstance(value, list):
        table.setdefault(key, []).extend(value)
    elif isinstance(value, dict):
        for item in value.items():
            _add(table.setdefault(key, {}), *item)
    elif table.setdefault(key, value) != value:
        raise Refusal(f"{key} is given twice: {table[key]!r} and {value!r}. Keep one.")


def parameters(options: Mapping[str, Any]) -> dict[str, Any]:
    """All that submitit is told: the options, over sbatch's variables, over our defaults."""
    chosen = {key: value for key, value in options.items() if value is not False}
    extra = {flag: value for flag, value in chosen.get(_EXTRA, {}).items() if value is not False}
    full: dict[str, Any] = _DEFAULTS | chosen
    flags = _flags(options)
    if "cpus_per_task" not in flags and (
        "cpus_per_gpu" in flags or os.getenv("SBATCH_CPUS_PER_GPU")
    ):
        del full["cpus_per_task"]  # Slurm takes only one of the two
    if not flags & {"time", "timeout_min"} and (limit := os.getenv("SBATCH_TIMELIMIT")):
        full["slurm_time"] = _minutes("SBATCH_TIMELIMIT", limit)
    if "time" in extra:
        full["slurm_time"] = _minutes("time", str(extra.pop("time")))
    # Slurm warns a task up to 30 s before this delay begins, and by then it must be listening.
    minutes = full.get("slurm_time", full.get("slurm_timeout_min", full["timeout_min"]))
    full.setdefault("slurm_signal_delay_s", min(90, 15 * minutes or 90))
    if options.get("slurm_use_srun") is False:
        # The task is then a child of the batch script, which has to outlive SIGTERM for it.
        full |= {
            "slurm_use_srun": False,
            "slurm_setup": [*full.get("slurm_setup", []), "trap : TERM"],
        }
    # Some sites let no job be requeued unless it asks.
    return full | {_EXTRA: extra if "no_requeue" in flags else {"requeue": True} | extra}


@contextmanager
def environment(options: Mapping[str, Any]) -> Iterator[None]:
    """Hide from sbatch the variables that would overrule the options or mislead the tasks."""
    suffixes = [_SETTLED, *(_VARIABLES.get(flag, "") + f" {flag}" for flag in _flags(options))]
    overruled = {f"SBATCH_{suffix}" for suffix in " ".join(suffixes).upper().split()}
    before = dict(os.environ)
    for name in before:
        is_a_jobs = name.startswith(("SLURM_", "SRUN_")) and not _SITE_VARIABLES.fullmatch(name)
        if is_a_jobs or name in overruled:
            del os.environ[name]
    if options.get("cluster") == "local" and "mem_gb" in options:  # as Slurm would tell a task
        os.environ["SLURM_MEM_PER_NODE"] = str(math.ceil(1024 * options["mem_gb"]))
    try:
        yield
    finally:
        os.environ.pop("SLURM_MEM_PER_NODE", None)
        os.environ.update(before)


def clusters(options: Mapping[str, Any]) -> str | None:
    """The clusters that the job is sent to, if not the usual one."""
    return options.get(_EXTRA, {}).get("clusters") or os.getenv("SBATCH_CLUSTERS")


def _flags(options: Mapping[str, Any]) -> set[str]:
    return {key.removeprefix("slurm_") for key in [*options, *options.get(_EXTRA, {})]}


def _toml(text: str) -> Any:
    """The value that `text` spells in TOML, or None."""
    with suppress(tomllib.TOMLDecodeError):
        return tomllib.loads(f"value = {text}")["value"]
    return None


def _text(key: str, text: str) -> str:
    """As typed, since Slurm's own values may look like numbers or dates: 007, 1e3, 02:00:00."""
    quoted = _toml(text)
    return quoted if isinstance(quoted, str) else text


def _number(key: str, text: str) -> float:
    with suppress(ValueError):
        if 0 <= (number := float(_text(key, text))) < math.inf:
            return number
    raise Refusal(f"{key}={text!r} is not a number of at least 0. Use one, without a unit.")


def _count(key: str, text: str) -> int:
    if not (number := _number(key, text)).is_integer():
        raise Refusal(f"{key}={text!r} is not a whole number. Use one.")
    return int(number)


def _switch(key: str, text: str) -> bool:
    if text.lower() not in ("true", "false", "1", "0"):
        raise Refusal(f"{key}={text!r} is not a switch. Use true or false.")
    return text.lower() in ("true", "1")


def _switch_or_text(key: str, text: str) -> bool | str:
    with suppress(ValueError):
        return _switch(key, text)
    return _text(key, text)


def _minutes(key: str, text: str) -> int:
    """Any of Slurm's ways to write a time limit, rounded up as it rounds. 0 is no limit."""
    limit = _text(key, text)
    if limit.lower() in ("unlimited", "infinite", "-1"):
        return 0
    if re.fullmatch(r"\d+(:\d+){1,2}", limit):
        units = (3600, 60, 1)[-1 - limit.count(":") :]
    elif re.fullmatch(r"\d+-\d+(:\d+){0,2}", limit):
        units = (86_400, 3600, 60, 1)
    else:
        with suppress(ValueError):
            return math.ceil(_number(key, text))
        raise Refusal(
            f"{key}={text!r} is not a time limit. Use minutes, or a form such as 02:30:00 or 1-12."
        )
    parts = map(int, re.split("[-:]", limit))
    return math.ceil(sum(part * unit for part, unit in zip(parts, units, strict=False)) / 60)


def _commands(key: str, text: str) -> list[str]:
    listed = _toml(text)
    return list(map(str, listed)) if isinstance(listed, list) else [_text(key, text)]


def _arguments(key: str, text: str) -> list[str]:
    if isinstance(listed := _toml(text), list):
        return list(map(str, listed))
    with suppress(ValueError):
        if not text.startswith("["):
            return shlex.split(_text(key, text))
    raise Refusal(
        f"{key}={text!r} is not a list of arguments. Write them as in a shell, or as "
        """["--cpu-bind=none", "--label"]."""
    )


def _table(key: str, text: str) -> dict[str, Any]:
    table = _toml(text if text.startswith("{") else f"{{{text}}}")
    if table is None or any(isinstance(value, list | dict) for value in table.values()):
        raise Refusal(
            f"{key}={text!r} is not a table of sbatch's flags. Write one as in TOML, with quotes "
            """around text: nice = 10, mail-type = "END"."""
        )
    # A bare date and time is a value in TOML, and Slurm wants the T in it.
    return {
        flag.lstrip("-").replace("-", "_"): value.isoformat()
        if hasattr(value, "isoformat")
        else value
        for flag, value in table.items()
    }


# By key, or by key without its prefix. All other options are text.
_READERS: dict[str, Callable[[str, str], Any]] = {
    **dict.fromkeys(("time", "timeout_min"), _minutes),
    **dict.fromkeys(("nodes", "cpus_per_task", "tasks_per_node", "ntasks_per_node"), _count),
    **dict.fromkeys(("gpus_per_node", "signal_delay_s", "array_parallelism"), _count),
    **dict.fromkeys(("stderr_to_stdout", "use_srun"), _switch),
    **dict.fromkeys(("setup", "teardown"), _commands),
    "slurm_gpus_per_node": _text,  # it may name a kind, as in a100:2
    "mem_gb": _number,
    "max_num_timeout": _count,
    "exclusive": _switch_or_text,
    "srun_args": _arguments,
    "additional_parameters": _table,
}
