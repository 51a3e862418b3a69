"""`mqjax play`: one episode of a stored run, as an animation or as curves."""

from argparse import Namespace
from typing import Any

import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from mqjax import plots, reports
from mqjax._util import checks, units
from mqjax._util.refusal import Refusal
from mqjax.config.build import assemble
from mqjax.config.ids import Identifier
from mqjax.config.resolve import Resolver
from mqjax.config.settings import Settings, is_code, parse
from mqjax.envs.episodes import episode_limit
from mqjax.envs.experience import Unsimulated
from mqjax.envs.greedy_play import Rollout
from mqjax.lookahead.acting import rollout
from mqjax.sweeps.store import Store, load, load_weights, make_folder
from mqjax.training.experiment import Experiment

_MAY_BE_CODE = "problem", "features", "rule"


def main(options: Namespace) -> None:
    fix = "Use 0, say."
    checks.count("--episode-seed", options.episode_seed, fix, least=0, most=2**32 - 1)
    results = load(options.out)
    summary = reports.summarize(results)
    config = _best_config(results, summary, options)
    config_id, metric = config["config_id"], config["metric"]
    seed, score = _best_seed(results[results["config_id"] == config_id], metric, options.seed)
    experiment = _rebuilt(config, options)
    episode = _played(experiment, load_weights(options.out)[config_id, seed], options)

    named = ["problem", *(name for name in reports.varied_settings(summary) if name != "problem")]
    settings = ", ".join(
        f"{name} = {_word(config[name])}" for name in named if pd.notna(config[name])
    )
    print(
        f"Run: config {config_id}, seed {seed} ({settings}), with a final {metric} of {score:.4g}"
    )
    if options.config_id is None and reports.contests(summary).max() > 0:
        print("note: not all of these configs are ranked together. --config-id plays another.")
    elif options.config_id is None and len(summary) > 1 and metric not in reports.YARDSTICKS:
        print(f"note: {metric} ranks nothing, so this is the first. --config-id plays another.")
    total, steps = np.sum(np.asarray(episode.rewards), dtype=float), int(episode.length)
    ending = "terminated" if episode.terminated else "cut at the time limit"
    print(f"Episode: return {total:.6g} in {units.counted(steps, 'step')}, {ending}", flush=True)

    name = f"play-{config_id}-seed{seed}-episode{options.episode_seed}"
    name += f"-depth{options.depth}" * (options.depth is not None)
    folder, drawn = make_folder(Store(options.out).folder / "figures"), plots.episode(episode)
    if isinstance(drawn, Figure):
        drawn.savefig(path := folder / f"{name}.png", dpi=200)
    else:
        drawn.save(path := folder / f"{name}.gif", writer="pillow")
    plt.close()
    print(f"Figure: {path}")


def _word(value: Any) -> str:
    return f"{value:.10g}" if isinstance(value, float) else str(value)


def _best_config(results: pd.DataFrame, summary: pd.DataFrame, options: Namespace) -> pd.Series:
    """Of those that the flags leave. Among several problems, that of the first."""
    if options.config_id is not None:
        known = summary["config_id"]
        if (summary := summary[known == options.config_id]).empty:
            raise Refusal(
                f"--config-id {options.config_id} is not in {options.out}. Use one such as "
                f"{', '.join(known[:5])}; `mqjax report DIR --csv FILE` lists them all."
            )
    if options.seed is not None:
        having = results.loc[results["seed"] == options.seed, "config_id"]
        seeds = results.loc[results["config_id"].isin(summary["config_id"]), "seed"]
        if (summary := summary[summary["config_id"].isin(having)]).empty:
            raise Refusal(
                f"--seed {options.seed} has no run here. Use one from {seeds.min()} to "
                f"{seeds.max()}, or leave it out for the best."
            )
    for name in _MAY_BE_CODE:
        if (given := getattr(options, name)) is not None:
            # Code may be reached by another path than the one that was stored.
            stored = summary[name].str.lower()
            by_end = stored.str.split(":").str[-1] == given.lower().split(":")[-1]
            matches = [match for match in (stored == given.lower(), by_end) if match.any()]
            summary = summary[matches[0]] if matches else summary
    order = summary.assign(
        lost=summary["diverged"] == summary["seeds"], contest=reports.contests(summary)
    )
    return order.sort_values(["lost", "contest", "rank", "diverged"], kind="stable").iloc[0]


def _best_seed(runs: pd.DataFrame, metric: str, seed: int | None) -> tuple[int, float]:
    seeds = reports.per_seed(runs, metric)
    asked = seeds if seed is None else seeds.loc[[seed]]
    if asked["diverged"].all():
        which = "every seed" if seed is None else f"--seed {seed}"
        fix = "Train with a larger depth or eta, or a smaller learning_rate."
        raise Refusal(
            f"{which} of config {runs['config_id'].iloc[0]} diverged, so it has no policy to play. "
            + (fix if seeds["diverged"].all() else "Leave --seed out to play the best.")
        )
    finals = asked.loc[~asked["diverged"], "final"]
    losses = -finals if metric in reports.RETURNS else finals.abs()
    best = int(losses.fillna(np.inf).argmin())
    return int(finals.index[best]), float(finals.iloc[best])


def _rebuilt(config: pd.Series, options: Namespace) -> Experiment:
    stored = {name: value for name, value in config.items() if pd.notna(value)}
    given = {name: getattr(options, name) for name in _MAY_BE_CODE if getattr(options, name)}
    # Stored results never get to name code for us to run.
    if missing := [name for name in _MAY_BE_CODE if is_code(stored[name]) and name not in given]:
        flags = " ".join(f"--{name} {stored[name]!r}" for name in missing)
        raise Refusal(
            f"config {config['config_id']} uses code of your own, and mqjax never runs code that "
            f"only stored results name. If you trust it, name it again: {flags}"
        )
    # A stored run without evaluation or clipping must not get a default back.
    values: Any = {"eval_episodes": 0, "gradient_clip": 0} | stored | given
    resolved = Resolver()(parse(Settings, values))
    if (found := Identifier()(resolved)) != config["config_id"]:
        parts = ", ".join(f"{name}={values[name]!r}" for name in _MAY_BE_CODE)
        raise Refusal(
            f"config {config['config_id']} is now {found} with {parts}, so its weights may mean "
            "something else: its code, its files or mqjax have changed since it was trained. "
            "Name or restore what it was trained with, or sweep again."
        )
    if isinstance(resolved.problem.env, Unsimulated):
        resolved.problem.env.refuse()
    return assemble(resolved)


def _played(experiment: Experiment, weights: np.ndarray, options: Namespace) -> Rollout:
    limit = experiment.time_limit if options.time_limit is None else options.time_limit
    if episode_limit(experiment.env, limit) is None:
        raise Refusal(
            "this problem has no time limit, and a greedy episode might never end. Give one, as "
            "in --time-limit 100."
        )
    tree: dict[str, Any] = dict(vars(experiment.lookahead))
    tree["depth"] = experiment.eval_depth if options.depth is None else options.depth
    if tree["depth"] and experiment.model is not None:
        print("note: a learned model is not stored, so this episode searches the simulator.")
    with jax.enable_x64(experiment.dtype == "float64"):
        return rollout(
            jax.random.key(options.episode_seed),
            experiment.env,
            experiment.q.with_weights(weights),  # which has the rule's bound, if there is one
            time_limit=limit,
            discount=experiment.discount,
            **tree,
        )
