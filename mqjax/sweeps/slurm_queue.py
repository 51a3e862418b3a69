"""What Slurm's queue says about jobs. Unlike its accounting, every cluster has one."""

import os
import subprocess


def reasons(clusters: str | None) -> dict[str, str]:
    """The user's tasks that have not ended, each with the reason why it waits, or "None"."""
    where = [f"--clusters={clusters}"] if clusters else []
    lines = _squeue("--me", "--format=%i %r", *where, seconds=120).splitlines()
    return {task: reason for task, _, reason in (line.strip().partition(" ") for line in lines)}


def needs_requeue(task: str) -> bool:
    """Whether this task's SIGTERM is a pre-emption or a time-out that Slurm has not requeued.

    `scancel` sends the same signal, and then the job has to stay ended.
    """
    fields = "--Format=PreemptTime:|,RestartCnt:|,Reason:"
    answer = _squeue(f"--jobs={task}", "--states=all", fields, seconds=10)
    preempted_at, restarts, reason = answer.splitlines()[-1].strip().split("|")
    is_requeued = int(restarts) > int(os.getenv("SLURM_RESTART_COUNT", "0"))
    return not is_requeued and (preempted_at != "N/A" or reason == "TimeLimit")


def _squeue(*flags: str, seconds: float) -> str:
    # The user's SQUEUE_ variables would filter the answer, as would hidden partitions.
    plain = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    command = ["squeue", "--all", "--array", "--noheader", *flags]
    try:
        return subprocess.run(
            command, capture_output=True, text=True, env=plain, timeout=seconds, check=True
        ).stdout
    except subprocess.CalledProcessError as error:
        raise OSError(" ".join(error.stderr.split()) or str(error)) from None
    except subprocess.TimeoutExpired as error:
        raise OSError(str(error)) from None
