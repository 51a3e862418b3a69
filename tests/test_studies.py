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


@pytest.mark.parametrize("name", studies.names())
@pytest.mark.slow_after(0)
def test_a_short_form_keeps_every_name(name):
    for whole, short in zip(*(studies.comparisons(name, x) for x in (False, True)), strict=True):
        names = [list(dict.fromkeys(x.name for x in read_arms(y.settings))) for y in (whole, short)]
        assert names[0] == names[1] and len(read_arms(short.settings)) == len(names[0])


@pytest.mark.parametrize(("name", "problems"), [("double", 2), ("payoff", 2)])
@pytest.mark.slow_after(0)
def test_the_short_form_reports_on_every_arm(name, problems, tmp_path, capsys, monkeypatch):
    """On the last two files, since those of MinAtar and 2048 take minutes to compile."""
    comparisons = studies.comparisons
    monkeypatch.setattr(studies, "comparisons", lambda *given: comparisons(*given)[-problems:])
    assert main(["reproduce", name, "--short", "--out", str(tmp_path)]) == 0
    table, files = pd.read_csv(tmp_path / f"{name}.csv"), sorted((tmp_path / name).glob("*.toml"))
    arms = (mq.read_settings(file)["variants"] for file in files)
    names = [name for each in arms for name in dict.fromkeys(arm["name"] for arm in each)]
    assert table["name"].tolist() == names and table["problem_id"].nunique() == problems
    assert table["final"].notna().all() and "time to reach" in capsys.readouterr().out
    assert matplotlib.image.imread(tmp_path / f"{name}.png").std() > 0
