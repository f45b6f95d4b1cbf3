"""How one task starts, where that is more than a command in the job's folder."""

from typing import Annotated

from msgspec import Meta, Struct


class Scratch(Struct, frozen=True, omit_defaults=True):
    """An empty folder in which a task runs. Only the listed files go in, and only its outputs come out."""

    inputs: tuple[tuple[str, str], ...] = ()
    """Each pair is the path of a file or folder, and the name that its copy has in the scratch folder.

    A name may lead through folders. With an empty name, a folder's contents land at the top.
    """
    executable: str = ""
    """The input with this name is marked executable."""
    outputs: tuple[str, ...] | None = None
    """These must exist when the task ends. None stands for every new or changed file at the top.

    Each lands under the last part of its name. For a name that ends in a slash, the folder's contents do.
    """
    remaps: tuple[tuple[str, str], ...] = ()
    """Each pair is an output's name and the path that it goes to. Other outputs go to the task's folder."""
    variables: tuple[str, ...] = ()
    """These variables are set to the path of the scratch folder."""
    only_on_success: bool = False
    """A task that fails leaves no outputs, so they cannot replace those of an earlier run."""


class TaskSetup(Struct, frozen=True, omit_defaults=True):
    """One task's own command, variables and files.

    A reader of batch files gives every path as an absolute one on the submitter's machine. In a submitted
    job, paths start from the job's root instead. Only a log may stay absolute, which means that it is no
    file of the job, and that the submitter alone writes it from the task's output.
    """

    command: Annotated[tuple[str, ...], Meta(min_length=1)]
    variables: dict[str, str] = {}
    """These are added to the variables that all of the job's tasks share."""
    folder: str = ""
    """The task starts here, unless it has a scratch folder."""
    stdin: str = ""
    stdout: str = ""
    stderr: str = ""
    """These are the files of the task's streams. If the last two are one file, all goes to stdout."""
    appends: bool = False
    """Output is added to what those files already hold."""
    scratch: Scratch | None = None

    @property
    def joins_streams(self) -> bool:
        return bool(self.stdout) and self.stdout == self.stderr
