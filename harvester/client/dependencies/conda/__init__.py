"""Pins a job's conda environment. Every submission imports this module, so it only tells whether to look.

`choosing.find` does the rest.
"""

import os
import re
from pathlib import Path

from harvester.client.dependencies import folders_upward
from harvester.client.dependencies.usage import Usage
from harvester.host.paths import is_conda_prefix

PIXI_MANIFESTS = ("pixi.toml", "pyproject.toml")
CONDA_LOCKS = ("conda-lock.yml", "conda-lock.yaml")
ENVIRONMENT_FILES = ("environment.yml", "environment.yaml")

_LIST_NAME = re.compile(r"(?i).*(conda|spec|explicit|env|lock|requirements|package).*\.txt|.*\.lock")
_HEAD_BYTES = 4096


def may_apply(folder: Path, usage: Usage) -> bool:
    """Tells quickly whether a job that is submitted in this folder may have a conda environment."""
    if usage.conda_environment or usage.pixi_environment or os.environ.get("CONDA_PREFIX"):
        return True
    return bool((usage.interpreter and prefix_of(usage.interpreter)) or project_files(folder))


def prefix_of(interpreter: str) -> Path | None:
    """Returns the conda environment that holds a Python. A virtual environment that links to it is none."""
    folder = Path(interpreter).absolute().parent
    if (folder.parent / "pyvenv.cfg").exists():
        return None
    folder = Path(interpreter).resolve().parent
    return next((prefix for prefix in (folder, folder.parent) if is_conda_prefix(prefix)), None)


def project_files(folder: Path) -> list[Path]:
    """Lists the files that declare a conda environment in the nearest folder that has any, the best first.

    A folder higher up counts only if it is in the same repository, or is a workspace of pixi's.
    """
    for place, is_own in folders_upward(folder):
        if found := pixi_manifest_in(place) + (_conda_files_in(place) if is_own else []):
            return found
    return []


def pixi_manifest_in(folder: Path) -> list[Path]:
    own, shared = (folder / name for name in PIXI_MANIFESTS)
    if own.is_file():
        return [own]
    if shared.is_file() and re.search(r"(?m)^\s*\[+tool\.pixi[.\]]", _ascii_of(shared, 1 << 20)):
        return [shared]
    return [lock] if (lock := folder / "pixi.lock").is_file() else []


def _conda_files_in(folder: Path) -> list[Path]:
    try:
        names = sorted(os.listdir(folder))
    except OSError:
        return []
    heads = {name: _ascii_of(folder / name, _HEAD_BYTES) for name in filter(_LIST_NAME.fullmatch, names)}
    best_first = (
        *(name for name in CONDA_LOCKS if name in names),
        *(name for name, head in heads.items() if re.search(r"(?m)^\s*@EXPLICIT\s*$", head)),
        *(name for name in ENVIRONMENT_FILES if name in names and _is_condas(folder / name)),
        *(name for name, head in heads.items() if "$ conda create --name" in head),
    )
    return [folder / name for name in dict.fromkeys(best_first)]


def _is_condas(file: Path) -> bool:
    """An `environment.yml` may be a program's own settings, such as those of a simulation."""
    return re.search(r"""\b(dependencies|channels)["']? *:""", _ascii_of(file, 1 << 20)) is not None


def _ascii_of(file: Path, length: int) -> str:
    """Reads the start of a file. Without its other bytes, UTF-16 reads as the ASCII that matters here."""
    if not os.path.isfile(file) or not os.access(file, os.R_OK):
        return ""
    with open(file, "rb") as opened:
        return opened.read(length).replace(b"\0", b"").decode("ascii", "ignore")
