"""Makes a consistent copy of a coordinator, running or not.

The copy is itself a member's folder, with a SQLite database and its own files, wherever the site keeps them.

The records are copied first, at one instant. Chunks and output are only ever added to, except by the sweep,
which is held off meanwhile. So the files copied afterwards hold all that those records name, but for output
that a service has rotated away.
"""

import os
import shutil
import sqlite3
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from pathlib import Path

from harvester.config.storage_location import StorageLocation
from harvester.errors import HarvesterError
from harvester.formatting.text import decode_typed
from harvester.host import locks
from harvester.membership import address_book
from harvester.membership.member import MemberFolder
from harvester.model import State
from harvester_checkpoint.store import disk
from harvester_coordinator.core.state.item_ledger import ItemLedger
from harvester_coordinator.core.state.records import Job, Task
from harvester_coordinator.storage import opening
from harvester_coordinator.storage.copying import copy_tables
from harvester_coordinator.storage.errors import StorageError
from harvester_coordinator.storage.sqlite import DATABASE, SqliteDatabase, connect

SWEEP_LOCK = "sweep.lock"
_ATTEMPTS_SKIPPED = 1_000_000
"""The pool goes on issuing attempts after the copy. One restored from it must not use their numbers again."""

MakeRoom = Callable[[int], None]
"""This is called before so many bytes are written, and may raise to end the backup."""


def back_up(folder: MemberFolder, target: Path) -> int:
    """Makes a backup that shares no file with anything, and returns the number of its jobs."""
    if target.resolve().is_relative_to(folder.path.resolve()):
        raise HarvesterError(f"{target.resolve()} is inside the folder that is being copied")
    return write_backup(folder, target.resolve())


def write_backup(
    folder: MemberFolder,
    target: Path,
    *,
    links_chunks: bool = False,
    previous: Path | None = None,
    make_room: MakeRoom = lambda _: None,
) -> int:
    """Returns the number of jobs. The target appears whole or not at all.

    Files that have not changed become hard links to those of the `previous` backup. With `links_chunks`,
    chunks may also be links to the coordinator's own, which it never changes in place.
    """
    location = StorageLocation.remembered(folder.path)
    if not (folder.has_joined and (location.database or (location.own_folder / DATABASE).exists())):
        raise HarvesterError(
            f"{folder.path} holds no coordinator; run this on its machine, as its account or as root"
        )
    if any(target.is_relative_to((location.files / name).resolve()) for name in opening.FILE_FOLDERS):
        raise HarvesterError(f"{target} is inside the folder that is being copied")
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise HarvesterError(f"{target} is not empty, and a backup replaces nothing; name a new folder")
    site = folder.membership().public_key.hex()
    opening.require_files(location, site)
    target.parent.mkdir(parents=True, exist_ok=True)
    (partial_copy := disk.scratch_beside(target)).mkdir(mode=0o700)
    try:
        (files := StorageLocation(partial_copy).files).mkdir(mode=0o700)
        with locks.once_free(location.files / SWEEP_LOCK, shared=True):
            jobs = _copy_records(location, site, files / DATABASE, make_room)
            for name in opening.FILE_FOLDERS:
                twins = [StorageLocation(previous).files / name] if previous else []
                twins += [location.files / name] if links_chunks and name == "chunks" else []
                _copy(location.files / name, files / name, twins, make_room)
        for name in (folder.membership_file.name, address_book.FILE):
            _copy(folder.path / name, partial_copy / name, (), make_room)
        _copy_settings(folder.path / "config.toml", partial_copy / "config.toml")
        for made in (files, partial_copy):
            disk.sync(made)
        with suppress(FileNotFoundError):
            target.rmdir()
        partial_copy.rename(target)
    finally:
        disk.remove(partial_copy)
    disk.sync(target.parent)
    return jobs


def _copy_records(location: StorageLocation, site: str, target: Path, make_room: MakeRoom) -> int:
    own_file = location.own_folder / DATABASE
    try:
        if location.database:
            with (
                closing(opening.open_storage(location, site, is_patient=True)) as source,
                closing(SqliteDatabase(target, create=True)) as empty,
            ):
                copy_tables(source, empty, make_room)
        else:
            make_room(sum(path.stat().st_size for path in own_file.parent.glob(f"{DATABASE}*")))
            with closing(connect(own_file)) as live, closing(connect(target)) as copy:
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
        raise HarvesterError(f"could not copy {location.database or own_file}: {error}") from error
    return sum(isinstance(row, Job) for row in rows)


def _copy_settings(source: Path, target: Path) -> None:
    """Leaves out where the site is stored. That would lead the copy to the original, and hold a password."""
    import tomlkit

    if not source.exists():
        return
    try:
        document = tomlkit.parse(decode_typed(source.read_bytes()))
    except ValueError as error:
        raise HarvesterError(f"{source}: {error}; correct that file") from None
    for table in (document, document.get("coordinator")):
        for key in ("database", "data"):
            if isinstance(table, dict):
                table.pop(key, None)
    disk.write_atomically(target, tomlkit.dumps(document).encode())


def _copy(source: Path, target: Path, twins: Sequence[Path], make_room: MakeRoom) -> None:
    """Copies a file or a folder. `twins` are places that may hold the same, to be linked to instead."""
    if source.is_dir():
        target.mkdir(mode=0o700)
        for name in os.listdir(source):
            if not name.startswith("."):  # Still being written.
                _copy(source / name, target / name, [twin / name for twin in twins], make_room)
        disk.sync(target)
        return
    try:
        found = source.stat()
    except FileNotFoundError:
        return
    if not any(_link_if_same(twin, found, target) for twin in twins):
        make_room(found.st_size)
        shutil.copy(source, target)
        # This is the time from before the copy, so a file that has grown meanwhile counts as changed.
        os.utime(target, ns=(found.st_atime_ns, found.st_mtime_ns))
        disk.sync(target)


def _link_if_same(twin: Path, original: os.stat_result, target: Path) -> bool:
    try:
        found = twin.stat()
        if (found.st_size, int(found.st_mtime)) != (original.st_size, int(original.st_mtime)):
            return False
        os.link(twin, target)
    except OSError:  # It is missing, or on another disk, or that disk has no hard links.
        return False
    return True
