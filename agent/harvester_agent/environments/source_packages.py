"""Reads what building a source package takes, without running any of it."""

import tarfile
import tomllib
import zipfile
from pathlib import Path, PurePosixPath

from harvester.model import EndReason
from harvester_agent.errors import AttemptAborted

_PYPROJECT_BYTES_MAX = 1 << 20
_BY_DEFAULT = ["setuptools", "wheel"]


def build_requirements(archive: Path) -> list[str]:
    from packaging.requirements import Requirement

    try:
        declared = (
            tomllib.loads(_pyproject(archive).decode()).get("build-system", {}).get("requires", _BY_DEFAULT)
        )
        requirements = list(map(Requirement, declared))
        if any(requirement.url for requirement in requirements):
            raise ValueError("building it needs a package from a URL")
    except (ValueError, TypeError, AttributeError, tarfile.TarError, zipfile.BadZipFile) as error:
        raise AttemptAborted(EndReason.ENVIRONMENT, f"{archive.name} does not build: {error}") from error
    return [*map(str, requirements)] or _BY_DEFAULT


def _pyproject(archive: Path) -> bytes:
    def is_it(name: str) -> bool:
        return PurePosixPath(name).parts[1:] == ("pyproject.toml",)

    if zipfile.is_zipfile(archive):
        with zipfile.ZipFile(archive) as zipped:
            members = (zipped.open(name) for name in zipped.namelist() if is_it(name))
            return next((member.read(_PYPROJECT_BYTES_MAX) for member in members), b"")
    with tarfile.open(archive) as tar:
        files = (tar.extractfile(member) for member in tar if member.isfile() and is_it(member.name))
        return next((file.read(_PYPROJECT_BYTES_MAX) for file in files if file), b"")
