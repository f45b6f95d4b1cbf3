"""Installs projects as editable, for a job that needs them although its submitter has not installed them.

As `pip install -e` does, that compiles a project's extension modules in the project's own folder.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from harvester.client import exclusions
from harvester.client.dependencies import BUILD_FILES
from harvester.client.dependencies.local_uv import LocalUv
from harvester.client.dependencies.remembered import Evidence
from harvester.host.packages import Package
from harvester_checkpoint.store import disk, trees
from harvester_checkpoint.store.trees import ScannedFile

_SOURCES = (".c", ".cc", ".cpp", ".cxx", ".h", ".hpp", ".pyx", ".pxd", ".f", ".f90", ".cu", ".rs")
_EXTENSION_MODULES = (".so", ".pyd")


def install(folders: Collection[Path], prefix: Path, local_uv: LocalUv, evidence: Evidence) -> list[Package]:
    evidence.watch(folder / name for folder in folders for name in BUILD_FILES)
    # uv would reuse its last build for as long as the build files are the same.
    flags = ["--refresh"] if any(map(_needs_compiling, folders)) else []
    with leaving_no_metadata_in(folders):
        installed = local_uv.install((f"--editable {folder.as_uri()}" for folder in folders), prefix, *flags)
    for folder in folders:
        evidence.watch(Path(file.source) for file in _files_in(folder, (*_SOURCES, *_EXTENSION_MODULES)))
    return list(installed.values())


@contextmanager
def leaving_no_metadata_in(folders: Collection[Path]) -> Iterator[None]:
    """Deletes the `.egg-info` that setuptools writes among a project's sources when it is asked anything."""

    def egg_infos() -> set[Path]:
        patterns = ("*.egg-info", "src/*.egg-info")
        return {path for folder in folders for pattern in patterns for path in folder.glob(pattern)}

    before = egg_infos()
    try:
        yield
    finally:
        for leftover in egg_infos() - before:
            disk.remove(leftover)


def _needs_compiling(folder: Path) -> bool:
    sources = [file.mtime_ns for file in _files_in(folder, _SOURCES)]
    modules = [file.mtime_ns for file in _files_in(folder, _EXTENSION_MODULES)]
    return bool(sources) and max(sources) > max(modules, default=0)


def _files_in(folder: Path, endings: tuple[str, ...]) -> list[ScannedFile]:
    found = trees.walk(folder, lambda each: each.is_readable and not exclusions.is_clutter(each))
    return [each for each in found if each.is_file and each.name.lower().endswith(endings)]
