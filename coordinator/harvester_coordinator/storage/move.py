"""Moves a site's records from SQLite to PostgreSQL, and its files to another folder.

The steps are ordered so that, wherever the move is interrupted, at most one copy can be started:

1. The files and tables are copied and checked. PostgreSQL's copy is marked incomplete, so nobody can use it.
2. The member's folder remembers the new location. From here on the old copy is never opened.
3. The old copy is set aside, and the new one is marked complete.
"""

import filecmp
import os
import shutil
import sys
from contextlib import ExitStack, closing, suppress
from importlib import import_module
from pathlib import Path

from harvester.config.storage_location import StorageLocation
from harvester.errors import HarvesterError
from harvester.host import locks
from harvester.membership.member import MemberFolder
from harvester_checkpoint.store import disk
from harvester_coordinator.storage import opening
from harvester_coordinator.storage.backup import SWEEP_LOCK
from harvester_coordinator.storage.copying import copy_tables
from harvester_coordinator.storage.errors import StorageError
from harvester_coordinator.storage.sqlite import DATABASE

OLD_COPY = "before-the-move"


def act_as_the_owner(target: StorageLocation) -> None:
    """Turns root into the coordinator's account, so that the move works only if the coordinator will."""
    if sys.platform == "win32":
        return
    if os.geteuid() != 0 or (owner := target.member_folder.stat()).st_uid == 0:
        return
    with suppress(ImportError):  # That account may not be able to read the program.
        import_module("harvester_coordinator.storage.postgres")
    with suppress(PermissionError):  # Root has no rights on some shared folders.
        if target.data and not (target.data.exists() and any(target.data.iterdir())):
            target.data.mkdir(mode=0o700, parents=True, exist_ok=True)
            os.chown(target.data, owner.st_uid, owner.st_gid, follow_symlinks=False)
    os.environ["HOME"] = str(target.member_folder)
    os.setgroups([])
    os.setgid(owner.st_gid)
    os.setuid(owner.st_uid)


def move_storage(folder: MemberFolder, target: StorageLocation) -> None:
    site = folder.membership().public_key.hex()
    with ExitStack() as stack:
        if not stack.enter_context(locks.if_free(folder.make("coordinator") / "lock")):
            raise HarvesterError(f"the coordinator of {folder.path} is running; stop it first")
        source = StorageLocation.remembered(folder.path)
        if source.database and (
            str(source.database) != str(target.database) or source.data not in (None, target.data)
        ):  # A standby may be running on another machine.
            raise HarvesterError(
                f"this site is in {source.database} already; to move it again, move a backup of it"
            )
        if source.database:
            source = source.changed(target.database, None)  # The password may have changed.
        opening.check_files_are_free(target, site)
        try:
            if source != target:
                stack.enter_context(locks.once_free(source.files / SWEEP_LOCK))  # A backup may be running.
                _copy(source, target, site)
            _switch(target, site)
        except StorageError as error:
            raise HarvesterError(f"the move stopped: {error}; nothing is lost, so run this again") from error


def _copy(source: StorageLocation, target: StorageLocation, site: str) -> None:
    is_another_folder = source.files.resolve() != target.files.resolve()
    if is_another_folder and (target.files / opening.EPOCHS_FOLDER).exists():
        raise HarvesterError(
            f"{target.files} holds the files of another copy of this site, and a move replaces nothing; "
            "name an empty folder"
        )
    with ExitStack() as stack:
        old = stack.enter_context(closing(opening.open_storage(source, site, is_patient=True)))
        old.load()  # This refuses a damaged database.
        if target.database and not source.database:
            new = stack.enter_context(closing(opening.connect_postgres(target.database, site)))
            if new.contents and new.contents.is_complete:
                raise HarvesterError(
                    f"the database {new.url} holds this site already, and a move replaces nothing; "
                    "name an empty database"
                )
            new.create(site)
            copy_tables(old, new)
    opening.claim_files(target, site)
    (target.files / SWEEP_LOCK).touch(0o600)  # A backup by root must find it there, or it would be root's.
    if is_another_folder:
        for name in opening.FILE_FOLDERS:
            _mirror(source.files / name, target.files / name)
        disk.sync(target.files)
    target.remember()
    if is_another_folder:
        opening.release_files(source)


def _mirror(source: Path, target: Path) -> None:
    """Makes the target folder the same as the source. It may hold what an interrupted move has left."""
    target.mkdir(mode=0o700, exist_ok=True)
    names = set(os.listdir(source)) if source.exists() else set()
    for name in set(os.listdir(target)) - names:
        disk.remove(target / name)
    for name in names:
        original = source / name
        copy = target / name
        if original.is_dir():
            _mirror(original, copy)
            continue
        if not (copy.exists() and filecmp.cmp(original, copy, shallow=False)):
            shutil.copy(original, copy)
            if not filecmp.cmp(original, copy, shallow=False):
                raise HarvesterError(f"{copy} differs from what was written to it; check that disk")
        disk.sync(copy)
    disk.sync(target)


def _switch(target: StorageLocation, site: str) -> None:
    own = target.own_folder
    names = [*(opening.FILE_FOLDERS if target.data else ())]
    names += (f"{DATABASE}{ending}" for ending in ("", "-wal", "-shm") if target.database)
    for name in (name for name in names if (own / name).exists()):
        (own / OLD_COPY).mkdir(mode=0o700, exist_ok=True)
        (own / name).rename(own / OLD_COPY / name)
    disk.sync(own)
    if target.database:
        with closing(opening.connect_postgres(target.database, site)) as database:
            if database.contents:
                database.complete()
    with closing(opening.open_storage(target, site, is_patient=True)) as moved:
        moved.load()
    target.remember()  # The password may be another than in the move that this one finishes.
