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
    upward = [folder, *(parent for parent in folder.parents if not Path.home().is_relative_to(parent))]
    top = next((place for place in upward if (place / ".git").exists()), None)
    for place in upward[: upward.index(top) + 1] if top else upward:
        if any(
            (place / name).exists()
            for name in (PROJECT_FILES if top or place == folder else ["pyproject.toml"])
        ):
            return place
    return None
