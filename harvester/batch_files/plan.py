"""What a reader makes of a batch file, and the error with which it refuses one."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from harvester.errors import HarvesterError
from harvester.jobs.request import JobRequest
from harvester.model.task_setup import TaskSetup


@dataclass(frozen=True)
class Line:
    """A place in a batch file, for messages. A number of 0 stands for the command line or the whole file."""

    file: str
    number: int = 0

    def __str__(self) -> str:
        return f"{self.file}, line {self.number}" if self.number else self.file


class Refused(HarvesterError):
    """A line cannot be honoured. The message names the line, the cause and what to do instead."""

    def __init__(self, line: Line, problem: str) -> None:
        super().__init__(f"{line}: {problem}")


@dataclass(frozen=True, kw_only=True)
class JobPlan:
    """One job that a batch file asks for."""

    request: JobRequest
    """With several tasks, its sweep gives their numbers."""
    tasks: tuple[TaskSetup, ...]
    folder: Path | None = None
    """This folder travels whole. Without one, only the files that the tasks name do."""
    side_folders: tuple[Path, ...] = ()
    """These travel whole too, however far away they are. The tasks find and change them at these paths."""
    rewritten: Mapping[Path, bytes] = field(default_factory=dict)
    """The job finds these contents at these paths, as when a script has lost its CRLF. None comes back."""
    stand_ins: Mapping[str, str] = field(default_factory=dict)
    """The job finds each of these scripts on its PATH, under this name."""
    may_load_modules: bool = False
    """What a script runs after `module load` may come from the module, so no machine need have it."""
    notices: tuple[str, ...] = ()
    """Each names a line that was passed over, and is shown once."""
    listener: str = ""
    """This names code at the submitter that is told when each task starts and ends, as a user log needs."""
    listener_data: str = ""
    """Only that listener reads this."""
