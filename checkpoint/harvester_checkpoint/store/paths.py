"""Reaches paths inside a folder safely, on each operating system.

POSIX goes one name at a time through descriptors, so that a link swapped in meanwhile leads nowhere. Windows
has no such calls, but it also has no sandbox that a link could lead out of.
"""

import contextlib
import errno
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

if sys.platform == "win32":
    SAFE_OPEN_FLAGS = os.O_BINARY
    NOT_FOLLOWING: dict[str, bool] = {}
    _NOT_ALLOWED = re.compile(
        r'[\x00-\x1f<>:"\\|?*]|[. ]\Z|\A(?i:(?=(con|prn|aux|nul|(com|lpt)\d) *(\.|\Z)).)'
    )

    def legal_name(name: str) -> str:
        """Returns the name with each character that this system forbids spelled out, as in a URL."""
        return _NOT_ALLOWED.sub(lambda found: f"%{ord(found[0]):02X}", name)

    @contextlib.contextmanager
    def inside(root: Path | str, path: str) -> Iterator[tuple[str, int | None]]:
        """Yields the name and the `dir_fd` with which to reach a path below a root."""
        if path != "." and any(legal_name(name) != name for name in path.split("/")):
            raise OSError(errno.EINVAL, "Windows allows no such name", path)
        yield str(Path(root, path)), None

    @contextlib.contextmanager
    def folder_inside(root: Path, path: str) -> Iterator[str | int]:
        """Yields what `os.chmod` and `os.utime` need to reach a folder below a root."""
        with inside(root, path) as (name, _):
            yield name

    def within(folder: str | int, name: str) -> tuple[str, int | None]:
        """Returns what `inside` would yield, for a name in a folder that `folder_inside` has yielded."""
        assert isinstance(folder, str)
        with inside(folder, name) as place:
            return place

else:
    SAFE_OPEN_FLAGS = os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
    NOT_FOLLOWING = {"follow_symlinks": False}

    def legal_name(name: str) -> str:
        return name

    @contextlib.contextmanager
    def inside(root: Path | str, path: str) -> Iterator[tuple[str, int | None]]:
        *folders, last = path.split("/")
        descriptor = os.open(root, os.O_RDONLY | os.O_DIRECTORY)
        try:
            for name in folders:
                inner = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=descriptor)
                os.close(descriptor)
                descriptor = inner
            yield last, descriptor
        finally:
            os.close(descriptor)

    @contextlib.contextmanager
    def folder_inside(root: Path, path: str) -> Iterator[str | int]:
        with inside(root, f"{path}/.") as (_, descriptor):
            assert descriptor is not None
            yield descriptor

    def within(folder: str | int, name: str) -> tuple[str, int | None]:
        assert isinstance(folder, int)
        return name, folder


def check_distinct(paths: list[str]) -> None:
    """Raises if two paths differ only in case, since Windows and macOS would merge those files."""
    seen: dict[str, str] = {}
    for path in paths if sys.platform != "linux" else ():
        if (twin := seen.setdefault(path.casefold(), path)) != path:
            raise OSError(errno.EEXIST, f"this system takes it for {twin}", path)
