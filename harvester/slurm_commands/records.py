"""Describes a job, or tasks of an array, in Slurm's terms. All listings of jobs are made from these."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from itertools import groupby

from harvester.errors import HarvesterError


class JobState(Enum):
    """A state by Slurm's name, whose value is the short form."""

    COMPLETING = "CG"
    PENDING = "PD"
    RUNNING = "R"
    COMPLETED = "CD"
    CANCELLED = "CA"
    FAILED = "F"
    TIMEOUT = "TO"
    OUT_OF_MEMORY = "OOM"

    @property
    def is_alive(self) -> bool:
        return self in (JobState.PENDING, JobState.RUNNING)

    @property
    def is_final(self) -> bool:
        return not self.is_alive and self is not JobState.COMPLETING


_STATES_THAT_NEVER_OCCUR = (
    "BOOT_FAIL BF CONFIGURING CF DEADLINE DL NODE_FAIL NF PREEMPTED PR RESV_DEL_HOLD RD REQUEUE_FED RF "
    "REQUEUE_HOLD RH REQUEUED RQ RESIZING RS REVOKED RV SIGNALING SI SPECIAL_EXIT SE STAGE_OUT SO STOPPED ST "
    "SUSPENDED S"
)


def read_states(words: Iterable[str]) -> frozenset[JobState]:
    """Reads states in either form. One of Slurm's that no job here can have matches nothing."""
    states: set[JobState] = set()
    for word in words:
        named = {state for state in JobState if word.upper() in (state.name, state.value, "ALL")}
        if not named and word.upper() not in _STATES_THAT_NEVER_OCCUR.split():
            known = ",".join(state.name for state in JobState)
            raise HarvesterError(f"Invalid job state specified: {word}; choose from {known}")
        states |= named
    return frozenset(states)


@dataclass(frozen=True, kw_only=True)
class Record:
    """One row of a listing: a plain job, one task of an array, or several of its tasks that wait."""

    number: int
    state: JobState
    name: str = ""
    user: str = ""
    partition: str = ""
    pool_id: str = ""
    """Harvester's own commands show this id."""
    tasks: tuple[int, ...] = ()
    """These are the indices of the array's tasks that the record stands for. A plain job has none."""
    task_number: int | None = None
    """An array's task has this number as a job of its own."""
    at_once: int = 0
    reason: str = "None"
    exit_code: int = 0
    submitted_at: float = 0.0
    started_at: float | None = None
    ended_at: float | None = None
    run_s: float = 0.0
    cpu_s: float = 0.0
    peak_memory_bytes: int | None = None
    time_limit_s: float | None = None
    nodes: int = 1
    cpus: int = 1
    """This, the memory and the GPUs are those of each node."""
    memory_bytes: int = 0
    gpus: int = 0
    machines: tuple[str, ...] = ()
    folder: str = ""
    stdout: str = ""
    """This and `stderr` are known only where the job was submitted."""
    stderr: str = ""
    details: Mapping[str, str] = field(default_factory=dict)
    """These are options that the pool only keeps, such as `account` and `comment`."""

    @property
    def is_range(self) -> bool:
        return len(self.tasks) > 1

    @property
    def id(self) -> str:
        if not self.tasks:
            return str(self.number)
        return f"{self.number}_[{self.task_text}]" if self.is_range else f"{self.number}_{self.task_text}"

    @property
    def raw_id(self) -> int:
        return self.number if self.task_number is None else self.task_number

    @property
    def task_text(self) -> str:
        if not self.tasks:
            return "N/A"
        limit = f"%{self.at_once}" if self.is_range and self.at_once else ""
        runs = (f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs_of(self.tasks))
        return ",".join(runs) + limit

    @property
    def node_list(self) -> str:
        return ",".join(self.machines)

    @property
    def has_started(self) -> bool:
        return self.started_at is not None and self.state is not JobState.PENDING

    def detail(self, name: str, default: str = "") -> str:
        return self.details.get(name) or default


def with_ranges(records: Iterable[Record]) -> list[Record]:
    """Joins the tasks of each array that wait into one record, as Slurm lists them."""
    joined = []
    for _, group in groupby(records, key=lambda record: record.number):
        waiting = []
        for record in group:
            if record.tasks and record.state is JobState.PENDING:
                waiting.append(record)
            else:
                joined.append(record)
        if len(waiting) == 1:
            joined += waiting
        elif waiting:
            tasks = tuple(sorted(task for record in waiting for task in record.tasks))
            joined.append(replace(waiting[0], tasks=tasks, task_number=None))
    return joined


def runs_of(numbers: Iterable[int]) -> Iterator[list[int]]:
    """Splits rising numbers into runs with no gap."""
    for _, group in groupby(enumerate(numbers), key=lambda pair: pair[1] - pair[0]):
        yield [number for _, number in group]
