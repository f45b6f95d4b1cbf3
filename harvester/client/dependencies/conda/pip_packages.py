"""Pins the Python packages that pip adds to a conda environment."""

import os
import re
import site
import urllib.parse
from pathlib import Path

import msgspec

from harvester.client.dependencies import python_packages, scratch_cache
from harvester.client.dependencies.conda import ENVIRONMENT_FILES
from harvester.client.dependencies.conda.contents import Contents, LockedWheel
from harvester.client.dependencies.usage import Submission
from harvester.formatting.text import some_of
from harvester.host.terminal import notice
from harvester.model import Environment
from harvester_checkpoint.store import disk
from harvester_checkpoint.store.blobs import digest_of

_NAMES_ON_THE_INDEX = {
    "brotli-python": "brotli",
    "dask-core": "dask",
    "matplotlib-base": "matplotlib",
    "msgpack-python": "msgpack",
    "py-opencv": "opencv-python",
    "py-xgboost": "xgboost",
    "pytables": "tables",
    "python-duckdb": "duckdb",
    "python-fastjsonschema": "fastjsonschema",
    "python-graphviz": "graphviz",
    "python-tzdata": "tzdata",
    "python-xxhash": "xxhash",
    "pytorch": "torch",
}
"""conda has other names for these. If one is missing here, pip's build takes the place of conda's."""


def find(submission: Submission, contents: Contents, source: Path) -> Environment:
    """Returns the Python part of an environment that has a Python, and was read from `source`."""
    python = contents.python
    assert python is not None
    if not python.startswith("3."):
        notice(f"with Python {python}, the job gets none of the packages that pip installs")
        return Environment()
    if contents.conda_made is not None:
        _report_user_packages(python)
        return python_packages.pin_installed(
            submission, _site_of(source, python), python, contents.conda_made
        )
    _report_unread_requirements(source, contents)
    provided = _python_packages_in(contents)
    if contents.locked_wheels:
        lock = as_pylock(contents.locked_wheels, source.parent, submission.scratch)
        return python_packages.pin_lock(submission, lock, python, source, contents.index_options, provided)
    wanted = (*contents.requirements, *submission.usage.requirements)
    lines = (*contents.index_options, *wanted) if wanted else ()
    # pip replaces a package of conda's if it needs another version, whereas pixi refuses.
    may_replace = source.suffix != ".toml"
    return python_packages.pin_requirements(
        submission, lines, python, source, provided, may_replace=may_replace
    )


def _report_user_packages(python: str) -> None:
    """Unlike a virtual environment, conda's Python imports what `pip install --user` has installed, first."""
    if os.environ.get("PYTHONNOUSERSITE"):
        return
    base = Path(site.getuserbase())
    folders = (f"lib/python{python}", f"Python{python.replace('.', '')}")
    found = (info.stem for folder in folders for info in base.glob(f"{folder}/site-packages/*.dist-info"))
    if names := sorted(found):
        notice(
            f"the job lacks what `pip install --user` has put in {base} ({some_of(names)}), which your "
            "Python prefers to the environment's own; install what the job needs into the environment"
        )


def _report_unread_requirements(source: Path, contents: Contents) -> None:
    """Many projects expect `pip install -r` to be run by hand, once the environment has been made."""
    beside = source.with_name("requirements.txt")
    is_read = any(beside.name in line for line in contents.requirements)
    if source.name in ENVIRONMENT_FILES and beside.is_file() and not is_read:
        notice(
            f"{beside.name} is not used; to use it, add `- -r {beside.name}` under `pip:` in {source.name}"
        )


def _site_of(prefix: Path, python: str) -> Path:
    """A free-threaded Python has a `t` after its version, and Windows has no version in the path."""
    places = (f"lib/python{python}", f"lib/python{python}t", "Lib")
    sites = [prefix / place / "site-packages" for place in places]
    return next(filter(os.path.isdir, sites), sites[0])


def _python_packages_in(contents: Contents) -> dict[str, str]:
    """Returns the versions of conda's Python packages, by their names on the package index."""
    archives = (archive for archive in contents.archives if archive.is_python_package)
    return {_NAMES_ON_THE_INDEX.get(archive.name, archive.name): archive.version for archive in archives}


def as_pylock(wheels: tuple[LockedWheel, ...], base: Path, scratch: Path) -> Path:
    """Writes the packages in the standard form of a lock file, once for each distinct list."""
    entries = ", ".join(_toml({"name": wheel.name} | _source_of(wheel, base)) for wheel in wheels)
    text = f'lock-version = "1.0"\npackages = [{entries}]\n'.encode()
    folder = scratch / "conda-locks" / digest_of(text)[:16].hex()
    lock = folder / "pylock.toml"
    if not lock.exists():
        scratch_cache.prepare(folder.parent)
        folder.mkdir(exist_ok=True)
        disk.write_atomically(lock, text, durable=False)
    return lock


def _source_of(wheel: LockedWheel, base: Path) -> dict[str, object]:
    location = wheel.location.removeprefix("direct+")
    if location.startswith("git+"):
        return {"vcs": _repository_of(location.removeprefix("git+"))}
    if "://" not in location:
        path = (base / location).resolve()
        if path.is_dir():
            return {"directory": {"path": str(path)}}
        location = path.as_uri()
    name = urllib.parse.unquote(location.rpartition("/")[2])
    stated = re.search(r"-(\d[^-]*?)(-.*\.whl|\.tar\.gz|\.zip)$", name)
    version = wheel.version or (stated and stated[1])
    if not wheel.sha256:
        return {"archive": {"url": location}}
    file = {"url": location, "hashes": {"sha256": wheel.sha256}}
    if not version:
        return {"archive": file}
    return {"version": version} | ({"wheels": [file]} if name.endswith(".whl") else {"sdist": file})


def _repository_of(address: str) -> dict[str, str]:
    """pixi writes the commit after `#`, and conda-lock after `@`."""
    parts = urllib.parse.urlsplit(address)
    path, _, after_at = parts.path.partition("@")
    commit = parts.fragment if re.fullmatch("[0-9a-f]+", parts.fragment) else after_at
    url = parts._replace(path=path, query="", fragment="").geturl()
    options = dict(urllib.parse.parse_qsl(f"{parts.query}&{parts.fragment}"))
    inner = {"subdirectory": options["subdirectory"]} if "subdirectory" in options else {}
    return {"type": "git", "url": url, "commit-id": commit or "HEAD"} | inner


def _toml(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {_toml(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_toml, value)) + "]"
    return msgspec.json.encode(value).decode()
