"""What decides when a job starts, which signals it gets, and when it starts again."""

from enum import StrEnum
from typing import Annotated

from msgspec import Meta, Struct

from harvester.errors import RequestError
from harvester.model.fields import Amount, Seconds, ShortText

RESTART_FILE_VARIABLE = "HARVESTER_RESTART_FILE"
"""A job with `may_ask_to_restart` asks by creating the file that this variable names.

It is then stopped as a cancelled job is, unless it exits first. Whatever its exit code, it is queued again,
and starts among the files that it left, with a fresh time limit.
"""
RESTARTS_VARIABLE = "HARVESTER_RESTARTS"
"""This counts the times that a task has asked to start again. It is not set until the task has asked once."""

RESTARTS_MAX = 5000
"""A task that has started again this often, by its exit code or by asking, is given up."""

SignalName = Annotated[str, Meta(pattern=r"\ASIG[A-Z0-9]{2,12}\Z")]
"""A signal goes by its name, such as `SIGUSR1`, since its number differs between systems."""
_SENDABLE = (
    "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM CHLD URG XCPU XFSZ VTALRM "
    "PROF WINCH IO SYS"
)
"""The signals that stop and continue a process are missing, since the agent freezes guests with those."""


class Restart(StrEnum):
    """Says why a task that has ended is to run again among the files that it left."""

    BY_EXIT_CODE = "by_exit_code"
    """It has exited with its `restart_code`. It keeps its machine, and its time limit runs on."""
    ASKED = "asked"
    """It has created its restart file. It is queued again, with a fresh time limit."""


class Milestone(StrEnum):
    """Says what must have become of a parent job before its child starts."""

    STARTED = "started"
    """The parent has started, or has ended without starting. An array has when all of its tasks have."""
    ENDED = "ended"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    """The parent has failed or was cancelled."""
    SAME_TASK_SUCCEEDED = "same_task_succeeded"
    """Both are arrays. Once the parent has ended, each task runs unless the parent's of that label failed."""


class Condition(Struct, frozen=True, omit_defaults=True):
    """Something that a job waits for. The job starts among the files of the parents that have ended."""

    job: ShortText
    """This is the parent's id or number. An array's numbers after the first stand for its tasks, in order."""
    milestone: Milestone = Milestone.SUCCEEDED
    task: Amount | None = None
    """If this is set, only the array's task with this label counts."""
    delay_s: Seconds = 0.0
    """The condition is met this long after the milestone."""


class SignalTarget(StrEnum):
    """Says which of a task's processes get a signal. Each gets it once, straight from the agent."""

    MAIN = "main"
    """Only the process that the job's command started gets it."""
    STEPS = "steps"
    """Every process outside the main process's process group gets it.

    So a launcher that starts each task in a new group has its tasks and their children signalled. The
    launcher itself is not, and nor are the script that called it and that script's other commands.
    """
    ALL = "all"


class Signal(Struct, frozen=True):
    """A signal for a running task. A frozen task gets it when it runs again."""

    name: SignalName
    target: SignalTarget = SignalTarget.ALL

    def check(self) -> None:
        if self.name.removeprefix("SIG") not in _SENDABLE.split():
            raise RequestError(
                f"a job cannot be sent {self.name}; choose another, such as SIGUSR1, "
                "or stop the job with `harvester hold`"
            )


class TimeWarning(Struct, frozen=True):
    """A signal that each task gets once, when this much is left of its time limit, however it has moved.

    If the whole limit is no longer than that, the task first has a few seconds in which to set its handler.
    """

    signal: Signal
    before_s: Seconds
