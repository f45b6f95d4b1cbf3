"""Makes a consistent copy of a coordinator, running or not. The copy is itself a member's folder.

The records are copied first, at one instant. Chunks and output are only ever added to, except by the sweep,
which is held off meanwhile. So the files copied afterwards hold all that those records name, but for output
that a service has rotated away.
"""

import os
import shutil
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

from harvester.errors import HarvesterError
from harvester.host import locks
from harvester.membership import address_book
from harvester.membership.member import MemberFolder
from harvester.model import State
from harvester_checkpoint.store import disk
from harvester_coordinator.core.state.item_ledger import ItemLedger
from harvester_coordinator.core.state.records import Job, Task
from harvester_coordinator.storage.errors import StorageError
from harvester_coordinator.storage.sqlite import DATABASE, SqliteDatabase, connect

SWEEP_LOCK = "sweep.lock"
_ATTEMPTS_SKIPPED = 1_000_000
"""The pool goes on issuing attempts after the copy. One restored from it must not use their numbers again."""


def back_up(folder: MemberFolder, target: Path) -> int:
    """Returns the number of jobs. The target appears whole or not at all."""
    data = folder.path / "coordinator"
    target = target.resolve()
    if not (folder.has_joined and (data / DATABASE).exists()):
        raise HarvesterError(
            f"{folder.path} holds no coordinator; run this on its machine, as its account or as root"
        )
    if target.is_relative_to(folder.path.resolve()):
        raise HarvesterError(f"{target} is inside the folder that is being copied")
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise HarvesterError(f"{target} is not empty, and a backup replaces nothing; name a new folder")
    target.parent.mkdir(parents=True, exist_ok=True)
    (partial_copy := disk.scratch_beside(target)).mkdir(mode=0o700)
    try:
        (partial_copy / data.name).mkdir(mode=0o700)
        with locks.once_free(data / SWEEP_LOCK, shared=True):
            jobs = _copy_records(data / DATABASE, partial_copy / data.name / DATABASE)
            for name in ("chunks", "output"):
                _copy(data / name, partial_copy / data.name / name)
        for name in (folder.membership_file.name, "config.toml", address_book.FILE):
            _copy(folder.path / name, partial_copy / name)
        for made in (partial_copy / data.name, partial_copy):
            disk.sync(made)
        with suppress(FileNotFoundError):
            target.rmdir()
        partial_copy.rename(target)
    finally:
        disk.remove(partial_copy)
    disk.sync(target.parent)
    return jobs


def _copy_records(source: Path, target: Path) -> int:
    try:
        with closing(connect(source)) as live, closing(connect(target)) as copy:
            live.backup(copy)
        with closing(SqliteDatabase(target)) as database:
            rows = database.load()
            for task in (row for row in rows if isinstance(row, Task) and row.outcome is not State.DONE):
                task.attempts_issued += _ATTEMPTS_SKIPPED
                database.store(task)
            for ledger in (row for row in rows if isinstance(row, ItemLedger)):
                ledger.tasks_made += _ATTEMPTS_SKIPPED
                database.store(ledger)
            database.commit()
    except (sqlite3.Error, StorageError) as error:
        raise HarvesterError(f"could not copy {source}: {error}") from error
    return sum(isinstance(row, Job) for row in rows)


def _copy(source: Path, target: Path) -> None:
    if source.is_dir():
        target.mkdir(mode=0o700)
        for name in os.listdir(source):
            if not name.startswith("."):  # Still being written.
                _copy(source / name, target / name)
    elif source.exists():
        shutil.copy(source, target)
    else:
        return
    disk.sync(target)
