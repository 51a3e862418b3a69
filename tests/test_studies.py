import matplotlib.image
import pandas as pd
import pytest

import mqjax as mq
from mqjax.cli import main
from mqjax.comparisons.arms import read as read_arms
from mqjax.reproduce import studies


@pytest.mark.parametrize("name", sorted(studies.names(), key=lambda name: name == "payoff"))
@pytest.mark.slow_after(2)
def test_every_arm_is_a_run_of_its_own(name):
    for one in studies.comparisons(name):
        assert len(mq.plan(one.settings).grid.configs) == len(read_arms(one.settings))


@pytest.mark.parametrize("name", studies.names())
def test_the_arms_of_a_study_choose_among_equally_many(name):
    for one in studies.comparisons(name):
        arms = read_arms(one.settings)
        assert len({len(arm.candidates) for arm in arms}) == 1 and one.settings["seeds"] >= 4


@pytest.mark.parametrize(("name", "problems"), [("double", 2), ("payoff", 6)])
@pytest.mark.slow
def test_the_short_form_reports_on_every_arm(name, problems, tmp_path, capsys):
    assert main(["reproduce", name, "--short", "--out", str(tmp_path)]) == 0
    table, files = pd.read_csv(tmp_path / f"{name}.csv"), sorted((tmp_path / name).glob("*.toml"))
    arms = (mq.read_settings(file)["variants"] for file in files)
    names = [name for each in arms for name in dict.fromkeys(arm["name"] for arm in each)]
    assert table["name"].tolist() == names and table["problem_id"].nunique() == problems
    assert table["final"].notna().all() and "time to reach" in capsys.readouterr().out
    assert matplotlib.image.imread(tmp_path / f"{name}.png").std() > 0
