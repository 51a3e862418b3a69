"""Array jobs: on submitit's local executor, and on Slurm where scripts/local_slurm.sh runs one."""

import os
import re
import shutil
import signal
import subprocess
import time

import numpy as np
import pytest
from processes import assert_same_results, ending, sweeping, wait_until

import mqjax as mq
from mqjax.sweeps.store import Store

pytestmark = pytest.mark.usefixtures("cluster_environment")

# Only when asked for: these tests must not queue jobs on a cluster that happens to be there.
REAL = bool(os.environ.get("MQJAX_TEST_SLURM")) and shutil.which("sbatch")
on_slurm = pytest.mark.skipif(not REAL, reason="set MQJAX_TEST_SLURM=1")
CLUSTERS = ["local", pytest.param("slurm", marks=on_slurm)]


@pytest.mark.parametrize("cluster", CLUSTERS)
@pytest.mark.slow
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


@pytest.mark.parametrize("cluster", CLUSTERS)
@pytest.mark.slow
def test_a_comparison_measures_tunes_and_trains_in_jobs(cluster, tmp_path):
    settings = {"problem": "bias", "learning_rate": [1e-5, 0.1], "tune": "learning_rate"}
    settings |= {"budget_seconds": 0.02, "name": "only", "seeds": 2}
    with sweeping(settings, tmp_path, "--slurm", f"--slurm-option=cluster={cluster}") as process:
        assert ending(process)[0] == 0
    assert list(tmp_path.glob("tuning/slurm/*_submitted.pkl"))
    assert len(list(tmp_path.glob("slurm/*_submitted.pkl"))) == 3  # the pace, and two seeds
    assert set(mq.load(tmp_path)["name"]) == {"only"} and not mq.plan(settings, tmp_path).tasks


LONG = {"problem": "bias", "depth": 3, "steps": 30_000_000, "seeds": 1}


def signal_task(process, folder, number):
    """Signal the one task that `process` submits, once it is training."""

    def started():
        logs = "".join(log.read_text() for log in folder.glob("slurm/*_log.out"))
        return re.search(r"Process (\d+): .* to train", logs)

    wait_until(started, process)
    os.kill(int(started()[1]), number)


@pytest.mark.parametrize("cluster", CLUSTERS)
@pytest.mark.slow
def test_a_task_that_runs_out_of_time_is_requeued(cluster, tmp_path):
    with sweeping(LONG, tmp_path, "--slurm", f"--slurm-option=cluster={cluster}") as process:
        signal_task(process, tmp_path, signal.SIGUSR2)
        assert ending(process)[0] == 0
    assert "Requeued job" in "".join(log.read_text() for log in tmp_path.glob("slurm/*_log.out"))
    mq.sweep(LONG, tmp_path / "unbroken")
    assert_same_results(tmp_path, tmp_path / "unbroken")


@pytest.mark.parametrize("cluster", CLUSTERS)
@pytest.mark.slow
def test_a_killed_task_is_reported(cluster, tmp_path):
    with sweeping(LONG, tmp_path, "--slurm", f"--slurm-option=cluster={cluster}") as process:
        signal_task(process, tmp_path, signal.SIGKILL)
        status, message = ending(process)
    assert status == 1 and "1 run unfinished" in message


ENDLESS = LONG | {"steps": 2_000_000_000}


def slurm(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


def logs(folder):
    return "".join(log.read_text() for log in folder.glob("slurm/*_log.*"))


def training(process, folder, start=1):
    """Wait for the task to start for the `start`-th time, and return its job and process."""
    wait_until(lambda: logs(folder).count("runs to train") >= start, process)
    time.sleep(1)  # for it to reach a chunk
    (job,) = folder.glob("slurm/*_submitted.pkl")
    return job.name.partition("_")[0], int(re.findall(r"Process (\d+):", logs(folder))[-1])


def saved_step(folder):
    return max((entry.about["step"] for entry in Store(folder).checkpoints.entries()), default=0)


def assert_resumes_until_cancelled(process, folder):
    job, _ = training(process, folder, start=2)
    step = saved_step(folder)
    slurm("scancel", job)
    status, message = ending(process)
    assert status == 1 and "1 run unfinished" in message
    assert 0 < step < saved_step(folder) and "Traceback" not in logs(folder)
    state = slurm("squeue", "-h", "--states=all", f"--jobs={job}", "--Format=State,RestartCnt")
    assert state.split() == ["CANCELLED", "1"]


@pytest.mark.slow
def test_a_task_checkpoints_on_sigterm(tmp_path):
    with sweeping(ENDLESS, tmp_path, "--slurm", "--slurm-option=cluster=local") as process:
        os.kill(training(process, tmp_path)[1], signal.SIGTERM)
        assert ending(process)[0] == 1
    assert saved_step(tmp_path) > 0 and "Requeued" not in logs(tmp_path)


@on_slurm
@pytest.mark.parametrize("option", ["slurm_use_srun=true", "slurm_use_srun=false"])
def test_a_task_outlives_its_time_limit(option, tmp_path):
    flags = "--slurm-option=slurm_time=00:01:00", f"--slurm-option={option}"
    with sweeping(ENDLESS, tmp_path, "--slurm", *flags) as process:
        assert_resumes_until_cancelled(process, tmp_path)


@on_slurm
@pytest.mark.parametrize("partition", ["local", "grace", "cancel", "cancel-grace"])
def test_a_pre_empted_task_checkpoints_and_comes_back(partition, tmp_path):
    flag = f"--slurm-option=slurm_partition={partition}"
    with sweeping(ENDLESS, tmp_path, "--slurm", flag) as process:
        training(process, tmp_path)
        slurm("sbatch", "--partition=urgent", "--exclusive", "--output=/dev/null", "--wrap=true")
        assert_resumes_until_cancelled(process, tmp_path)


@on_slurm
def test_options_reach_the_task_whatever_the_environment(tmp_path):
    misleading = """
        SQUEUE_PARTITION=urgent SQUEUE_STATES=suspended SQUEUE_NAMES=other SQUEUE_FORMAT2=name
        SBATCH_PARTITION=nowhere SBATCH_TIMELIMIT=99 SBATCH_MEM_PER_CPU=1 SBATCH_ARRAY_INX=5-9
        SBATCH_EXPORT=NONE SBATCH_OUTPUT=/nowhere/log SBATCH_WAIT=1 SBATCH_NO_REQUEUE=1
        SLURM_EXPORT_ENV=NONE SLURM_ARRAY_JOB_ID=1 SLURM_ARRAY_TASK_ID=3 SLURM_NTASKS=9
        SLURM_MEM_PER_CPU=1 SLURM_CPU_BIND=mask_cpu:0x100000 SRUN_CPUS_PER_TASK=999
    """
    options = [
        "slurm_partition=hidden",
        "slurm_time=0-00:20",
        "mem_gb=1.5",
        "slurm_exclusive=true",
        "slurm_setup=export GREETING='hello, world'",
        "slurm_setup=echo $GREETING; scontrol show job $SLURM_JOB_ID",
        "slurm_srun_args=--label --cpu-bind=none",
        "slurm_additional_parameters=nice = 7",
    ]
    variables = os.environ | dict(pair.split("=") for pair in misleading.split())
    flags = "--slurm", *(f"--slurm-option={option}" for option in options)
    with sweeping(LONG | {"steps": 500}, tmp_path, *flags, env=variables) as process:
        assert ending(process)[0] == 0
    shown = "Partition=hidden TimeLimit=00:20:00 MinMemoryNode=1.50G OverSubscribe=NO Nice=7"
    assert {*shown.split(), "Requeue=1"} <= set(logs(tmp_path).split())
    assert "hello, world" in logs(tmp_path) and "0: Process" in logs(tmp_path)


@on_slurm
@pytest.mark.parametrize(
    ("option", "budget"),
    [("mem_gb=1.5", "384 MiB"), ("slurm_mem=1G", "256 MiB"), ("slurm_mem_per_cpu=600", "300 MiB")],
)
def test_a_task_keeps_to_half_of_the_jobs_memory(option, budget, tmp_path):
    large = {"problem": "acrobot", "steps": 10**8, "buffer_size": 10**8, "seeds": 1}
    flags = f"--slurm-option={option}", "--slurm-option=cpus_per_task=2"
    with sweeping(large, tmp_path, "--slurm", *flags) as process:
        assert ending(process)[0] == 1
    assert f"each of the 2 in flight may have {budget}" in logs(tmp_path)
