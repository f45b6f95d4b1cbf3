"""`scontrol` inside a job, which can list hosts, describe the job, and queue it again."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping

from harvester.sandbox.slurm import CPUS_VARIABLE, RESTART_FILE_VARIABLE, CommandError

_HOST = re.compile(r"(?:\[[^\]]*\]|[^,\s])+")
_RANGE = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9}))?")
_HOSTS_MAX = 1 << 16


def run(arguments: list[str], variables: Mapping[str, str]) -> None:
    words = [word for word in arguments if not word.startswith("-")]
    match [word.lower() for word in words[:2]] + words[2:]:
        case ["show", "hostname" | "hostnames", *lists]:
            for host in expand_hosts(",".join(lists) or variables.get("SLURM_JOB_NODELIST", "")):
                print(host)
        case ["show", "job" | "jobid", job] if is_this_job(job, variables):
            print(_description(variables))
        case ["requeue", job] if is_this_job(job, variables):
            _requeue(variables)
        case _:
            raise CommandError(
                "inside a job, only `show hostnames`, `show job $SLURM_JOB_ID` and "
                "`requeue $SLURM_JOB_ID` work"
            )


def is_this_job(name: str, variables: Mapping[str, str]) -> bool:
    in_array = f"{variables.get('SLURM_ARRAY_JOB_ID')}_{variables.get('SLURM_ARRAY_TASK_ID')}"
    return name in (variables.get("SLURM_JOB_ID"), in_array)


def expand_hosts(hosts: str) -> Iterator[str]:
    """Yields each name in a list such as `node[01-03,7],login`."""
    for host in _HOST.findall(hosts):
        pieces = re.split(r"\[([^\]]*)\]", host)
        choices = [_numbers(piece) if index % 2 else [piece] for index, piece in enumerate(pieces)]
        if math.prod(map(len, choices)) > _HOSTS_MAX:
            raise CommandError(f"Invalid hostlist: {host} has too many names")
        yield from map("".join, itertools.product(*choices))


def _numbers(ranges: str) -> list[str]:
    numbers: list[str] = []
    for text in ranges.split(","):
        found = _RANGE.fullmatch(text)
        span = range(int(found[1]), int(found[2] or found[1]) + 1) if found else range(0)
        if not (found and 0 < len(span) <= _HOSTS_MAX):
            raise CommandError(f"Invalid hostlist: cannot read the range {text!r}")
        numbers += (str(number).zfill(len(found[1])) for number in span)
    return numbers


def _description(variables: Mapping[str, str]) -> str:
    def slurm(name: str, default: str = "(null)") -> str:
        return variables.get(f"SLURM_{name}", default)

    lines = (
        f"JobId={slurm('JOB_ID')} JobName={slurm('JOB_NAME')}",
        "JobState=RUNNING Reason=None",
        f"Restarts={slurm('RESTART_COUNT', '0')} BatchFlag=1",
        f"Partition={slurm('JOB_PARTITION')}",
        f"NodeList={slurm('JOB_NODELIST')}",
        f"BatchHost={slurm('JOB_NODELIST')}",
        f"NumNodes=1 NumCPUs={variables[CPUS_VARIABLE]} NumTasks={slurm('NTASKS', '1')} "
        f"CPUs/Task={slurm('CPUS_PER_TASK', '1')}",
    )
    return "\n   ".join(lines) + "\n"


def _requeue(variables: Mapping[str, str]) -> None:
    if RESTART_FILE_VARIABLE not in variables:
        raise CommandError("Requested operation is presently disabled: this job cannot be requeued")
    open(variables[RESTART_FILE_VARIABLE], "a").close()
