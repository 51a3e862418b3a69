"""Every combination of source, lookahead, q-function and rule runs, or is refused with the reason.

All are assembled. Training takes a compilation each, so by default a set that has every pair of
choices is trained; MQJAX_TEST_ALL=1 trains them all.
"""

import itertools

import jax
import numpy as np
import pytest
from oracles import EVERYTHING

import mqjax as mq
from mqjax.config.catalog import RULES

SOURCES = ["distribution", "buffer", "replay", "logged"]
TREES = {
    "one-step": {},
    "full": {"depth": 3, "breadth": 2},
    "beam": {"depth": 4, "beam": 1},
    "double": {"depth": 2, "estimator": "double"},
    "learned": {"depth": 3, "model": "learned", "beam": 2},
}
QS = {
    "tabular": {"problem": "random", "env_params": {"states": 5, "actions": 3}},
    "tile": {"problem": "cartpole", "features": "tile", "bins": 2, "tilings": 2},
    "network": {"problem": "cartpole", "features": "network", "hidden_units": 4, "batch_size": 2},
}
ALL = list(itertools.product(SOURCES, TREES, QS, RULES))


def reason(source, tree, q, rule):
    if source == "distribution" and q != "tabular":
        return "source='distribution' does not suit"
    if q == "network" and rule in ("coupled", "greedy-gq", "truncated-target"):
        return "needs a linear q"
    if source == "logged" and tree not in ("one-step", "learned"):
        return "needs a model"


def covering(cases):
    def pairs(case):
        return set(itertools.combinations(case, 2))

    missing = set().union(*map(pairs, cases))
    while missing:
        yield (best := max(cases, key=lambda case: len(pairs(case) & missing)))
        missing -= pairs(best)


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    rng, folder = np.random.default_rng(0), tmp_path_factory.mktemp("logs")
    for name, seen in {"random": rng.integers(5, size=41), "cartpole": rng.random((41, 4))}.items():
        actions = np.arange(40) % (3 if name == "random" else 2)
        steps = {"actions": actions, "rewards": np.ones(40), "terminals": np.eye(40)[9]}
        np.savez(folder / name, observations=seen[:-1], next_observations=seen[1:], **steps)
    return folder


def experiment(logs, source, tree, q, rule):
    settings = {"source": source, "rule": rule, "steps": 40, "log_points": 1, "buffer_size": 8}
    settings |= {"model": "simulator", "model_units": 4, "model_updates": 2} | QS[q] | TREES[tree]
    if source == "logged":
        settings["data"] = logs / f"{settings['problem']}.npz"
    return mq.experiment(settings)


def test_each_is_assembled_or_refused(logs):
    for case in ALL:
        if message := reason(*case):
            with pytest.raises(ValueError, match=message):
                experiment(logs, *case)
        else:
            assert experiment(logs, *case).steps == 40


RUNNABLE = [case for case in ALL if not reason(*case)]


@pytest.mark.parametrize("case", RUNNABLE if EVERYTHING else list(covering(RUNNABLE)), ids="-".join)
@pytest.mark.slow_after(4)
def test_it_trains(logs, case):
    run = mq.train(jax.random.key(0), experiment(logs, *case))
    assert not run.metrics["diverged"].any() and run.metrics["weight_norm"][-1] > 0
