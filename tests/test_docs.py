"""The examples in the docs and the files in scripts/ keep working."""

import re
import runpy
import shlex
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import mqjax as mq
from mqjax.cli.arguments import parser
from mqjax.settings import NAMES

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def name(path):
    return path.name


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=name)
def test_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("example.py").write_text("\n".join(blocks(page, "python")), "utf-8")
    assert "mq" in runpy.run_path("example.py")


def test_commands_in_the_docs_parse():
    text = "".join(block for page in PAGES for block in blocks(page, "sh")).replace("\\\n", "")
    commands = [
        shlex.split(line, comments=True)[1:] for line in re.findall("^mqjax .*", text, re.M)
    ]
    assert {parser().parse_args(command).command for command in commands} >= {
        "sweep",
        "report",
        "bench",
    }


def test_every_setting_is_documented():
    page = (ROOT / "docs/sweeps.md").read_text("utf-8")
    assert not [setting for setting in NAMES if f"`{setting}`" not in page]


@pytest.mark.parametrize("file", sorted(ROOT.glob("scripts/*.toml")), ids=name)
def test_sweep_files_plan(file):
    assert mq.plan(mq.read_settings(file)).new_runs > 100


@pytest.mark.parametrize("script", sorted(ROOT.glob("scripts/*.py")), ids=name)
def test_scripts_draw_their_figure(script, tmp_path, monkeypatch):
    sweep, small = mq.sweep, {"steps": 600, "seeds": 2, "depth": 1, "breadth": 1}
    monkeypatch.setattr(mq, "sweep", lambda settings, out: sweep(settings | small, out))
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(script))
    plt.close("all")
    assert list(tmp_path.glob("results/*.p[nd][gf]"))
