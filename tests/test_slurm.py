"""Array jobs: on submitit's local executor, and on Slurm where scripts/local_slurm.sh runs one."""

import os
import re
import shutil
import signal

import numpy as np
import pytest
from processes import assert_same_results, ending, sweeping, wait_until

import mqjax as mq

pytestmark = pytest.mark.usefixtures("cluster_environment")

# Only when asked for: these tests must not queue jobs on a cluster that happens to be there.
REAL = bool(os.environ.get("MQJAX_TEST_SLURM")) and shutil.which("sbatch")
CLUSTERS = [
    "local",
    pytest.param("slurm", marks=pytest.mark.skipif(not REAL, reason="set MQJAX_TEST_SLURM=1")),
]


@pytest.mark.parametrize("cluster", CLUSTERS)
def test_an_array_of_at_most_max_jobs_finishes_the_sweep(cluster, tmp_path):
    settings = {"problem": "bias", "depth": [1, 2], "steps": 500, "seeds": 7}
    mq.sweep(settings | {"seeds": 1}, tmp_path)
    for _ in range(2):  # the second time, there is nothing to submit
        with sweeping(
            settings, tmp_path, "--slurm", "--max-jobs=3", f"--slurm-option=cluster={cluster}"
        ) as process:
            assert ending(process)[0] == 0
        assert len(list(tmp_path.glob("slurm/*_submitted.pkl"))) == 3
    np.testing.assert_allclose(
        mq.load(tmp_path)["q_error"], mq.sweep(settings)["q_error"], rtol=1e-5
    )


LONG = {"problem": "bias", "depth": 3, "steps": 30_000_000, "seeds": 1}


def signal_task(process, folder, number):
    """Signal the one task that `process` submits, once it is training."""

    def started():
        logs = "".join(log.read_text() for log in folder.glob("slurm/*_log.out"))
        return re.search(r"Process (\d+): .* to train", logs)

    wait_until(started, process)
    os.kill(int(started()[1]), number)


@pytest.mark.parametrize("cluster", CLUSTERS)
def test_a_task_that_runs_out_of_time_is_requeued(cluster, tmp_path):
    with sweeping(LONG, tmp_path, "--slurm", f"--slurm-option=cluster={cluster}") as process:
        signal_task(process, tmp_path, signal.SIGUSR2)
        assert ending(process)[0] == 0
    assert "Requeued job" in "".join(log.read_text() for log in tmp_path.glob("slurm/*_log.out"))
    mq.sweep(LONG, tmp_path / "unbroken")
    assert_same_results(tmp_path, tmp_path / "unbroken")


@pytest.mark.parametrize("cluster", CLUSTERS)
def test_a_killed_task_is_reported(cluster, tmp_path):
    with sweeping(LONG, tmp_path, "--slurm", f"--slurm-option=cluster={cluster}") as process:
        signal_task(process, tmp_path, signal.SIGKILL)
        status, message = ending(process)
    assert status == 1 and "1 run unfinished" in message
