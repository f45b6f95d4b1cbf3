"""Opens a site's database and folder of files, and refuses those that are not the site's own."""

from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct

from harvester.config.database_url import DatabaseUrl
from harvester.config.storage_location import StorageLocation
from harvester.errors import HarvesterError
from harvester.host import paths
from harvester.host.versioned_file import VersionedFile
from harvester_coordinator.storage.database import Database
from harvester_coordinator.storage.sqlite import DATABASE, SqliteDatabase

if TYPE_CHECKING:
    from harvester_coordinator.storage.postgres import PostgresDatabase

FILE_FOLDERS = ("chunks", "output")
EPOCHS_FOLDER = "epochs"
"""This exists only in a folder that the leader of a site in PostgreSQL has used."""
_OWNER_FILE = "site.json"


class _Owner(Struct):
    """This marks a folder of files as one site's. An empty mount point can then be told from the folder."""

    site: str
    place: str
    """This is the machine and the path at which the folder was marked."""


def open_storage(location: StorageLocation, site: str, *, is_patient: bool = False) -> Database:
    """Opens the database of a site that exists. `site` is its coordinator's public key."""
    if location.database is None:
        require_files(location, site)
        _refuse_the_files_of_another_copy(location)
        return SqliteDatabase(location.own_folder / DATABASE)
    database = connect_postgres(location.database, site, is_patient=is_patient)
    try:
        _require_records(location, database)
        require_files(location, site)
    except HarvesterError:
        database.close()
        raise
    return database


def connect_postgres(url: DatabaseUrl, site: str | None, *, is_patient: bool = True) -> "PostgresDatabase":
    """Opens a database that is empty or this site's. A site that has no key yet is None."""
    try:
        from harvester_coordinator.storage import postgres
    except ImportError as error:
        raise HarvesterError(
            "PostgreSQL needs psycopg, which is missing here; install 'idle-harvester[postgres]'"
        ) from error
    patience_s = postgres.LONG_PATIENCE_S if is_patient else postgres.PATIENCE_S
    database = postgres.PostgresDatabase(url, patience_s=patience_s)
    if database.contents and database.contents.site != site:
        database.close()
        raise HarvesterError(
            f"the database {url} holds another pool or site; name an empty database, "
            "or start a standby from a copy of that coordinator's member folder"
        )
    return database


def check_files_are_free(location: StorageLocation, site: str | None) -> None:
    """Refuses a folder that another site uses, since a sweep would delete that site's files."""
    if location.data is None:
        return
    owner = _owner_file(location.data).read()
    if owner.site != site if owner else any((location.data / name).exists() for name in FILE_FOLDERS):
        raise HarvesterError(f"{location.data} holds the files of another pool or site; name an empty folder")


def claim_files(location: StorageLocation, site: str) -> None:
    check_files_are_free(location, site)
    if location.data or location.database:
        location.files.mkdir(mode=0o700, parents=True, exist_ok=True)
        _owner_file(location.files).write(_Owner(site, _place_of(location.files)))


def release_files(location: StorageLocation) -> None:
    """Makes sure that a folder whose files have been moved is not used again by mistake."""
    _owner_file(location.files).path.unlink(missing_ok=True)


def _require_records(location: StorageLocation, database: "PostgresDatabase") -> None:
    own_file = location.own_folder / DATABASE
    if database.contents and not database.contents.is_complete:
        raise HarvesterError(
            f"the move to {database.url} has not finished; run `harvester move-storage` again as before"
        )
    if database.contents and own_file.exists():
        raise HarvesterError(
            f"both {own_file} and the database {database.url} hold this site; "
            "leave out --database to use the first, or remove the first to use the second"
        )
    if own_file.exists():
        raise HarvesterError(
            f"the database {database.url} is empty, and this pool is in {own_file}; "
            "move it there with `harvester move-storage`, or leave out --database"
        )
    if not database.contents:
        raise HarvesterError(
            f"the database {database.url} is empty, but {location.member_folder} has had a pool, and the "
            "coordinator will not start empty; name the pool's database, or restore the pool from a backup"
        )


def _refuse_the_files_of_another_copy(location: StorageLocation) -> None:
    """A restored backup has its original's key, and a sweep by its records would delete all newer files."""
    has_own_files = any((location.own_folder / name).exists() for name in FILE_FOLDERS)
    if location.data and has_own_files and StorageLocation.remembered(location.member_folder).data is None:
        raise HarvesterError(
            f"{location.member_folder} has its own files, as a restored backup does, and {location.data} has "
            "those of another copy of this site; leave out --data"
        )


def require_files(location: StorageLocation, site: str) -> None:
    if not (location.data or location.database):
        return
    if (owner := _owner_file(location.files).read()) is None:
        raise HarvesterError(
            f"{location.files} does not hold this site's files; mount it, name the right folder with --data, "
            "or move the files there with `harvester move-storage`"
        )
    if owner.site != site:
        raise HarvesterError(
            f"{location.files} holds the files of another pool or site; name the right folder with --data"
        )
    if location.data is None and owner.place != _place_of(location.files):
        raise HarvesterError(
            f"{location.files} has been copied or moved, and a standby must share its files; put the site's "
            f"latest chunks, output and {_OWNER_FILE} in a shared folder, and name that with --data"
        )


def _place_of(folder: Path) -> str:
    return f"{paths.machine_id()}:{folder.resolve()}"


def _owner_file(folder: Path) -> VersionedFile[_Owner]:
    return VersionedFile(folder / _OWNER_FILE, _Owner, remedy="restore the pool from a backup")
