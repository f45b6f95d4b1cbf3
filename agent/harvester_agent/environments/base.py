"""The interface that every provider of environments implements."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

from harvester.host.paths import python_in
from harvester.model import Environment
from harvester_agent.environments.cache import EnvironmentCache
from harvester_agent.environments.pythons import Python
from harvester_agent.environments.setup_commands import CommandResult, SetupRunner
from harvester_agent.isolation.sandbox import (
    OWN_FOLDERS,
    SYSTEM_PATH,
    Isolation,
    Mount,
    SandboxSpec,
    in_place,
    inherited_variables,
    scratch_variables,
)
from harvester_checkpoint.store.blobs import Blob

ENVIRONMENT = OWN_FOLDERS / "environment"
"""A guest that has a file system of its own sees its environment at this path on every machine."""
JOB_FOLDER = "<the job's folder>"
JOB_HOME = "<the job's home>"
"""In an environment's variables these stand for paths that differ from job to job."""


class SetupContext(NamedTuple):
    """What a provider has to work with for one attempt."""

    cache: EnvironmentCache
    isolation: Isolation
    setup_runner: SetupRunner
    scratch: Path
    """This folder is deleted with the attempt."""
    fetch_attachment: Callable[[str, Path], bool]
    """This writes one of the job's attachments to a file. It returns False if there is none of that name."""
    attachments: Mapping[str, Blob] = MappingProxyType({})
    """These name the content of each of the job's attachments."""

    def mount_of(self, built: Path) -> Mount:
        """Says where the guest will see a built environment."""
        return Mount(built, self.isolation.place(built, ENVIRONMENT), is_its_own=True)

    def run_in_sandbox(
        self,
        command: Sequence[str],
        work: Path,
        mounts: Sequence[Mount],
        variables: Mapping[str, str],
        *,
        has_network: bool,
    ) -> CommandResult:
        """Runs a step of a build as a guest, in the folder `work`. Its temporary files lie beside that."""
        (temporary := work.with_name("tmp")).mkdir(exist_ok=True)
        scratch = Mount(
            temporary, self.isolation.place(temporary, Path("/tmp")), writable=True, is_its_own=True
        )
        sandbox = SandboxSpec(
            [scratch, *mounts], Mount(work, work, writable=True, is_its_own=True), has_network
        )
        usual = inherited_variables(1) | {"PATH": SYSTEM_PATH} | scratch_variables(scratch.target)
        chosen = {**usual, **variables}
        self.scratch.chmod(0o701)
        return self.setup_runner.run(self.isolation.confine(sandbox, list(command), chosen))


class ProvidedEnvironment(NamedTuple):
    """What a job's sandbox must be given, so that the job finds its programs and packages.

    Paths that are text are as the guest sees them.
    """

    interpreter: str
    """A command that is a Python script, or starts with `python`, runs with this."""
    python_version: str | None
    """This is the interpreter's minor version, or None if it has to be asked."""
    host_python: Python | None = None
    """The environment rests on this Python of the machine's, which the guest must see too."""
    prefix: Mount | None = None
    """This is the environment's folder, if one was built."""
    path: tuple[str, ...] = ()
    """These folders come first on the guest's PATH."""
    variables: Mapping[str, str] = MappingProxyType({})
    """Activating the environment sets these. The user's `--env` overrides them."""
    image_root: Path | None = None
    """If the job runs in a container image, this folder becomes its root."""
    conda_prefix: Mount | None = None
    """This is the job's conda environment. It is `prefix` too, unless that is a virtual environment."""

    @property
    def mounts(self) -> list[Mount]:
        """Returns all that the guest must see of the environment."""
        folders = self.host_python.folders if self.host_python else ()
        return [*map(in_place, folders), *dict.fromkeys(filter(None, (self.prefix, self.conda_prefix)))]

    def for_job(self, folder: Path, home: Path) -> "ProvidedEnvironment":
        """Puts one job's own paths into the variables."""

        def filled(text: str) -> str:
            return text.replace(JOB_FOLDER, str(folder)).replace(JOB_HOME, str(home))

        variables = {name: filled(value) for name, value in self.variables.items()}
        return self._replace(path=tuple(map(filled, self.path)), variables=variables)

    @classmethod
    def of_python(cls, python: Python, prefix: Mount | None = None) -> "ProvidedEnvironment":
        """Describes one of the machine's Pythons, or a virtual environment that was built on it."""
        interpreter = str(python_in(prefix.target) if prefix else python.executable)
        variables = {"VIRTUAL_ENV": str(prefix.target)} if prefix else {}
        return cls(interpreter, python.version, python, prefix, (os.path.dirname(interpreter),), variables)


class EnvironmentProvider(ABC):
    """Turns the description that a submitter has pinned into an environment on this machine."""

    @abstractmethod
    def accepts(self, wanted: Environment | None) -> bool: ...

    @abstractmethod
    def provide(self, wanted: Environment | None) -> AbstractContextManager[ProvidedEnvironment]:
        """Builds the environment if need be, and keeps it for the length of the context.

        It raises `AttemptAborted` with ENVIRONMENT if the job is at fault, and with FAULT if the machine is.
        """
