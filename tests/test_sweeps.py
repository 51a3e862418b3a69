import logging

import jax
import numpy as np
import pandas as pd
import pytest

import mqjax as mq
from mqjax.sweeps.grid import expand

SMALL = {"problem": "bias", "depth": 2, "steps": 1007, "log_points": 4, "seeds": 3}


def ids(settings):
    return list(expand(settings).configs)


def test_each_run_of_a_sweep_is_the_run_that_train_makes(tmp_path):
    axes = {"learning_rate": [0.05, 0.2], "eta": [0, 0.01], "discount": [0.5, 0.9]}
    results = mq.sweep(SMALL | axes | {"first_seed": 2}, tmp_path)
    weights = mq.load_weights(tmp_path)
    assert len(results) == 8 * 3 * 4 and set(results["seed"]) == {2, 3, 4}
    for values, rows in results[results["seed"] == 3].groupby(list(axes)):
        settings = {name: SMALL[name] for name in SMALL if name != "seeds"}
        run = mq.train(
            jax.random.key(3), mq.experiment(settings | dict(zip(axes, values, strict=True)))
        )
        np.testing.assert_allclose(rows["q_error"], run.metrics["q_error"], atol=1e-4)
        np.testing.assert_allclose(weights[rows["config_id"].iloc[0], 3], run.q.weights, atol=1e-4)
        assert list(rows["step"]) == [251, 503, 755, 1007]
        assert list(rows["simulator_calls"]) == [753, 1509, 2265, 3021]
        assert rows["seconds"].is_monotonic_increasing and rows["seconds"].min() > 0


def test_exploration_settings_vary_within_one_vmap():
    play = SMALL | {"source": "replay", "time_limit": 10}
    both = mq.sweep(play | {"epsilon_end": [0.0, 1.0], "epsilon_fraction": 0.1})
    alone = mq.sweep(play | {"epsilon_end": 1.0, "epsilon_fraction": 0.1})
    np.testing.assert_allclose(
        both[both["epsilon_end"] == 1]["q_error"], alone["q_error"], atol=1e-4
    )
    assert not np.allclose(both[both["epsilon_end"] == 0]["q_error"], alone["q_error"], atol=1e-4)
    assert alone["simulator_calls"].max() == 1007 * (3 + 1)


def test_traced_settings_share_one_compilation(compilations):
    settings = SMALL | {"steps": 99, "schedule": "decaying", "seeds": 40}
    mq.sweep(settings | {"learning_rate": [0.1, 0.2], "eta": [0, 0.5], "decay_steps": [10, 20.0]})
    assert len(compilations) == 2  # the start of a run, and its steps
    mq.sweep(settings | {"discount": [0, 0.3, 0.6, 0.9], "eta": [1, 2], "first_seed": 9})
    assert len(compilations) == 2


def test_a_diverging_run_keeps_its_rows_and_leaves_its_neighbours_alone():
    settings = {"problem": "two-state", "depth": 4, "steps": 500}
    mixed = mq.sweep(settings | {"learning_rate": [0.1, 50, 0.2]})
    calm = mq.sweep(settings | {"learning_rate": [0.1, 0.3, 0.2]})
    wild = mixed["learning_rate"] == 50
    np.testing.assert_array_equal(mixed[~wild]["q_error"], calm[~wild]["q_error"])
    assert len(mixed) == len(calm) and not mixed[~wild]["diverged"].any()
    summary = mq.summarize(mixed).set_index("learning_rate")
    assert summary["diverged"].to_dict() == {0.1: 0, 50: 5, 0.2: 0}
    assert summary.loc[50, "final"] == np.inf


def test_values_are_read_as_people_write_them():
    spellings = [
        {"problem": "star", "steps": 1_000_000, "eta": 0, "learning_rate": 0.001},
        {"Problem": "STAR", "steps": 1e6, "eta": 0.0, "learning-rate": "1e-3"},
        {
            "problem": " star",
            "steps": "1e6",
            "eta": -0.0,
            "learning_rate": np.float64(0.001),
            "depth": np.int64(1),
        },
        {
            "problem": ["star"],
            "steps": ["1_000_000", 1e6],
            "learning_rate": np.array([0.001]),
            "discount": 0.98,
        },
    ]
    assert len({tuple(ids(settings)) for settings in spellings}) == 1
    assert ids(spellings[0]) != ids(spellings[0] | {"steps": 1_000_001})


def test_settings_without_effect_collapse(caplog):
    assert len(ids({"problem": "bias", "depth": [1, 2], "breadth": [1, 2, 4]})) == 4
    assert (
        len(ids({"problem": "cartpole", "depth": 3, "breadth": [1, 2], "decay_steps": [1, 2]})) == 1
    )
    with caplog.at_level(logging.WARNING):
        results = mq.sweep(SMALL | {"bins": [2, 4]})
    assert results["config_id"].nunique() == 1 and "bins" in caplog.text


def test_variants_lie_over_the_top_level():
    grid = expand({"problem": "star", "eta": 0.1, "variants": [{"depth": [2, 4]}, {"eta": 1}]})
    assert [(settings.depth, settings.eta) for settings, *_ in grid.configs.values()] == [
        (2, 0.1),
        (4, 0.1),
        (1, 1),
    ]


@pytest.mark.parametrize(
    "settings",
    [
        {"problem": "star", "source": "buffer", "optimizer": "adam", "batch_size": 4},
        {"problem": "star", "features": "tabular", "initial_weights": 2, "optimizer": "rmsprop"},
        {"problem": "cartpole", "source": "buffer", "bins": 3, "optimizer": "adagrad"},
    ],
)
@pytest.mark.slow
def test_other_combinations_learn(settings):
    norms = mq.sweep(settings | {"depth": 3, "steps": 300, "seeds": 1})["weight_norm"]
    assert np.isfinite(norms).all() and norms.nunique() > 90


def test_a_folder_keeps_every_run_once(tmp_path):
    first = mq.sweep(SMALL, tmp_path / "a [b]")
    pd.testing.assert_frame_equal(mq.load(tmp_path / "a [b]"), first)
    mq.sweep(SMALL | {"first_seed": 1, "learning_rate": [0.1, 0.3]}, tmp_path / "a [b]")
    runs = mq.load(tmp_path / "a [b]").groupby(["learning_rate", "seed"]).size()
    assert runs.to_dict() == {(0.1, s): 4 for s in range(4)} | {(0.3, s): 4 for s in (1, 2, 3)}


def test_a_file_from_a_later_format_is_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr("mqjax._util.storage.FORMAT", 3)
        mq.sweep(SMALL, tmp_path)
    with pytest.raises(ValueError, match=r"has format 3.*Upgrade"):
        mq.load(tmp_path)


def test_a_damaged_file_is_named(tmp_path):
    mq.sweep(SMALL | {"seeds": 1}, tmp_path)
    (path,) = tmp_path.glob("runs/*.safetensors")
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match=f"{path.name} is damaged"):
        mq.load(tmp_path)
