"""Pins a job's Python packages, and adds what must travel of them to its files.

Every answer is remembered. The code that works one out is imported only when there is none yet.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from harvester.client import credentials
from harvester.client.dependencies import imports, interpreters, pool_sources, remembered
from harvester.client.dependencies.local import LocalPackages
from harvester.client.dependencies.remembered import Evidence, PinnedPackages
from harvester.client.dependencies.usage import Submission
from harvester.client.input_files import InputSelection
from harvester.errors import HarvesterError
from harvester.host.terminal import notice
from harvester.membership.member import MemberFolder
from harvester.model import IMPORT_FOLDERS_MAX, Environment

if TYPE_CHECKING:
    from harvester.client.dependencies.choosing import PackageChooser


def find(submission: Submission) -> Environment | None:
    """Returns the job's environment: what its script or project declares, and what it would use here.

    A command that runs no Python gets one only if it is declared, or a virtual environment is in use.
    """
    selection, project, scratch, usage = submission
    used = imports.of_command(selection.root, usage.script, usage.python_command)
    modules = sorted({*used.third_party, *usage.modules})
    pythons = interpreters.candidates(usage.interpreter, project)
    question = (
        *(project, modules, [python.identity for python in pythons], _script_block(usage.script)),
        *(usage.runs_python, usage.interpreter, usage.extras, usage.requirements),
    )
    pinned = _pin(
        selection, scratch, question, lambda chooser: chooser.for_command(submission, pythons, modules)
    )
    return _send(selection, pinned, used.on_python_path) if pinned.environment else None


def pin_interpreter(
    selection: InputSelection, scratch: Path, executable: str, used: imports.Imports
) -> Environment:
    """Pins the installed packages of one Python, whatever the project declares."""
    python = interpreters.Interpreter(executable)
    modules = sorted(used.third_party)
    question = (python.identity, modules)
    pinned = _pin(selection, scratch, question, lambda chooser: chooser.for_interpreter(python, modules))
    return _send(selection, pinned, used.on_python_path)


def pin_requirements(
    submission: Submission,
    lines: Sequence[str],
    python: str,
    file: Path,
    provided: Mapping[str, str] | None = None,
    *,
    may_replace: bool = False,
) -> Environment:
    """Resolves lines of a requirements file for a minor version of Python, such as "3.12".

    The lines stand in `file`, such as an `environment.yml`: errors name it, and relative paths start from its
    folder. They may hold pip's options, such as `-r`, `-e`, `--extra-index-url` and `--hash`.

    `provided` gives the versions of the packages that the job gets in some other way, such as from conda, by
    their names on the package index. They count as installed, so neither they nor what they require is
    pinned. If the lines need another version of one, that is an error, or with `may_replace` it is pinned.

    The result has `python`, `pins`, `paths`, `hashes`, `contents` and `wheels`, to which the caller adds its
    own fields with `msgspec.structs.replace`. Call only one of this module's functions for a job, and include
    `usage.requirements` among the lines.
    """
    versions = dict(sorted((provided or {}).items()))

    def work_out(chooser: "PackageChooser") -> PinnedPackages:
        return chooser.for_lines(lines, python, file, versions, may_replace=may_replace)

    question = (tuple(lines), python, file, versions, may_replace)
    pinned = _pin(submission.selection, submission.scratch, question, work_out)
    return _send(submission.selection, pinned, _on_python_path(submission))


def pin_lock(
    submission: Submission,
    lock: Path,
    python: str,
    origin: Path,
    index_options: Sequence[str],
    provided: Mapping[str, str],
) -> Environment:
    """Pins all of a `pylock.toml` that was made from the file `origin`, which errors name.

    `index_options` are lines of a requirements file, from which logins are taken. `usage.requirements` are
    resolved to fit both the lock and what is `provided`. The result is like that of `pin_requirements`.
    """
    requirements = submission.usage.requirements

    def work_out(chooser: "PackageChooser") -> PinnedPackages:
        return chooser.for_lock(lock, python, origin, index_options, provided, requirements)

    question = (lock, python, index_options, provided, requirements)
    pinned = _pin(submission.selection, submission.scratch, question, work_out)
    return _send(submission.selection, pinned, _on_python_path(submission))


def pin_installed(
    submission: Submission, site: Path, python: str, left_out: Collection[str] = ()
) -> Environment:
    """Pins what pip or uv has installed in the `site-packages` of a conda prefix, whose Python is `python`.

    Packages that say that conda installed them are passed over, and so are those whose `.dist-info` folder is
    named in `left_out`. Those of `usage.requirements` that the folder lacks are resolved to fit all that it
    has. The result is like that of `pin_requirements`.
    """
    requirements = submission.usage.requirements
    names = sorted(left_out)
    question = (site, python, names, requirements)
    pinned = _pin(
        submission.selection,
        submission.scratch,
        question,
        lambda chooser: chooser.for_site(site, python, names, requirements),
    )
    return _send(submission.selection, pinned, _on_python_path(submission))


def send_loose_modules(selection: InputSelection, used: imports.Imports) -> None:
    """Sends only the modules that the code imports through the PYTHONPATH."""
    _send(selection, PinnedPackages(Environment()), used.on_python_path)


def _pin(
    selection: InputSelection,
    scratch: Path,
    question: object,
    ask: Callable[["PackageChooser"], PinnedPackages],
) -> PinnedPackages:
    machines = pool_sources.of_machines()

    def work_out(evidence: Evidence) -> PinnedPackages:
        from harvester.client.dependencies.choosing import PackageChooser

        return ask(PackageChooser(scratch, selection.root, machines, evidence))

    pool = (MemberFolder.for_commands().has_joined, sorted(map(repr, machines)))
    return remembered.recall(scratch, (selection.root, pool, question), work_out)


def _send(
    selection: InputSelection, pinned: PinnedPackages, loose_modules: Iterable[tuple[Path, str]]
) -> Environment:
    assert pinned.environment is not None
    for each in pinned.notices:
        notice(each)
    for name, wheel in pinned.attachments.items():
        selection.attach(name, Path(wheel))
    if pinned.has_built_projects:
        selection.look_again()
    local = LocalPackages(selection)
    for package in pinned.editables:
        local.add(package)
    for folder, name in loose_modules:
        local.add_importable(folder, name)
    if len(local.paths) > IMPORT_FOLDERS_MAX:
        raise HarvesterError(f"the job imports from over {IMPORT_FOLDERS_MAX} of its own folders")
    credentials.withhold(local.found, MemberFolder.for_commands())
    selection.packages |= local.found
    return replace(pinned.environment, paths=tuple(local.paths))


def _on_python_path(submission: Submission) -> list[tuple[Path, str]]:
    usage = submission.usage
    return imports.of_command(submission.selection.root, usage.script, usage.python_command).on_python_path


def _script_block(script: Path | None) -> object:
    """Returns all of a script that could belong to a block of inline metadata."""
    source = script.read_bytes() if script else b""
    if b"# /// script" not in source:
        return None
    return script, [line for line in source.splitlines() if b"#" in line[:4]]
