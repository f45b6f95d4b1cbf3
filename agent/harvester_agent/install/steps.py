"""Defines the steps that plans are made of."""

import contextlib
import json
import os
import shlex
import shutil
import stat
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from harvester.errors import HarvesterError
from harvester_checkpoint.store import disk

JOURNAL = "made-folders.json"


class Step(NamedTuple):
    """One thing to do, with its description for the user."""

    what: str
    do: Callable[[], object]
    content: str = ""
    """For a step that writes a file, a dry run shows this text."""


def run(*command: str | Path, may_fail: bool = False) -> Step:
    return Step(f"run {shlex.join(map(str, command))}", lambda: call(*command, may_fail=may_fail))


def call(*command: str | Path, may_fail: bool = False) -> bool:
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if done.returncode and not may_fail:
        said = " ".join((done.stderr or done.stdout).split())
        raise HarvesterError(
            f"`{shlex.join(map(str, command))}` failed: {said or f'exit code {done.returncode}'}"
        )
    return done.returncode == 0


def remove(*paths: Path) -> list[Step]:
    def removal(path: Path) -> Step:
        return Step(f"remove {path}", lambda: disk.remove(path))

    return [removal(path) for path in paths if os.path.lexists(path)]


def write_whole(path: Path, data: bytes, mode: int = 0o644, group: str | None = None) -> None:
    """Writes a file that has its content and mode before it has its name. polkit reads a new file at once."""
    scratch = disk.scratch_beside(path)
    try:
        disk.write_atomically(scratch, data)
        if group:
            shutil.chown(scratch, group=group)
        scratch.chmod(mode)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)
    disk.sync(path.parent)


def is_written(path: Path, text: str, mode: int = 0o644) -> bool:
    """A file in a folder that is closed to this account, as polkit's is in a dry run, counts as missing."""
    if not os.path.isfile(path) or path.read_bytes() != text.encode():
        return False
    return sys.platform == "win32" or stat.S_IMODE(path.stat().st_mode) == mode


class Files:
    """Makes files outside our own folders, and remembers the folders that it had to make for them."""

    def __init__(self, program: Path) -> None:
        self._journal = program / JOURNAL
        self._made: set[str] = (
            set(json.loads(self._journal.read_bytes())) if self._journal.exists() else set()
        )

    def write(self, path: Path, text: str, mode: int = 0o644, group: str | None = None) -> Step:
        def do() -> None:
            self.make_room_for(path)
            write_whole(path, text.encode(), mode, group)

        return Step(f"write {path}", do, text)

    def update(self, path: Path, text: str) -> list[Step]:
        """Plans nothing if the file is already as it should be."""
        return [] if is_written(path, text) else [self.write(path, text)]

    def link(self, path: Path, target: Path) -> list[Step]:
        """Plans a link, unless something is at its path already."""

        def do() -> None:
            self.make_room_for(path)
            path.symlink_to(target)

        return [] if os.path.lexists(path) else [Step(f"link {path} to {target}", do)]

    def make_room_for(self, path: Path) -> None:
        self._made.update(str(parent) for parent in path.parents if not parent.exists())
        path.parent.mkdir(parents=True, exist_ok=True)

    def has_made(self, folder: Path) -> bool:
        return str(folder) in self._made

    def remember(self) -> None:
        text = json.dumps(sorted(self._made))
        if self._journal.parent.exists() and not is_written(self._journal, text):
            write_whole(self._journal, text.encode())

    def remove_empty_folders(self) -> None:
        for folder in sorted(self._made, reverse=True):
            with contextlib.suppress(OSError):
                os.rmdir(folder)
