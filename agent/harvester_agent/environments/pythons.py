"""Finds the Python interpreters on this machine."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from harvester_agent.isolation.sandbox import home_folders

_LIBRARIES = ("ssl", "crypto", "ffi", "sqlite3", "z", "bz2", "lzma", "zstd", "expat", "mpdec", "uuid")
"""The standard library links to these, and whoever builds Python without root often builds them beside it."""


class Python(NamedTuple):
    version: str
    executable: Path
    folders: tuple[Path, ...]
    """A guest must see these folders and files, at their real paths, to run it."""

    @property
    def prefixes(self) -> tuple[Path, Path]:
        """Returns its own prefix, which may be a virtual environment, and that of its standard library."""
        return _prefix_of(self.executable), _prefix_of(self.executable.resolve())


def base(version: str, executable: Path) -> Python:
    real = executable.resolve()
    return Python(version, real, _shown_of(_prefix_of(real), version, real))


def _prefix_of(executable: Path) -> Path:
    return executable.parent.parent if executable.parent.name == "bin" else executable.parent


def _may_hold_personal_files(prefix: Path, version: str) -> bool:
    """Inside a home folder, a prefix is the interpreter's own only if its marks or its name say so."""
    personal = [Path(os.path.realpath(each)) for home in home_folders() for each in (home, home / ".local")]
    if prefix.name == ".local" or any(folder.is_relative_to(prefix) for folder in personal):
        return True
    is_environment = any(os.path.exists(prefix / mark) for mark in ("pyvenv.cfg", "conda-meta"))
    return not (is_environment or version in prefix.name) and any(map(prefix.is_relative_to, personal))


def _shown_of(prefix: Path, version: str, executable: Path) -> tuple[Path, ...]:
    """Returns the prefix, or only the interpreter's parts of it if it also holds someone's own files."""
    if not _may_hold_personal_files(prefix.resolve(), version):
        return (prefix,)
    # A letter after the version marks a kind of build, as in python3.13t.
    own = (f"python{version}", f"python{version}[a-z]*")
    in_lib = (*own, f"libpython{version}*", "libpython3.so", *(f"lib{name}.so*" for name in _LIBRARIES))
    patterns = ["pyvenv.cfg", *(f"include/{name}" for name in own)]
    patterns += (f"{lib}/{name}" for lib in ("lib", "lib64") for name in in_lib)
    parts = [path for pattern in patterns for path in prefix.glob(pattern) if path.exists()]
    # A virtual environment may link to the executable under any of its names.
    names = (path for path in (*prefix.glob("bin/python*"), *prefix.glob("python*")) if path.is_file())
    return (*(path for path in names if path.samefile(executable)), *parts)


_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
_EXECUTABLE = Path(sys.executable.replace("pythonw.exe", "python.exe"))
_PREFIXES = {Path(sys.prefix), Path(sys.base_prefix), Path(sys.base_prefix).resolve()}
OWN = Python(
    _VERSION,
    _EXECUTABLE,
    tuple(path for prefix in _PREFIXES for path in _shown_of(prefix, _VERSION, _EXECUTABLE)),
)


def installed(version: str, managed: Path) -> Python | None:
    if version == OWN.version:
        return base(
            version,
            Path(getattr(sys, "_base_executable", sys.executable).replace("pythonw.exe", "python.exe")),
        )
    if sys.platform == "win32":
        return next((base(version, executable) for executable in _on_windows(version, managed)), None)
    for executable in _candidates(f"python{version}", managed):
        # A version manager's shim has the name, but no library beside it.
        if any(_prefix_of(executable.resolve()).glob(f"lib*/python{version}/os.py")):
            return base(version, executable)
    return None


def _candidates(name: str, managed: Path) -> Iterator[Path]:
    home = Path.home()
    pyenv = Path(os.environ.get("PYENV_ROOT", home / ".pyenv")) / "versions"
    uv = Path(os.environ.get("UV_PYTHON_INSTALL_DIR", home / ".local/share/uv/python"))
    yield from filter(Path.is_file, (Path(folder, name) for folder in (*os.get_exec_path(), "/usr/bin")))
    for collection in (managed, uv, pyenv):
        yield from sorted(collection.glob(f"*/bin/{name}"), reverse=True)


def _on_windows(version: str, managed: Path) -> Iterator[Path]:
    folder = f"Python{version.replace('.', '')}"
    usual = (rf"%LOCALAPPDATA%\Programs\Python\{folder}", rf"%PROGRAMFILES%\{folder}")
    yield from filter(Path.is_file, (Path(os.path.expandvars(each), "python.exe") for each in usual))
    yield from sorted(managed.glob(f"cpython-{version}.*/python.exe"), reverse=True)
