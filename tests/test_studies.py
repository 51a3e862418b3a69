import matplotlib.image
import pytest

import mqjax as mq
from mqjax.cli import main
from mqjax.reproduce import studies


@pytest.mark.parametrize("name", studies.STUDIES)
def test_every_arm_is_a_run_of_its_own(name):
    for one in studies.STUDIES[name]:
        settings = one.settings | {"variants": one.arms, "learning_rate": one.rates, "seeds": 1}
        assert mq.plan(settings).runs == len(one.arms) * len(one.rates)


@pytest.mark.slow_after(0)
def test_step_sizes_are_chosen_on_other_seeds(tmp_path, monkeypatch, capsys):
    """Steps of 1e-4 get nowhere, and at depth 1 any larger ones diverge sooner."""
    arms = [{"depth": 1}, {"depth": 4}]
    one = studies.Comparison("w → 2w", {"problem": "two-state"}, arms, [1e-4, 0.1], "q_error")
    monkeypatch.setitem(studies.STUDIES, "double", [one])
    assert main(["reproduce", "double", "--out", str(tmp_path)]) == 0
    results, trials = mq.load(tmp_path / "double"), mq.load(tmp_path / "double" / "tuning")
    assert results.groupby("depth")["learning_rate"].unique().explode().to_dict() == {
        1: 1e-4,
        4: 0.1,
    }
    assert results["seed"].nunique() == 10 and not set(results["seed"]) & set(trials["seed"])
    assert "learning_rate" in capsys.readouterr().out
    assert matplotlib.image.imread(tmp_path / "double.png").std() > 0
