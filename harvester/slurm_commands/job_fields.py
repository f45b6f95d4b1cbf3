"""Gives the values that squeue, sacct and scontrol write in the same way."""

from harvester.slurm_commands import values
from harvester.slurm_commands.records import JobState, Record

NULL = "(null)"
_SIGTERM = 15
_OUT_OF_MEMORY = 125
"""Slurm reports this in the place of a signal."""


def exit_code(record: Record, *, of_step: bool = False) -> str:
    """Writes `CODE:SIGNAL`. Where the pool has stopped a job, only its step shows the signal."""
    if record.state is JobState.OUT_OF_MEMORY:
        return f"0:{_OUT_OF_MEMORY}"
    if record.state in (JobState.CANCELLED, JobState.TIMEOUT):
        return f"0:{_SIGTERM if of_step else 0}"
    return f"{record.exit_code}:0"


def time_limit(record: Record, *, is_short: bool = False) -> str:
    if record.time_limit_s is None:
        return "UNLIMITED"
    return (values.short_duration if is_short else values.duration)(record.time_limit_s)


def expected_end(record: Record) -> float | None:
    if record.ended_at is None and record.started_at is not None and record.time_limit_s is not None:
        return record.started_at + record.time_limit_s
    return record.ended_at


def total_cpus(record: Record) -> int:
    return record.cpus * record.nodes


def resources(record: Record, unit: str | None = None) -> dict[str, object]:
    """Returns what Slurm calls the job's trackable resources, in the order of squeue and scontrol."""
    amounts = {
        "cpu": total_cpus(record),
        "mem": record.memory_bytes and values.size(record.memory_bytes * record.nodes, unit),
        "node": record.nodes,
        "billing": total_cpus(record),
        "gres/gpu": record.gpus * record.nodes,
    }
    return {name: amount for name, amount in amounts.items() if amount}


def resource_list(record: Record) -> str:
    return ",".join(f"{name}={amount}" for name, amount in resources(record).items())
