"""Times the coordinator's answers to listings in a large pool. Its loop does nothing else meanwhile."""

import time
from collections.abc import Callable
from statistics import median

from cores.factories import coordinator
from harvester.model import Availability, JobSpec, MachineInfo, State
from harvester.protocol import codec, messages
from harvester_checkpoint.store.blobs import Blob
from harvester_coordinator.core import events
from harvester_coordinator.core.state.records import Job, Task

JOBS = 100_000
MACHINES = 1000
_USERS = 20
_QUEUED = 2000


def answer_times_ms() -> dict[str, float]:
    """Returns how long each answer takes to make and encode, for the admin, who sees the most."""
    core = coordinator([record for number in range(1, JOBS + 1) for record in _records_of_job(number)])
    for number in range(MACHINES):
        machine = MachineInfo(f"desk-{number}", 8, 16 << 30, "linux", "x86_64", "3.11")
        report = messages.Report("b007b007", 1, machine, Availability.OWNER, "in use", 0, 0)
        core.handle(events.Reported(f"{number:064x}", report, "127.0.0.1"), 0)
    views = core.views

    def time_ms(answer: Callable[[], messages.Reply]) -> float:
        core.handle(events.Tick(JOBS), 0)  # No answer may profit from the one before.
        began = time.perf_counter()
        codec.encode(1, answer())
        return 1000 * (time.perf_counter() - began)

    answers: dict[str, Callable[[], messages.Reply]] = {
        "the newest jobs": lambda: views.job_page(None, messages.ListJobs()),
        "jobs by state and time": lambda: views.job_page(None, messages.ListJobs((State.DONE,), None, 3600)),
        "the matches of a search": lambda: views.job_page(None, messages.ListJobs(search="train 00042.csv")),
        "the overview": lambda: messages.Overview(views.overview(None)),
        "the machines": lambda: messages.Machines(views.machine_views()),
    }
    return {what: median(time_ms(answer) for _ in range(5)) for what, answer in answers.items()}


def _records_of_job(number: int) -> tuple[Job, Task]:
    """The newest jobs wait, and half of those ask for more memory than any machine has."""
    is_queued = number > JOBS - _QUEUED
    command = ("python", "train.py", "--data", f"samples/{number:05}.csv")
    memory_bytes = 64 << 30 if is_queued and number % 2 else 1 << 30
    spec = JobSpec(command, Blob(0, ()), name=" ".join(command), memory_bytes=memory_bytes)
    user = f"user-{number % _USERS}"
    job = Job(f"{number:08x}", number, user, user, f"{number:08x}", spec, submitted_at=number)
    job.finished_at = None if is_queued else 0.0
    return job, Task(job.id, 0, outcome=None if is_queued else State.DONE)
