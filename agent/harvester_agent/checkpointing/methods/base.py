"""The interface that every checkpoint method implements."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import ClassVar, NamedTuple

from harvester.model import AttemptEnd, Capabilities, EndReason, JobSpec, Snapshot
from harvester_agent.processes.tree import exit_code


class JobExit(NamedTuple):
    """What is known when a job's main process has ended by itself."""

    status: int
    """This is its exit code, or minus the signal that killed it."""
    was_loading: bool = False
    """It had been started from a checkpoint, and had not yet said that it had its memory back."""
    was_asked_to_save: bool = False
    """It had been sent the signal on which it should save its own files."""
    raised: str = ""


class CheckpointMethod(ABC):
    """One way of saving and resuming a job. It keeps no state, so one instance serves every job.

    Every method saves the job's files. `Checkpointer` does that, and also stores any memory that a job
    writes.
    """

    name: ClassVar[str]
    """This is stored in each snapshot, so it never changes."""
    saves_memory: ClassVar[bool]
    """The runtime inside the job writes an image of its memory. Such a job can also be copied as it runs."""
    is_transparent: ClassVar[bool] = False
    """The job takes no part in saving itself."""
    is_run_by_init: ClassVar[bool] = False
    """The engine saves the job from outside its processes, at any instant, and holds it still meanwhile."""
    starts_among_inputs: ClassVar[bool] = True
    """To resume, a script runs its top or its imports again, which must find the files as they were."""
    starts_with_scratch: ClassVar[bool] = False
    """The saved /tmp and /dev/shm are put back before the start, and not when the job asks for its files."""

    @abstractmethod
    def signal_for(self, spec: JobSpec) -> str | None:
        """Returns the name of the signal that asks the job for a checkpoint, if it needs one."""

    def requirements(self, spec: JobSpec, snapshot: Snapshot) -> Capabilities:
        """Returns the capabilities that a machine needs in order to resume from a new snapshot."""
        return ()

    def resume_command(self, command: list[str], runtime: Path) -> list[str]:
        """Returns the command that resumes the job, given the one that started it."""
        return command

    def may_start_early(self, *, is_contained: bool) -> bool:
        """Says whether a resumed process may start while the job still runs elsewhere, to shorten a move.

        `is_contained` means that the process can affect nothing outside its own folders.
        """
        return False

    def has_saved_itself(self, exit_code: int) -> bool:
        """Says whether the job means by this exit code that its files now hold a checkpoint."""
        return False

    def explain_exit(self, spec: JobSpec, job_exit: JobExit) -> AttemptEnd:
        """Says how the attempt has ended, if the job has not saved itself."""
        return AttemptEnd(EndReason.EXIT, *exit_code(job_exit.status))
