import jax
import numpy as np
import pytest

import mqjax as mq

STATES = np.random.default_rng(0).uniform(-0.1, 0.1, (6, 4))
PAIRS = {"states": STATES, "actions": np.arange(6) % 2}
LOGS = {"observations": STATES, "next_observations": -STATES, "actions": PAIRS["actions"]}
LOGS |= {"rewards": np.ones(6), "terminals": np.arange(6) == 3}


def settings(folder, arrays, name="data.npz"):
    np.savez(folder / name, **arrays)
    return {"problem": "cartpole", "data": folder / name, "steps": 200, "depth": 2}


def test_a_file_of_states_trains_as_the_same_buffer_in_python(tmp_path):
    from_file = mq.experiment(settings(tmp_path, PAIRS | {"actions": 1.0 * PAIRS["actions"]}))
    parts = {name: getattr(from_file, name) for name in ("env", "q", "rule", "lookahead")}
    buffer = mq.sources.Buffer(mq.envs.CartPoleState(*STATES.T), PAIRS["actions"])
    by_hand = mq.Experiment(**parts, source=buffer, discount=0.99, steps=200)
    ours, expected = (mq.train(jax.random.key(0), one).q.weights for one in (from_file, by_hand))
    assert ours.any() and (ours == expected).all()


@pytest.mark.parametrize("arrays", [PAIRS, LOGS], ids=["pairs", "logs"])
def test_results_are_known_by_a_files_contents(arrays, tmp_path):
    def ids(arrays, name):
        return mq.plan(settings(tmp_path, arrays, name)).grid.configs.keys()

    assert ids(arrays, "a.npz") == ids({k.upper(): v for k, v in arrays.items()}, "b.npz")
    assert ids(arrays, "a.npz") != ids(arrays | {"actions": 1 - arrays["actions"]}, "a.npz")


def test_logs_may_hold_nan_after_an_end(tmp_path):
    after = np.where(LOGS["terminals"][:, None], np.nan, STATES)
    source = mq.experiment(settings(tmp_path, LOGS | {"next_observations": after})).source
    assert np.isfinite(source.experience.after).all()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"states": STATES}, "it has no actions"),
        (PAIRS | {"states": STATES[:, :3]}, r"\[N, 4\].*x, x_dot, theta, theta_dot"),
        (PAIRS | {"actions": np.full(6, 2)}, "action.*is 2"),
        (PAIRS | {"actions": np.full(6, 0.5)}, "whole numbers"),
        (PAIRS | {"states": np.array([None])}, "allow_pickle"),
        ({key: LOGS[key] for key in list(LOGS)[:4]}, "it has no terminals"),
        (LOGS | {"rewards": np.ones(5)}, r"rewards has shape \[5\]"),
        (LOGS | {"terminals": np.full(6, 2)}, "terminals.*is 2"),
        (LOGS | {"next_observations": STATES * np.nan}, "next_observations.*is nan"),
        (LOGS | {"observations": STATES[:, :2], "next_observations": STATES[:, :2]}, r"\[6, 4\]"),
        ({key: value[:0] for key, value in LOGS.items()}, r"actions has shape \[0\]"),
    ],
)
def test_a_bad_file_is_refused_with_its_fault(arrays, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        mq.experiment(settings(tmp_path, arrays))
