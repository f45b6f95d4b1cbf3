"""What a submit file can ask of the machine on which it is submitted."""

import glob
import os
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from harvester.protocol.messages import Offer


class Files(Protocol):
    """The reader's only access to the submitter's files."""

    def read(self, path: Path, size: int) -> bytes:
        """Returns up to this many bytes from the start of a file, or raises `OSError`."""

    def matching(self, pattern: str, folder: Path) -> list[str]:
        """Returns the paths that match a shell pattern, in order, as they are written from the folder."""

    def is_folder(self, path: Path) -> bool: ...

    def exists(self, path: Path | str) -> bool: ...


class LocalFiles:
    """The files of this machine."""

    def read(self, path: Path, size: int) -> bytes:
        with open(path, "rb") as file:
            return file.read(size)

    def matching(self, pattern: str, folder: Path) -> list[str]:
        return sorted(glob.glob(pattern, root_dir=folder))

    def is_folder(self, path: Path) -> bool:
        return os.path.isdir(path)

    def exists(self, path: Path | str) -> bool:
        return os.path.exists(path)


def offer_of_no_pool(notify: str | None) -> Offer:
    return Offer(queues=[], resources=[], machines=[], modules={}, has_lmod=False, may_notify=False)


@dataclass(frozen=True)
class Submitter:
    """The circumstances in which `condor_submit` would have been run."""

    folder: Path
    """Relative paths start here, and not where the submit file is. This path is absolute."""
    variables: Mapping[str, str]
    files: Files = field(default_factory=LocalFiles)
    now: float = field(default_factory=time.time)
    awaits_inputs: bool = False
    """The inputs need not exist yet, as when a node of a DAG is shown before its parents have run."""
    ask_pool: Callable[[str | None], Offer] = offer_of_no_pool
    """This is called only if the file names a machine, a limit or an address. It takes the address's URL."""

    def has_input(self, path: str) -> bool:
        return self.awaits_inputs or self.files.exists(path)
