"""The examples in the docs and the files in scripts/ keep working."""

import json
import re
import runpy
import shlex
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import pytest
from matplotlib.figure import Figure
from oracles import REFERENCE

import mqjax as mq
from mqjax.cli import main
from mqjax.cli.arguments import parser
from mqjax.config.settings import NAMES
from mqjax.reproduce import papers, studies
from mqjax.sweeps import grid

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page):
    return re.findall(r"```(python|toml|sh)\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def name(path):
    return path.name


def run_command(arguments, monkeypatch):
    """Sweeps are cut to one short run of each variant. The others here have tests of their own."""
    options = parser().parse_args(arguments)
    if options.command == "reproduce":
        assert set(options.names) <= {*papers.SWEEPS, *studies.names()}
    elif "--slurm" not in arguments:
        with monkeypatch.context() as patch:
            product, short = grid.product, {"steps": 500, "seeds": 2}
            patch.setattr(grid, "product", lambda values: [next(product(values)) | short])
            patch.setattr(Figure, "savefig", lambda figure, *_, **__: None)  # test_cli draws them
            assert main(arguments) == 0


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=name)
@pytest.mark.slow_after(0)
def test_examples_run(page, tmp_path, monkeypatch):
    """In order. A block whose first line is a comment with a file's name is that file."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    Path("scripts").symlink_to(ROOT / "scripts")
    Path("my_problem.json").write_text(json.dumps(REFERENCE["problems"]["bias"]))
    names = {}
    for language, code in blocks(page):
        if file := re.match(r"# (\w+\.(py|toml))\n", code):
            Path(file[1]).write_text(code, "utf-8")
        elif language == "python":
            exec(code, names)
        else:
            assert language == "sh", "a TOML example needs a name, so that a command can run it"
            for line in re.findall("^mqjax (.*)", code.replace("\\\n", ""), re.MULTILINE):
                run_command(shlex.split(line, comments=True), monkeypatch)
    plt.close("all")


def test_links_lead_somewhere():
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / file if file else page
            assert target.exists(), (page, file)
            if anchor:
                headings = re.findall("^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
                spelt = (re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings)
                assert anchor in spelt, (page, file, anchor)


def test_every_setting_is_documented():
    page = "".join((ROOT / f"docs/{x}.md").read_text("utf-8") for x in ("sweeps", "comparisons"))
    assert not [setting for setting in NAMES if f"`{setting}`" not in page]


@pytest.mark.parametrize("file", sorted(ROOT.glob("scripts/*.toml")), ids=name)
def test_sweep_files_plan(file):
    assert mq.plan(mq.read_settings(file)).new_runs > 100


@pytest.mark.parametrize(
    "script", sorted(set(ROOT.glob("scripts/*.py")) - {ROOT / "scripts/own_loop.py"}), ids=name
)
@pytest.mark.slow_after(1)
def test_scripts_draw_their_figure(script, tmp_path, monkeypatch):
    sweep, small = mq.sweep, {"steps": 600, "seeds": 2, "depth": 1, "breadth": 1}
    monkeypatch.setattr(mq, "sweep", lambda settings, out: sweep(settings | small, out))
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(script))
    plt.close("all")
    assert list(tmp_path.glob("results/*.p[nd][gf]"))
