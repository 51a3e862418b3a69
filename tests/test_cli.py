import signal
import subprocess
import sys
import time

import matplotlib.image
import pytest

import mqjax as mq
from mqjax.cli import main

# A shell's background jobs ignore SIGINT, and their children would inherit that.
COMMAND = [
    sys.executable,
    "-c",
    "import signal as s; s.signal(s.SIGINT, s.default_int_handler); import mqjax.__main__",
]


def test_importing_starts_nothing():
    program = """
import sys, jax
flags = dict(jax.config.values)
import mqjax as mq
mq.train, mq.build_targets, mq.sweep, mq.features, mq.envs.make("Acrobot-v1")
from jax._src import xla_bridge
assert not xla_bridge.backends_are_initialized()
assert flags.items() <= jax.config.values.items()
assert not {"matplotlib", "gymnax"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_help_imports_no_jax():
    command = [sys.executable, "-X", "importtime", "-m", "mqjax", "reproduce", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "two-state" in done.stdout and " jax" not in done.stderr


def test_reproduce_stores_results_and_draws_the_figure(tmp_path, capsys):
    out = tmp_path / "my [red] $results.v1"
    assert main(["reproduce", "Two-State", "--out", str(out), "--seeds", "3"]) == 0
    printed = capsys.readouterr()
    assert "3 of 3" in printed.out and str(out) in printed.out and "100%" in printed.err
    assert len(mq.load(out / "two-state")) == 3 * 3 * 100
    assert matplotlib.image.imread(out / "two-state.png").std() > 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["star", "strar"], "Did you mean 'star'"),
        (["--seeds", "0"], "seeds=0"),
        (["--seeds", "2.5"], "seeds='2.5'"),
    ],
)
def test_bad_input_exits_with_one_message_and_writes_nothing(arguments, message, tmp_path, capsys):
    assert main(["reproduce", *arguments, "--out", str(tmp_path / "out")]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and not (tmp_path / "out").exists()


def test_ctrl_c_stops_a_long_run(tmp_path):
    command = [*COMMAND, "reproduce", "acrobot", "--seeds", "500", "--out", tmp_path]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            while process.poll() is None and not (tmp_path / "acrobot").exists():
                time.sleep(0.1)
            time.sleep(8)
            process.send_signal(signal.SIGINT)
            errors = process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert process.returncode == 130 and "Traceback" not in errors
