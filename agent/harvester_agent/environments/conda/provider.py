"""Provides conda environments, on machines that need have no conda.

An environment is built in three steps, each a program at idle priority. The first downloads archives from the
agent's own source. The second unpacks and links them, and the third activates the result, both in a guest's
sandbox. The variables that activation gives are cached like the environment, so later jobs start nothing.
"""

import contextlib
import importlib.util
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path

import msgspec

from harvester.model import CondaEnvironment, CondaPackage, EndReason, Environment
from harvester_agent.environments import foreign_prefix
from harvester_agent.environments.base import (
    ENVIRONMENT,
    JOB_FOLDER,
    JOB_HOME,
    EnvironmentProvider,
    ProvidedEnvironment,
    SetupContext,
)
from harvester_agent.environments.conda import download, sandboxed
from harvester_agent.environments.pythons import OWN
from harvester_agent.environments.setup_commands import CommandResult
from harvester_agent.errors import AttemptAborted
from harvester_agent.isolation.sandbox import (
    OWN_FOLDERS,
    SYSTEM_PATH,
    LaunchCommand,
    Mount,
    in_place,
)
from harvester_checkpoint.store import disk

_BESIDE_PYTHON = OWN_FOLDERS / "conda"
"""A guest sees an environment that has no Python here, since its Python's may be at the usual path."""
_VARIABLES_FILE = "variables.json"

ProvidePython = Callable[[Environment], AbstractContextManager[ProvidedEnvironment]]


class CondaProvider(EnvironmentProvider):
    def __init__(self, context: SetupContext, provide_python: ProvidePython) -> None:
        """`provide_python` serves a job whose Python is not that of its conda environment."""
        self._context = context
        self._cache = context.cache
        self._isolation = context.isolation
        self._runner = context.setup_runner
        self._provide_python = provide_python

    def accepts(self, wanted: Environment | None) -> bool:
        return wanted is not None and wanted.conda is not None

    @contextlib.contextmanager
    def provide(self, wanted: Environment | None) -> Iterator[ProvidedEnvironment]:
        assert wanted is not None and wanted.conda is not None
        conda = wanted.conda
        with contextlib.ExitStack() as stack:
            preferred = ENVIRONMENT if conda.provides_python else _BESIDE_PYTHON
            prefix = stack.enter_context(self._installed(wanted, conda, preferred))
            path, variables = self._activated(conda, prefix)
            if conda.provides_python:
                python = str(_python_of(prefix))
                yield ProvidedEnvironment(
                    python, wanted.python, None, prefix, path, variables, conda_prefix=prefix
                )
                return
            other = stack.enter_context(self._provide_python(msgspec.structs.replace(wanted, conda=None)))
            yield other._replace(
                prefix=other.prefix or prefix,
                conda_prefix=prefix,
                path=(*other.path, *path) if wanted.python else (*path, *other.path),
                variables={**variables, **other.variables},
            )

    @contextlib.contextmanager
    def _installed(self, wanted: Environment, conda: CondaEnvironment, preferred: Path) -> Iterator[Mount]:
        def mount_of(folder: Path) -> Mount:
            return Mount(folder, self._isolation.place(folder, preferred), is_its_own=True)

        def build(folder: Path) -> None:
            self._build(wanted, conda, mount_of(folder))

        # The path that guests see is written into the files.
        seen_at = self._isolation.place(self._cache.folder, preferred)
        archives = sorted((package.file, package.sha256) for package in conda.packages)
        from_pip = wanted.package_identity if conda.provides_python else None
        with self._cache.pin(
            ("conda", str(seen_at), archives, from_pip), build, self._runner.check
        ) as folder:
            yield mount_of(folder)

    def _build(self, wanted: Environment, conda: CondaEnvironment, prefix: Mount) -> None:
        attached = self._context.scratch / "conda-archives"
        archives = self._fetch(conda.packages, attached)
        prefix.source.mkdir()
        writable = prefix._replace(writable=True)
        mounts = [writable, in_place(attached), in_place(self._cache.conda_downloads)]
        # Some link scripts download data, as Bioconductor's do.
        network = self._isolation.has_own_network
        self._run_sandboxed({"prefix": str(prefix.target), "archives": archives}, mounts, network=network)
        disk.remove(attached)
        if conda.provides_python and wanted.python:
            self._complete_python(wanted, prefix)
        self._take_back(prefix.source)

    def _complete_python(self, wanted: Environment, prefix: Mount) -> None:
        python = _python_of(prefix)
        if sys.platform != "win32":
            # Guests cannot write there, and would compile the modules on every start.
            modules = prefix.target / f"lib/python{wanted.python}"
            compiling = [str(python), "-I", "-S", "-m", "compileall", "-qq", str(modules)]
            self._confined(compiling, [prefix._replace(writable=True)], self._new_folder())
        if wanted.pins:
            # A source package may be built with the environment's compilers, which activation names.
            variables, _ = self._run_activation(prefix, {}, ())
            foreign_prefix.install_pins(self._context, wanted, prefix, python, variables)

    def _fetch(self, packages: Sequence[CondaPackage], attached: Path) -> dict[str, str]:
        """Returns the path of each package's archive, with the hash that it must have."""
        downloads = self._cache.conda_downloads
        for folder in (attached, downloads):
            folder.mkdir(exist_ok=True)
            folder.chmod(0o755)
        archives = {}
        missing = []
        for package in packages:
            archive = attached / package.file
            if self._context.fetch_attachment(package.attachment, archive):
                archive.chmod(0o644)
            elif package.folder:
                archive = download.place_of(package, downloads)
                missing.append(package)
            else:
                raise AttemptAborted(EndReason.BAD_INPUT, f"the conda package {package.file} was not sent")
            archives[str(archive)] = package.sha256
        if missing:
            self._download(missing)
        return archives

    def _download(self, packages: list[CondaPackage]) -> None:
        listing = self._context.scratch / "conda-downloads.json"
        listing.write_bytes(msgspec.json.encode(packages))
        arguments = [str(listing), str(self._cache.conda_downloads)]
        command = [str(OWN.executable), "-P", "-m", download.__name__, *arguments]
        variables = os.environ | {download.MIRROR_VARIABLE: self._cache.conda_mirror or ""}
        result = self._runner.run(LaunchCommand(command, variables, self._cache.folder))
        if result.code:
            by = EndReason.ENVIRONMENT if result.code == download.NO_SUCH_ARCHIVE else EndReason.FAULT
            raise AttemptAborted(by, f"its conda packages cannot be had: {_last_line(result)}")

    def _take_back(self, prefix: Path) -> None:
        """Makes what the guests' account has written the agent's, so that no guest can alter it."""
        if sys.platform == "win32":
            return
        owner = f"{os.getuid()}:{os.getgid()}"
        commands = (["chown", "-R", "-h", "-P", owner], ["chmod", "-R", "a+rX,u+w,go-w,ug-s"])
        for command in commands:
            start = LaunchCommand([*command, str(prefix)], {"PATH": SYSTEM_PATH}, self._cache.folder)
            if (result := self._runner.run(start)).code:
                raise AttemptAborted(EndReason.FAULT, f"it cannot keep an environment: {_last_line(result)}")

    def _activated(self, conda: CondaEnvironment, prefix: Mount) -> tuple[tuple[str, ...], dict[str, str]]:
        """Returns the folders that activation puts on PATH, and the other variables that it sets."""
        identity = ("activation", prefix.source.name, conda.variables, conda.scripts)
        with self._cache.pin(identity, partial(self._activate, conda, prefix), self._runner.check) as folder:
            variables = msgspec.json.decode((folder / _VARIABLES_FILE).read_bytes(), type=dict[str, str])
        if conda.prefix:
            target = str(prefix.target)
            variables = {name: value.replace(conda.prefix, target) for name, value in variables.items()}
        system = SYSTEM_PATH.split(os.pathsep)
        path = dict.fromkeys(variables.pop("PATH", "").split(os.pathsep))
        return tuple(folder for folder in path if folder and folder not in system), variables

    def _activate(self, conda: CondaEnvironment, prefix: Mount, folder: Path) -> None:
        variables, work = self._run_activation(prefix, conda.variables, conda.scripts)
        for place, marker in ((work / "home", JOB_HOME), (work, JOB_FOLDER)):
            variables = {name: value.replace(str(place), marker) for name, value in variables.items()}
        folder.mkdir()
        (folder / _VARIABLES_FILE).write_bytes(msgspec.json.encode(variables))

    def _run_activation(
        self, prefix: Mount, variables: Mapping[str, str], scripts: Sequence[str]
    ) -> tuple[dict[str, str], Path]:
        """Returns the variables that activation sets, and the folder in which it ran."""
        plan = {"prefix": str(prefix.target), "variables": variables, "scripts": scripts}
        result, work = self._run_sandboxed(plan, [prefix])
        try:
            return msgspec.json.decode(_last_line(result), type=dict[str, str]), work
        except ValueError:
            raise AttemptAborted(
                EndReason.ENVIRONMENT, "activating its conda environment sets over 64 KiB of variables"
            ) from None

    def _run_sandboxed(
        self, plan: Mapping[str, object], mounts: list[Mount], *, network: bool = False
    ) -> tuple[CommandResult, Path]:
        """Runs the program in `sandboxed.py`. It also returns the folder in which that ran."""
        found = importlib.util.find_spec("rattler")
        if found is None or found.origin is None:
            raise AttemptAborted(EndReason.FAULT, "it lacks py-rattler; install Harvester there again")
        rattler = Path(found.origin).parent
        work = self._new_folder()
        program = shutil.copy(sandboxed.__file__, work)
        (work / "plan.json").write_bytes(msgspec.json.encode({**plan, "libraries": str(rattler.parent)}))
        mounts = [*mounts, *map(in_place, (*OWN.folders, rattler))]
        command = [str(OWN.executable), "-I", "-S", str(program), "plan.json"]
        result = self._confined(command, mounts, work, network=network)
        if result.code == sandboxed.UNSUITABLE_MACHINE:
            raise AttemptAborted(EndReason.FAULT, _last_line(result))
        if result.code:
            by = EndReason.ENVIRONMENT if result.code == sandboxed.BAD_PACKAGE else EndReason.FAULT
            raise AttemptAborted(by, f"its conda environment cannot be built: {_last_line(result)}")
        return result, work

    def _new_folder(self) -> Path:
        work = Path(tempfile.mkdtemp(prefix="conda-", dir=self._context.scratch)) / "work"
        (work / "home").mkdir(parents=True)
        work.parent.chmod(0o701)
        return work

    def _confined(
        self, command: list[str], mounts: list[Mount], work: Path, *, network: bool = False
    ) -> CommandResult:
        variables = {"HOME": str(work / "home")}
        return self._context.run_in_sandbox(command, work, mounts, variables, has_network=network)


def _python_of(prefix: Mount) -> Path:
    return prefix.target / ("python.exe" if sys.platform == "win32" else "bin/python")


def _last_line(result: CommandResult) -> str:
    return result.output.strip().rpartition("\n")[2]
