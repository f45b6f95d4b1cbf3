"""Finds the file in which a script or its project declares the packages that it needs."""

import codecs
import json
import os
import re
import tomllib
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from harvester.client import credentials
from harvester.client.dependencies import PROJECT_FILES
from harvester.errors import HarvesterError
from harvester.formatting.text import some_of
from harvester.host.packages import canonical

_INLINE = re.compile(r"^# /// script *\n((?:#(?: .*)?\n)*?)# /// *$", re.MULTILINE)
_HASHED_REQUIREMENT = re.compile(r"(?m)^(\w[\w.-]*)[^#\n]*?(--hash[^#\n]*)")
_FILE_BYTES_MAX = 32 << 20
_LOCKS = ("uv.lock", "pylock.toml")

LINES = "requirements.in"
"""A declaration's `lines` are treated as if they stood in a file of this name, in the project's folder."""


class Declaration(NamedTuple):
    """A script block, a lock file or a list of requirements, with what has been read from it."""

    file: Path
    requires_python: str = ""
    lines: tuple[str, ...] = ()
    """These are the requirements, for a file that uv cannot read by itself."""
    constraints: tuple[str, ...] = ()
    extras: tuple[str, ...] = ()
    extras_in: Path | None = None
    """This file defines the extras, unless a lock file does."""
    adds_project: bool = False
    """The job gets the project itself too, as an editable package."""
    is_settled: bool = False
    """A new release on the index is no reason to choose the versions again."""
    subject: str = ""
    """An error calls the packages this, and does not name the file."""

    @property
    def is_locked(self) -> bool:
        return self.file.name in _LOCKS

    @property
    def is_a_setup_script(self) -> bool:
        return self.file.name == "setup.py"

    @property
    def is_a_script_block(self) -> bool:
        return self.file.suffix == ".py" and not self.is_a_setup_script

    def without_project(self) -> "Declaration | None":
        """Returns what is left to resolve if the project itself is installed already."""
        if self.is_a_setup_script and not self.extras:
            return None
        return self._replace(adds_project=False)


def find(root: Path, script: Path | None, extras: tuple[str, ...] = ()) -> Declaration | None:
    try:
        declaration = (_inline(script) if script else None) or _of_project(root)
        return _with_extras(declaration, root, extras) if extras else declaration
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise HarvesterError(f"the project's list of packages is malformed: {error!r}") from None


def _inline(script: Path) -> Declaration | None:
    if not _block_in(script):
        return None
    return Declaration(script, str(inline_metadata(script).get("requires-python", "")))


def inline_metadata(file: Path) -> dict[str, Any]:
    """Returns what a script's own block declares (PEP 723), which is nothing for any other file."""
    block = _block_in(file) if file.suffix == ".py" else None
    try:
        return tomllib.loads(re.sub(r"(?m)^# ?", "", block[1])) if block else {}
    except ValueError as error:
        raise HarvesterError(f"the script block in {file.name}: {error}") from None


def _block_in(script: Path) -> re.Match[str] | None:
    return _INLINE.search(script.read_text(encoding="utf-8-sig", errors="replace"))


def _of_project(root: Path) -> Declaration | None:
    pyproject = read(root / "pyproject.toml")
    project = pyproject.get("project", {})
    tool = pyproject.get("tool", {})
    python = str(project.get("requires-python", ""))
    poetry = tool.get("poetry", {})
    is_a_package = "build-system" in pyproject or tool.get("uv", {}).get("package")
    is_built = bool(is_a_package and (project or poetry) and poetry.get("package-mode", True))
    for lock in _LOCKS:
        if locked_in := read(root / lock):
            _check_is_current(locked_in, project)
            python = str(locked_in.get("requires-python", python))
            adds_project = is_built and locked_in.get("created-by") == "pdm"  # PDM does not lock the project.
            return Declaration(root / lock, python, adds_project=adds_project, is_settled=True)
    locked = _locked_versions(root)
    requirements = root / "requirements.txt"
    lists_them = project.get("dependencies") or "dependencies" in (*project.get("dynamic", ()), *poetry)
    if lists_them and (is_built or project.get("dependencies")):
        return Declaration(root / "pyproject.toml", python, constraints=locked, adds_project=is_built)
    if locked:
        return Declaration(next(filter(Path.exists, map(root.joinpath, PROJECT_FILES))), python, locked)
    if requirements.exists():
        return Declaration(requirements, python)
    if _has_setup_script(root):
        return Declaration(root / "setup.py", python, adds_project=True)
    # A package that lists nothing says nothing of what the job needs, but its own modules must be found.
    has_no_venv = not os.environ.get("VIRTUAL_ENV") and not (root / ".venv").exists()
    return (
        Declaration(root / "pyproject.toml", python, adds_project=True) if is_built and has_no_venv else None
    )


def _has_setup_script(root: Path) -> bool:
    """Tells whether `setup.py` describes a package. Any other script of that name must not be run."""
    text = text_of(root / "setup.py") if (root / "setup.py").is_file() else ""
    return bool(re.search(r"\b(import|from) +(setuptools|distutils|skbuild)\b", text) and "setup(" in text)


def _with_extras(declaration: Declaration | None, root: Path, extras: tuple[str, ...]) -> Declaration:
    if declaration and declaration.is_a_script_block:
        raise HarvesterError(f"--extra is for a project, and {declaration.file.name} lists its own packages")
    if declaration and declaration.file.name == "pylock.toml":
        _check_extras(extras, read(declaration.file).get("extras", ()), declaration.file)
        return declaration._replace(extras=extras)
    file = root / "pyproject.toml"
    pyproject = read(file)
    project = pyproject.get("project", {})
    if project and "optional-dependencies" not in project.get("dynamic", ()):
        of_poetry = pyproject.get("tool", {}).get("poetry", {}).get("extras", ())
        _check_extras(extras, [*project.get("optional-dependencies", ()), *of_poetry], file)
    elif _has_setup_script(root):
        file = root / "setup.py"
    elif not pyproject:
        raise HarvesterError(f"--extra {extras[0]}: there is no pyproject.toml or setup.py in {root}")
    declaration = declaration or Declaration(file, str(project.get("requires-python", "")))
    return declaration._replace(extras=extras, extras_in=file)


def _check_extras(extras: Iterable[str], known: Collection[str], file: Path) -> None:
    for extra in extras:
        if canonical(extra) not in map(canonical, known):
            others = f"only {some_of(sorted(known))}" if known else "none"
            raise HarvesterError(f"--extra {extra}: {file.name} has no such extra; it has {others}")


def _check_is_current(lock: dict[str, Any], project: dict[str, Any]) -> None:
    from packaging.requirements import Requirement

    versions: dict[str, list[str]] = {}
    for package in (*lock.get("package", ()), *lock.get("packages", ())):
        versions.setdefault(package["name"], []).append(package.get("version", ""))
    for needed in map(Requirement, project.get("dependencies", ())):
        locked = versions.get(canonical(needed.name), ())
        if not needed.marker and not any(
            not each or needed.specifier.contains(each, True) for each in locked
        ):
            raise HarvesterError(
                f"the lock file does not have {needed}, which pyproject.toml asks for; lock again"
            )


def _locked_versions(root: Path) -> tuple[str, ...]:
    """Reads the pins in other tools' lock files.

    A package locked at several versions is left to the resolver.
    """
    listed = [*read(root / "poetry.lock").get("package", ()), *read(root / "pdm.lock").get("package", ())]
    listed += (
        {"name": name, **entry} for name, entry in read(root / "Pipfile.lock").get("default", {}).items()
    )
    names = [package["name"] for package in listed]
    lines = set()
    for package in listed:
        if package.keys() & {"source", "git", "path", "file", "url"}:
            raise HarvesterError(
                f"the lock file takes {package['name']} from a source of its own; "
                "export a pylock.toml from it"
            )
        version = f"=={package['version'].lstrip('=')}" if names.count(package["name"]) == 1 else ""
        marker = package.get("markers", package.get("marker"))
        lines.add(package["name"] + version + (f" ; {marker}" if isinstance(marker, str) else ""))
    return tuple(sorted(lines))


def locked_hashes(declaration: Declaration, root: Path) -> dict[str, set[str]]:
    """Returns, by package, the SHA-256 hashes that are written in files whose hashes uv passes over."""
    written: list[tuple[str, str]] = []
    if declaration.file.suffix == ".txt" or declaration.file.name not in PROJECT_FILES:
        for text in texts_of(declaration, root).values():
            written += _HASHED_REQUIREMENT.findall(re.sub(r"\\\r?\n", " ", text))
    elif declaration.lines or declaration.constraints:
        for lock in ("poetry.lock", "pdm.lock"):
            written += (
                (each["name"], str(each.get("files"))) for each in read(root / lock).get("package", ())
            )
        written += (
            (name, str(entry)) for name, entry in read(root / "Pipfile.lock").get("default", {}).items()
        )
    hashes: dict[str, set[str]] = {}
    for name, text in written:
        if found := re.findall(r"sha256:([0-9a-f]{64})", text):
            hashes.setdefault(canonical(name), set()).update(found)
    return hashes


def texts_of(declaration: Declaration, root: Path) -> dict[Path, str]:
    """Returns all that the user has written which could name an index, by file."""
    pending = [root / "pyproject.toml", root / "uv.toml"]
    if declaration.file.suffix in (".txt", ".py"):
        pending.append(declaration.file)
    texts: dict[Path, str] = {}
    if declaration.lines:
        texts[root / LINES] = "\n".join(declaration.lines)
        pending += credentials.included_by(root / LINES, texts[root / LINES])
    while pending:
        if (file := pending.pop().resolve()) not in texts and file.is_file():
            texts[file] = text_of(file)
            pending += credentials.included_by(file, texts[file])
    return texts


def text_of(file: Path) -> str:
    """Reads a file that may have a byte order mark, or be in the UTF-16 that PowerShell writes."""
    content = file.read_bytes()
    is_utf_16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return content.decode("utf-16" if is_utf_16 else "utf-8-sig", "replace")


def mentions(text: str, name: str, followed_by: str = "") -> bool:
    """Tells whether a text has a package's name, however that is spelled, and then a pattern."""
    spelled = "[-_.]+".join(map(re.escape, name.split("-")))
    return bool(re.search(rf"(?i)(?<![\w.-]){spelled}(?![\w-]){followed_by}", text))


def read(file: Path) -> dict[str, Any]:
    if not file.exists():
        return {}
    if file.stat().st_size > _FILE_BYTES_MAX:
        raise HarvesterError(f"{file.name} is over the limit of {_FILE_BYTES_MAX >> 20} MiB")
    try:
        text = text_of(file)
        return dict(json.loads(text)) if file.name == "Pipfile.lock" else tomllib.loads(text)
    except ValueError as error:
        raise HarvesterError(f"{file.name}: {error}") from None
