import json

import numpy as np
import pytest
from oracles import REFERENCE

import mqjax as mq

STAR, BIAS = REFERENCE["problems"]["star"], REFERENCE["problems"]["bias"]
RUN = {"steps": 300, "seeds": 2, "learning_rate": 0.01, "depth": 2}


def write(path, contents):
    path.write_text(json.dumps(contents))
    return str(path)


def test_json_and_npz_files_train_as_the_built_in_problem(tmp_path):
    np.savez(tmp_path / "star.npz", **STAR)
    saved = json.dumps({key.upper(): value for key, value in STAR.items()}, indent=1)
    (tmp_path / "star.JSON").write_bytes(b"\xef\xbb\xbf" + saved.replace("\n", "\r\n").encode())
    expected = mq.sweep(RUN | {"problem": "star"})["q_error"]
    for name in "star.npz", "star.JSON":
        np.testing.assert_allclose(
            mq.sweep(RUN | {"problem": tmp_path / name})["q_error"], expected, rtol=1e-5
        )


def test_defaults_are_tabular_and_weights_follow_the_order_of_the_rewards(tmp_path):
    least = {key: BIAS[key] for key in ("transitions", "rewards", "discount")}
    q = mq.experiment(
        {"problem": write(tmp_path / "a.json", least | {"initial_weights": [1, 2, 3, 4]})}
    ).q
    np.testing.assert_array_equal([q(0), q(1)], [[1, 2], [3, 4]])


def test_an_edited_file_never_gets_old_results_and_a_moved_one_does(tmp_path):
    settings = RUN | {"problem": write(tmp_path / "mdp.json", BIAS)}
    before = mq.sweep(settings, tmp_path / "out")
    assert (
        mq.plan(
            settings | {"problem": write(tmp_path / "copy.json", BIAS)}, tmp_path / "out"
        ).new_runs
        == 0
    )
    for edit in (
        {"rewards": [[0, 0], [1, 1 + 1e-12]]},
        {"initial_weights": [0, 0, 0, 1]},
        {"discount": 0.8},
    ):
        write(tmp_path / "mdp.json", BIAS | edit)
        assert mq.plan(settings, tmp_path / "out").new_runs == 2
    write(tmp_path / "mdp.json", BIAS | {"rewards": [[0, 0], [2, 2]]})
    after = mq.sweep(settings, tmp_path / "out")
    np.testing.assert_allclose(after["q_error"], 2 * before["q_error"], rtol=1e-5)
    mq.sweep(settings | {"problem": tmp_path / "copy.json", "eta": 1}, tmp_path / "out")
    # The copy is ranked with the original, and the edited file by itself.
    assert sorted(mq.summarize(mq.load(tmp_path / "out"))["rank"]) == [1, 1, 2]


def test_a_sweep_file_finds_its_problem_beside_itself(tmp_path):
    write(tmp_path / "mdp.json", BIAS)
    (tmp_path / "sweep.toml").write_text('problem = ["mdp.json", "star"]')
    assert mq.plan(mq.read_settings(tmp_path / "sweep.toml")).runs == 10


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (BIAS | {"reward": 1}, "Did you mean 'rewards'"),
        ({"transitions": BIAS["transitions"]}, "no rewards or discount"),
        (BIAS | {"discount": 1.5}, r"discount=1.5 .*\[0, 1\]"),
        (BIAS | {"features": [[1], [2]]}, r"features has shape \[2, 1\]"),
        (BIAS | {"distribution": [[1, 1], [1, 1]]}, "distribution sums to 4"),
        (BIAS | {"initial_weights": [0]}, r"initial_weights has shape \[1\]"),
        (BIAS | {"rewards": [[0, None], [1, 1]]}, r"rewards\[0, 1\] is nan"),
        ([1, 2], "is not an object"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(contents, message, tmp_path):
    with pytest.raises(ValueError, match=f"mdp.json.*{message}"):
        mq.experiment({"problem": write(tmp_path / "mdp.json", contents)})


def test_nothing_is_unpickled(tmp_path):
    np.savez(tmp_path / "objects.npz", **BIAS | {"rewards": np.array([{}], object)})
    with pytest.raises(ValueError, match="Object arrays cannot be loaded"):
        mq.experiment({"problem": tmp_path / "objects.npz"})
    with pytest.raises(ValueError, match="not an NPZ archive"):
        mq.experiment({"problem": write(tmp_path / "text.npz", BIAS)})
