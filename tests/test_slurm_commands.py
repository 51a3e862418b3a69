"""What sbatch is told and what is made of squeue's answers, with scripts in place of both."""

import logging
import os
import shlex

import pytest
import submitit

from mqjax._xla import devices
from mqjax.cli import main
from mqjax.sweeps import slurm, slurm_queue

pytestmark = pytest.mark.usefixtures("cluster_environment")


@pytest.fixture
def command(tmp_path, monkeypatch):
    def define(name, script):
        (tmp_path / name).write_text(f"#!/bin/sh\ncd {shlex.quote(str(tmp_path))}\n{script}\n")
        (tmp_path / name).chmod(0o755)

    define("srun", "")
    define("squeue", 'echo "$@" > asked')
    define("sbatch", 'cp "$1" script; env > variables; echo Submitted batch job 7')
    for name in [name for name in os.environ if name.startswith(("SLURM_", "SBATCH_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(slurm, "_SLOWEST_POLL_SECONDS", 0)
    return define


@pytest.fixture
def submit(command, tmp_path):
    """Sweeps with these options, and returns the exit status and the lines of the script."""

    def run(*options, problem="bias"):
        flags = (f"--slurm-option={option}" for option in options)
        status = main(
            ["sweep", f"--problem={problem}", "--seeds=1", f"--out={tmp_path}", "--slurm", *flags]
        )
        script = tmp_path / "script"
        return status, script.read_text().splitlines() if script.exists() else []

    return run


@pytest.mark.parametrize(
    ("option", "minutes"),
    [
        ("slurm_time=90", 90),
        ("slurm_time=90:01", 91),
        ("slurm_time=02:00:00", 120),
        ("slurm_time=1-12", 2160),
        ("slurm_time=1-00:30", 1470),
        ("slurm_time=2-01:02:03", 2943),
        ("slurm_time=UNLIMITED", 0),
        ("time=1:30:00", 90),
        ("timeout_min=2.5", 3),
        ("slurm_timeout_min=1e2", 100),
        ("slurm_additional_parameters=time = 02:00:00", 120),
    ],
)
def test_a_time_limit_is_in_minutes_for_slurm_and_for_the_task(option, minutes, submit, tmp_path):
    assert [line for line in submit(option)[1] if "--time" in line] == [f"#SBATCH --time={minutes}"]
    task = submitit.helpers.DelayedSubmission.load(tmp_path / "slurm/7_submitted.pkl")
    assert task._timeout_min == minutes


def test_options_of_every_type_reach_the_script(submit):
    _, script = submit(
        "slurm_setup=module load cuda",
        'slurm_setup=["cd /tmp", "echo a,b"]',
        "slurm_setup=[ -f x ] && . x",
        "slurm_srun_args=--cpu-bind=none --label",
        'slurm_srun_args=["--comment=a b"]',
        'slurm_additional_parameters={nice = 5, mail-type = "END"}',
        "slurm_additional_parameters=begin = 2030-01-02T03:04:05, hold = true, contiguous = false",
        "slurm_exclusive=true",
        "mem_gb=1.5",
        "slurm_account=007",
        "slurm_gpus_per_node=a100:2",
        "name=12",
        "slurm_python=singularity exec image python",
    )
    flags = "nice=5 mail-type=END begin=2030-01-02T03:04:05 hold exclusive mem=1536MB account=007"
    flags += " gpus-per-node=a100:2 job-name=12 requeue time=60 signal=USR2@90 cpus-per-task=1"
    assert {f"#SBATCH --{flag}" for flag in flags.split()} <= set(script)
    assert "\nmodule load cuda\ncd /tmp\necho a,b\n[ -f x ] && . x\n" in "\n".join(script)
    assert "--cpu-bind=none --label '--comment=a b' singularity exec image python" in script[-1]
    assert "contiguous" not in str(script)


@pytest.mark.parametrize(
    ("options", "absent"),
    [
        (["slurm_exclusive=False"], "--exclusive"),
        (["slurm_use_srun=false"], "srun --"),
        (["slurm_cpus_per_gpu=4", "slurm_gpus_per_task=1"], "--cpus-per-task"),
        (["slurm_additional_parameters=no-requeue = true"], "--requeue"),
        (["timeout_min=1"], "USR2@90"),
    ],
)
def test_a_default_gives_way(options, absent, submit):
    _, script = submit(*options)
    assert script and absent not in str(script)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["slurm_time=2h"], "slurm_time='2h' is not a time limit"),
        (["mem_gb=8G"], "mem_gb='8G' is not a number"),
        (["cpus_per_task=1.5"], "not a whole number"),
        (["slurm_use_srun=maybe"], "Use true or false"),
        (["slurm_srun_args=[--label]"], "not a list"),
        (["slurm_additional_parameters=qos = high"], "with quotes around text"),
        (["slurm_qos=a", "qos=b"], "slurm_qos is given twice: 'a' and 'b'"),
        (["slurm_additional_parameters=nice = 1", "slurm_additional_parameters=nice = 2"], "twice"),
        (["slurm_partitoin=gpu"], "partitoin"),
    ],
)
def test_a_bad_option_submits_nothing(options, message, submit, capsys):
    assert submit(*options) == (2, []) and message in capsys.readouterr().err


def test_sbatch_sees_the_sites_variables_but_none_that_overrule(submit, tmp_path, monkeypatch):
    kept = {"SBATCH_ACCOUNT": "lab", "SBATCH_CLUSTERS": "far", "SLURM_CONF": "here"}
    hidden = "SBATCH_PARTITION SBATCH_MEM_PER_CPU SBATCH_EXPORT SBATCH_ARRAY_INX SBATCH_TIMELIMIT"
    hidden += " SBATCH_QOS SLURM_ARRAY_JOB_ID SLURM_MEM_PER_NODE SLURM_NTASKS SRUN_EXPORT_ENV"
    variables = kept | dict.fromkeys(hidden.split(), "99999")
    for item in variables.items():
        monkeypatch.setenv(*item)
    _, script = submit("slurm_partition=gpu", "mem_gb=2", 'slurm_additional_parameters=qos = "low"')
    lines = (tmp_path / "variables").read_text().splitlines()
    assert dict(line.split("=") for line in lines if line.partition("=")[0] in variables) == kept
    assert variables.items() <= os.environ.items()
    assert "#SBATCH --time=99999" in script  # the variable yields to an option, but not a default
    assert "--clusters=far" in (tmp_path / "asked").read_text()


def test_the_login_nodes_memory_limits_no_task(submit, monkeypatch):
    monkeypatch.setattr(devices, "_memory_limits", lambda: [2**20])
    assert submit(problem="acrobot")[1]


def wait_for(*tasks):
    ended = []
    slurm.wait([submitit.SlurmJob("logs", task) for task in tasks], ended.append)
    return ended


def test_waiting_sees_every_task_and_outlasts_a_restart(command, monkeypatch, caplog):
    monkeypatch.setenv("SQUEUE_STATES", "running")
    command(
        "squeue",
        """echo >> calls
        case "$SQUEUE_STATES $*" in " "*--all*) ;; *) exit 0 ;; esac
        case $(($(wc -l < calls))) in
            1|2) printf '7_0 None\\n7_1 PartitionTimeLimit\\n' ;;
            10) printf '7_1 Priority\\n17_0 None\\n' ;;
            18) ;;
            *) exit 1 ;;
        esac""",
    )
    with caplog.at_level(logging.WARNING):
        assert wait_for("7_0", "7_1") == [0, 0, 1, 1]
    assert caplog.messages == ["Slurm is holding tasks back: PartitionTimeLimit"]


def test_a_failing_squeue_ends_the_wait(command):
    command("squeue", "echo Unable to contact slurm controller >&2; exit 1")
    with pytest.raises(OSError, match=r"Unable to contact slurm controller.*The job goes on"):
        wait_for("7")


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("N/A|1|None", False),  # scancel
        ("2030-01-02T03:04:05|1|None", True),
        ("2030-01-02T03:04:05|2|None", False),  # Slurm has requeued it
        ("N/A|1|TimeLimit", True),
    ],
)
def test_sigterm_requeues_only_what_slurm_took_away(answer, expected, command, monkeypatch):
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    command("squeue", f"echo '{answer}'")
    assert slurm_queue.needs_requeue("7_0") is expected
