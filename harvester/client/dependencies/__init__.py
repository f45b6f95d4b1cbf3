"""Finds the Python and the packages that a job needs, and pins them."""

from pathlib import Path

PROJECT_FILES = (
    "uv.lock",
    "pylock.toml",
    "poetry.lock",
    "pdm.lock",
    "Pipfile.lock",
    "pyproject.toml",
    "requirements.txt",
    "setup.py",
)
BUILD_FILES = ("pyproject.toml", "setup.py", "setup.cfg")
"""These say how a folder is built into a package."""


def project_of(folder: Path) -> Path | None:
    """Returns the nearest folder that has one of `PROJECT_FILES`.

    A folder higher up counts only if it is in the same repository, or has a `pyproject.toml`.
    """
    for place, is_own in folders_upward(folder):
        if any((place / name).exists() for name in (PROJECT_FILES if is_own else ["pyproject.toml"])):
            return place
    return None


def folders_upward(folder: Path) -> list[tuple[Path, bool]]:
    """Lists a folder and those above it, up to the top of its repository and below the home folder.

    Each comes with whether it is surely the project's own: the folder itself, or one in the same repository.
    """
    upward = [folder, *(parent for parent in folder.parents if not Path.home().is_relative_to(parent))]
    if top := next((place for place in upward if (place / ".git").exists()), None):
        return [(place, True) for place in upward[: upward.index(top) + 1]]
    return [(place, place == folder) for place in upward]
