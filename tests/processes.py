"""The `mqjax` command in a process of its own, for tests that stop it."""

import subprocess
import sys
import time
from contextlib import contextmanager

import pandas as pd

import mqjax as mq

# A shell's background jobs ignore SIGINT, and their children would inherit that.
_PROGRAM = """
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)
{setup}
import mqjax.__main__
"""


@contextmanager
def sweeping(settings, out, *flags, setup="", **options):
    values = (
        f"--{name}={','.join(map(str, v)) if isinstance(v, list) else v}"
        for name, v in settings.items()
    )
    command = [
        sys.executable,
        "-c",
        _PROGRAM.format(setup=setup),
        "sweep",
        *values,
        f"--out={out}",
        *flags,
    ]
    with subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, **options
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def ending(process):
    """The exit status and the last line on standard error."""
    errors = process.communicate(timeout=600)[1]
    assert "Traceback" not in errors, errors
    return process.returncode, errors.splitlines()[-1]


def wait_until(condition, process):
    deadline = time.monotonic() + 600
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline, "the moment never came"
        time.sleep(0.02)


def assert_same_results(out, expected):
    """To the last bit, apart from the clock."""
    first, second = (mq.load(folder).drop(columns="seconds") for folder in (out, expected))
    pd.testing.assert_frame_equal(first, second, check_exact=True)
    weights = mq.load_weights(expected)
    assert all((ours == weights[run]).all() for run, ours in mq.load_weights(out).items())
