"""Chooses the conda environment that a job's command would use here, and has it pinned.

The first of these that exists is taken:

1. The environment that the command names, activates, or takes its Python from.
2. The active environment, unless that is `base`.
3. The project's files for pixi or conda, unless the job has a Python of its own.
4. An active `base`, unless the project or the job has a Python of its own, and needs no program of `base`.
"""

import os
import shutil
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import msgspec

from harvester.client.dependencies import PROJECT_FILES, conda, declared
from harvester.client.dependencies.conda import conda_files, installed, pixi
from harvester.client.dependencies.conda.channels import Channels
from harvester.client.dependencies.conda.contents import Contents, own_subdir
from harvester.client.dependencies.conda.memo import Memo
from harvester.client.dependencies.conda.pinning import Pinner
from harvester.client.dependencies.conda.pixi_manifest import DEFAULT
from harvester.client.dependencies.usage import Submission, Usage
from harvester.errors import HarvesterError
from harvester.formatting.text import some_of
from harvester.formatting.units import count
from harvester.host.paths import is_conda_prefix, python_in
from harvester.host.terminal import notice
from harvester.model import CondaEnvironment, Environment

_PYTHON_LOCKS = tuple(name for name in PROJECT_FILES if "lock" in name)


class Source(NamedTuple):
    """Where a job's conda environment is read from."""

    path: Path
    """This is an installed environment, or a file that declares one."""
    pixi_environment: str = DEFAULT
    may_provide_python: bool = True
    """The job would run this environment's Python if it has one, and not a virtual environment's."""


def find(submission: Submission) -> Environment | None:
    """Returns the job's environment if conda has a part in it, and adds what must travel to the selection."""
    memo = Memo(submission.scratch / "conda")
    chooser = Chooser(submission, memo)
    source = chooser.choose()
    chooser.report_passed_over(source)
    if source is None:
        return None
    channels = Channels(memo)
    contents = _read(source, submission.selection.root, memo, channels)
    packages = Pinner(memo, channels).pin(contents.archives, submission.selection)
    shown = source.path if source.path.is_dir() else os.path.relpath(source.path)
    notice(f"{count(len(packages), 'conda package')}, as in {shown}")
    if contents.subdir != own_subdir():
        notice(
            f"they are for {contents.subdir} and not {own_subdir()}, so the job runs only on such machines"
        )

    provides_python = bool(contents.python) and source.may_provide_python
    if provides_python:
        from harvester.client.dependencies.conda import pip_packages

        environment = pip_packages.find(submission, contents, source.path)
    else:
        from harvester.client.dependencies import python_packages

        environment = python_packages.find(submission) or Environment()
    pinned = CondaEnvironment(
        contents.subdir,
        tuple(packages),
        provides_python,
        contents.prefix,
        {"CONDA_DEFAULT_ENV": _name_of(source, submission.usage), **contents.variables},
        contents.scripts,
    )
    try:  # Its limits are checked only when it is decoded.
        pinned = msgspec.convert(msgspec.to_builtins(pinned), CondaEnvironment)
    except ValueError as error:
        raise HarvesterError(f"the conda environment of {shown} cannot be pinned: {error}") from None
    return msgspec.structs.replace(environment, conda=pinned)


def _name_of(source: Source, usage: Usage) -> str:
    """Returns what scripts expect to find in CONDA_DEFAULT_ENV."""
    if source.path.is_dir():
        return "base" if installed.is_base(source.path) else source.path.name
    return usage.conda_environment or source.pixi_environment


def _read(source: Source, job_folder: Path, memo: Memo, channels: Channels) -> Contents:
    path = source.path
    if path.name in (*conda.PIXI_MANIFESTS, pixi.LOCK):
        return pixi.read(path, source.pixi_environment, job_folder, memo, channels)
    if path.is_dir():
        contents = installed.read(path, memo)
        workspace = conda.pixi_manifest_in(path.parents[2]) if path.match(".pixi/envs/*") else []
        return pixi.with_activation(contents, workspace[0], job_folder, channels) if workspace else contents
    if path.name in conda.CONDA_LOCKS:
        return conda_files.read_lock(path, memo)
    if path.name in conda.ENVIRONMENT_FILES:
        return conda_files.read_environment(path, memo, channels)
    return conda_files.read_list(path, memo, channels)


class Chooser:
    def __init__(self, submission: Submission, memo: Memo) -> None:
        self._memo = memo
        self._usage = submission.usage
        self._folder = submission.selection.root
        self._names_python = bool(submission.selection.interpreter)
        self._project = submission.project
        self._files = conda.project_files(self._folder)
        prefix = Path(os.environ.get("CONDA_PREFIX", ""))
        is_usable = prefix.is_absolute() and is_conda_prefix(prefix) and installed.records_in(prefix)
        self._active = prefix if is_usable else None

    def choose(self) -> Source | None:
        active = self._active
        if named := self._named():
            return named
        if active and not installed.is_base(active):
            return Source(active, may_provide_python=not self._has_own_python)
        if self._files and not self._has_own_python and not self._prefers_python_project:
            return Source(self._best_file())
        if not active:
            return None
        if not (self._has_own_python or self._python_project):
            return Source(active)
        of_base = (each for each in self._usage.conda_programs if each.is_relative_to(active))
        is_needed = not all(map(self._is_python_script, of_base))
        return Source(active, may_provide_python=False) if is_needed else None

    def _named(self) -> Source | None:
        usage = self._usage
        of_python = conda.prefix_of(usage.interpreter) if usage.interpreter else None
        may_provide_python = not (usage.interpreter or usage.is_uv_project) or bool(of_python)
        if usage.pixi_environment:
            manifests = [file for file in self._files if file.name in (*conda.PIXI_MANIFESTS, pixi.LOCK)]
            if not manifests:
                raise HarvesterError("the job uses `pixi run`, but no pixi.toml is in or above this folder")
            return Source(manifests[0], usage.pixi_environment, may_provide_python)
        if not (name := usage.conda_environment):
            return Source(of_python) if of_python else None
        if prefix := installed.named(name, self._folder):
            return Source(prefix, may_provide_python=may_provide_python)
        for file in (file for file in self._files if file.name in conda.ENVIRONMENT_FILES):
            if conda_files.environment_file(file, self._memo).name == name:
                return Source(self._best_file(), may_provide_python=may_provide_python)
        raise HarvesterError(
            f"the job uses the conda environment {name}, which this machine lacks; "
            f"create it, or describe it in an environment.yml with `name: {name}`"
        )

    def _best_file(self) -> Path:
        """conda-lock writes an explicit file for each platform, whose name tells which."""
        first = self._files[0]
        others = (file for file in self._files if file.suffix == first.suffix == ".lock")
        by_name = sorted(
            others, key=lambda file: (own_subdir() not in file.name, "linux-64" not in file.name)
        )
        return by_name[0] if by_name and first.name != pixi.LOCK else first

    @cached_property
    def _has_own_python(self) -> bool:
        """Tells whether the job names a Python or lists its packages, or a virtual environment is active."""
        script = self._usage.script
        if self._names_python or self._usage.is_uv_project or (script and declared.inline_metadata(script)):
            return True
        if not self._usage.interpreter:
            return False
        if self._usage.interpreter != str(python_in(Path(os.environ.get("VIRTUAL_ENV", "")))):
            return True
        # Of two active environments, the one that was activated last comes first on PATH.
        first = shutil.which("python")
        return not (first and self._active and conda.prefix_of(first) == self._active.resolve())

    @cached_property
    def _python_project(self) -> list[Path]:
        """Lists the project's virtual environment, and its files that declare Python packages."""
        found = [python_in(self._project / name).parents[1] for name in (".venv", "venv")]
        found = [each for each in found if (each / "pyvenv.cfg").exists()]
        is_conda_list = self._project / "requirements.txt" in self._files
        if not is_conda_list and (declaration := declared.find(self._project, None)):
            found.append(declaration.file)
        return found

    @property
    def _prefers_python_project(self) -> bool:
        """Whoever keeps a virtual environment or a Python tool's lock file runs Python from that."""
        is_kept = (each.is_dir() or each.name in _PYTHON_LOCKS for each in self._python_project)
        return self._usage.runs_python and self._files[0].name not in conda.PIXI_MANIFESTS and any(is_kept)

    @staticmethod
    def _is_python_script(program: Path) -> bool:
        with open(program, "rb") as file:
            first = file.readline(200)
        return program.name.startswith("python") or (first[:2] == b"#!" and b"python" in first)

    def report_passed_over(self, source: Source | None) -> None:
        """Names the files and environments that the user might have expected the job to get."""
        chosen = source.path if source else None
        others = [file for file in self._files if file != chosen]
        if chosen and chosen.match(".pixi/envs/*"):
            others = [file for file in others if file.name not in conda.PIXI_MANIFESTS]
        if chosen and chosen.is_file() and chosen.name not in conda.ENVIRONMENT_FILES:
            # A lock file stands for the file that it was made from, and for its fellows on other platforms.
            others = [
                file for file in others if file.suffix != ".lock" and not self._is_locked_in(file, chosen)
            ]
        names = [os.path.relpath(file) for file in others]
        if self._active and self._active != chosen and not installed.is_base(self._active):
            names.append(f"the active environment {self._active}")
        if names:
            notice(f"not used for this job: {some_of(names)}")

    @staticmethod
    def _is_locked_in(file: Path, lock: Path) -> bool:
        return file.name in conda.ENVIRONMENT_FILES and file.stat().st_mtime <= lock.stat().st_mtime + 2
