"""Tables for the terminal."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd
from rich import box
from rich.console import Console
from rich.table import Column, Table

from mqjax import reports
from mqjax._util import units

_HEADINGS = {"final": "final", "run_mean": "over the run"}
_MOST_COLUMNS = 4  # of settings; more would not fit a terminal, and so share one


def summary(table: pd.DataFrame) -> None:
    """Two tables for each problem, with the settings that vary."""
    for section in reports.by_problem(table):
        problem, metric, configs, fixed = section
        shown = reports.varied_settings(configs)
        for name, heading in _HEADINGS.items():
            title = f"{problem}: {metric}, {heading}, with 95% intervals over seeds"
            is_ranked = name == "final" and metric in reports.YARDSTICKS
            if is_ranked and section.yardstick:
                title += f"; ranked within each {section.yardstick}"
            elif name == "final" and not is_ranked:
                title += "; not ranked, since it is no measure of quality"
            if name == "final" and fixed:
                title += f"\nwith {_in_words(fixed, fixed)}"
            rows = [
                _columns(config, shown)
                | _settings(config, ["rank"] if is_ranked else [])
                | {"diverged": f"{config['diverged']} of {config['seeds']}"}
                | {"mean": _estimate(config, name), "IQM": _estimate(config, f"{name}_iqm")}
                for config in configs.to_dict("records")
            ]
            _print(title, rows)


def differences(table: pd.DataFrame, summary: pd.DataFrame) -> None:
    """A table for each baseline in `table`."""
    by_baseline = dict(iter(table.groupby("baseline")))
    for problem, metric, configs, _ in reports.by_problem(summary):
        varied = reports.varied_settings(configs)
        for base in configs.to_dict("records"):
            if (others := by_baseline.get(base["config_id"])) is None:
                continue
            rows = [
                _columns(other, varied)
                | {"diverged": f"{other['diverged']} of {other['pairs']}"}
                | {heading: _estimate(other, name) for name, heading in _HEADINGS.items()}
                for other in others.to_dict("records")
            ]
            named = _in_words(base, varied)
            _print(f"{problem}: {metric}, difference from {named}, paired by seed", rows)


def arms(table: pd.DataFrame) -> None:
    """Two tables for each problem: what each arm earned, and what it spent."""
    for problem, metric, configs, _ in reports.by_problem(table):
        lists = configs.reindex(columns=["tuned", "at_edge"]).astype(object).fillna("")
        rows = configs.assign(**lists).to_dict("records")
        baseline, seeds = (
            " or ".join(configs["baseline_name"].unique()),
            int(configs["seeds"].max()),
        )
        _print(
            f"{problem}: {metric}, with 95% intervals over {units.counted(seeds, 'seed')}; "
            f"differences from {baseline} are paired by seed",
            list(map(_earned, rows)),
        )
        _print(
            f"{problem}: the cost of a run, and of reaching the final score of {baseline}",
            list(map(_spent, rows)),
        )
        for arm in rows:
            for name in arm["at_edge"].split():
                print(
                    f"note: {arm['name']} chose {_in_words(arm, [name])}, at the edge of its axis. "
                    "A better value may lie beyond.\n"
                )


def _earned(arm: Mapping[Any, Any]) -> dict[str, str]:
    is_baseline = arm["baseline"] == arm["config_id"]
    return {
        "arm": arm["name"],
        "chosen": _in_words(arm, arm["tuned"].split()) or "–",
        "diverged": str(arm["diverged"]),
        "final": _estimate(arm, "final"),
        "difference": "–" if is_baseline else _estimate(arm, "final_gain"),
        "over the run": _estimate(arm, "run_mean"),
        "its difference": "–" if is_baseline else _estimate(arm, "run_mean_gain"),
    }


def _spent(arm: Mapping[Any, Any]) -> dict[str, str]:
    reached = not math.isnan(arm["seconds_to_baseline"])
    return {
        "arm": arm["name"],
        "steps": f"{arm['step']:,.0f}",
        "calls": f"{arm['simulator_calls']:,.0f}",
        "time": units.duration(arm["seconds"]),
        "time to reach": units.duration(arm["seconds_to_baseline"]) if reached else "never",
        "calls to reach": f"{arm['simulator_calls_to_baseline']:,.0f}" if reached else "–",
        "speedup": f"{arm['speedup']:.2f}×" if reached else "–",
    }


def analysis(problem: str, found: Mapping[str, Any]) -> None:
    for assumption in found["assumptions"]:
        print(f"note: {assumption}")
    paper = found["paper_depth"]
    thresholds = (
        f"{name} = {_number(value, '∞')}" for name, value in found["eta_thresholds"].items()
    )
    print(
        f"{problem}: {units.counted(len(found['optimal_q']), 'state')}, "
        f"{units.counted(len(found['optimal_q'][0]), 'action')}, "
        f"{units.counted(found['features'], 'feature')} of rank {found['rank']}, "
        f"discount {found['discount']:g}\n",
        f"  one fixed point {_from_depth(found['contraction_depth'])} "
        f"(L = {found['projection_norm']:.4g})",
        f"  convergence {_from_depth(found['certified_depth'])} (κ = {found['kappa']:.4g}); "
        f"the paper's bound {f'is {paper}' if paper else 'needs a discount below 1'} "
        f"(λ = {found['lambda']:.4g})",
        f"  convergence for any eta above 0 and either of {' and '.join(thresholds)}\n",
        sep="\n",
    )
    points = {
        (p["eta"], p["depth"]): p
        for kind in ("rpbe", "combined", "fixed_points")
        for p in found[kind]
    }
    rows = [
        _settings(point, ["eta", "depth"])
        | {"fixed point": point["status"]}
        | {name: _number(point[name]) for name in ("error", "bound", "rate")}
        | {"learning": _verdict(point)}
        for _, point in sorted(points.items())
    ]
    _print(
        "With an exact target: error from q*, its bound, and the growth rate of a small error", rows
    )
    if limits := found["sampled_limits"]:
        rows = [
            _settings(limit, ["depth", "breadth", "sampling"])
            | {"error": _number(limit.get("error")), "method": limit.get("method", "none found")}
            | {
                "standard error": _number(
                    max(map(max, limit["standard_error"])) if limit["q"] else None
                )
            }
            for limit in limits
        ]
        _print("With the sampled target, at eta 0: where the expected update is zero", rows)
    print(*found["advice"], sep="\n")


def _from_depth(depth: int | None) -> str:
    return f"from depth {depth}" if depth else "is proved at no depth"


def _verdict(point: Mapping[str, Any]) -> str:
    if point["proof"]:
        return "converges (proved)"
    if point["q"] is None:
        return "cannot settle" if point["status"] == "none exists" else "unknown"
    if point["rate"] == 0:
        return "neutral (locally)"
    return {True: "stable (locally)", False: "unstable (locally)", None: "unknown"}[point["stable"]]


def _number(value: float | None, missing: str = "–") -> str:
    return missing if value is None else f"{value:.4g}"


def costs(table: pd.DataFrame) -> None:
    shown = ["problem", "depth", "breadth"] + ["sampling"] * (table["sampling"].nunique() > 1)
    rows = [
        _settings(row, shown)
        | {
            "calls": f"{row['simulator_calls']:,}",
            "time": units.duration(row["seconds"]),
            "predicted": units.duration(row["predicted_seconds"]),
            "compile": units.duration(row["compile_seconds"]),
            "roots": f"{row['roots']:,}",
            "peak memory": units.size(row["peak_bytes"]),
        }
        for row in table.to_dict("records")
    ]
    _print("Simulator calls and time for one target; compile time and memory for all roots", rows)
    if "bias" in table:
        rows = [
            _settings(row, shown)
            | {
                "calls": f"{row['simulator_calls']:,}",
                "bias": f"{row['bias']:.3g} ± {row['bias_standard_error']:.1g}",
                "error": f"{row['error']:.3g}",
                "inherited": f"{row['inherited']:.2f}",
            }
            for row in table.dropna(subset="bias").to_dict("records")
        ]
        _print("The target at q*: its mean and RMS error, and its share of an error in q", rows)


def _settings(row: Mapping[Any, Any], names: Iterable[str]) -> dict[str, str]:
    def text(value: Any) -> str:
        return (
            "–" if pd.isna(value) else f"{value:.10g}" if isinstance(value, float) else str(value)
        )

    return {name: text(row[name]) for name in names}


def _in_words(row: Mapping[Any, Any], names: Iterable[str]) -> str:
    return ", ".join(f"{name} = {value}" for name, value in _settings(row, names).items())


def _columns(row: Mapping[Any, Any], names: list[str]) -> dict[str, str]:
    if len(names) <= _MOST_COLUMNS:
        return _settings(row, names)
    return {"settings": _in_words(row, [name for name in names if pd.notna(row[name])])}


def _estimate(row: Mapping[Any, Any], name: str) -> str:
    value, low, high = (row[name + end] for end in ("", "_low", "_high"))
    if math.isnan(value):
        return "–"
    return (
        f"{value:.4g}"
        if math.isnan(low) or math.isinf(value)
        else f"{value:.4g} [{low:.4g}, {high:.4g}]"
    )


def _print(title: str, rows: list[dict[str, str]]) -> None:
    columns = (Column(name, justify="right", overflow="fold") for name in rows[0])
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        table.add_row(*row.values())
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:  # a log file has no right margin
        console.width = 1000
    print(f"{title}\n")
    console.print(table)
    print(flush=True)
