"""Makes a pool or a site on a coordinator's first start, and opens it on every later one."""

from contextlib import closing
from pathlib import Path

from msgspec.structs import replace

from harvester.config.database_url import DatabaseUrl
from harvester.config.storage_location import StorageLocation
from harvester.errors import HarvesterError
from harvester.membership import address_book, certificates
from harvester.membership.enrolment import found
from harvester.membership.member import MemberFolder, Membership
from harvester.model import Role, Site
from harvester.protocol.address import Address
from harvester_checkpoint.store import disk
from harvester_coordinator.membership.member_record import Member
from harvester_coordinator.storage import opening
from harvester_coordinator.storage.copying import copy_tables
from harvester_coordinator.storage.database import Database, SiteRecord
from harvester_coordinator.storage.errors import StorageError
from harvester_coordinator.storage.sqlite import DATABASE, SqliteDatabase

_NEW_DATABASE = "pool.db.new"


def open_pool(
    folder: MemberFolder, location: StorageLocation, name: str | None, listen: Address
) -> tuple[Membership, Database]:
    """Opens the site, and founds it first if need be.

    A site exists once its key file does. Its first records are written to a file of their own before that,
    and put in their place after. So an empty database is filled only while that file exists.
    """
    if not (folder.has_joined and folder.membership().has_own_coordinator):
        _found(folder, location, name, listen)
    membership = folder.membership()
    site = membership.public_key.hex()
    if (location.own_folder / _NEW_DATABASE).exists() and not (location.own_folder / DATABASE).exists():
        _put_in_place(location, site)
    database = opening.open_storage(location, site)
    location.remember()
    return membership, database


def _found(folder: MemberFolder, location: StorageLocation, name: str | None, listen: Address) -> None:
    if (location.own_folder / DATABASE).exists() or StorageLocation.remembered(folder.path).database:
        raise HarvesterError(
            f"{folder.path} has a pool's database but not its keys; restore member.json from a backup, "
            "or move the folder aside to found a new pool"
        )
    member = folder.membership() if folder.has_joined else found(name or "admin", listen)
    if location.database:
        opening.connect_postgres(location.database, None).close()
    opening.check_files_are_free(location, None)
    if member.pool_seed is None:
        member = _note_sponsor(folder, member)
    own = replace(member, coordinator_key=member.public_key, address=str(listen), has_own_coordinator=True)
    _create_database(location.own_folder / _NEW_DATABASE, own)
    folder.save(own)


def _put_in_place(location: StorageLocation, site: str) -> None:
    first_records = location.own_folder / _NEW_DATABASE
    opening.claim_files(location, site)
    if location.database:
        _fill_postgres(location.database, site, first_records)
        location.remember()
        first_records.unlink()
    else:
        location.remember()
        first_records.rename(location.own_folder / DATABASE)
    disk.sync(location.own_folder)


def _fill_postgres(url: DatabaseUrl, site: str, first_records: Path) -> None:
    with (
        closing(opening.connect_postgres(url, site)) as target,
        closing(SqliteDatabase(first_records)) as source,
    ):
        if not (target.contents and target.contents.is_complete):
            try:
                target.create(site)
                copy_tables(source, target)
                target.complete()
            except StorageError as error:
                raise HarvesterError(
                    f"could not make the pool's tables in {url}: {error}; "
                    "name an empty database that this user owns"
                ) from error


def _create_database(path: Path, own: Membership) -> None:
    for leftover in path.parent.glob(f"{path.name}*"):
        leftover.unlink()
    with closing(SqliteDatabase(path, create=True)) as database:
        database.store(SiteRecord(own.address))
        database.store(
            Member(
                own.public_key.hex(), own.name, own.role, certificates.Certificate(own.invitation, own.claim)
            )
        )
        database.commit()


def _note_sponsor(folder: MemberFolder, joined: Membership) -> Membership:
    """Notes the coordinator at which this one joined, from which it will learn of the rest of the pool."""
    if joined.role is not Role.COORDINATOR:
        raise HarvesterError(
            f"{folder.path} belongs to the pool at {joined.address}, with the role {joined.role}; "
            "give a new coordinator its own HARVESTER_HOME"
        )
    address_book.write(folder.path, [Site(joined.coordinator_key, "the pool", joined.address)])
    return replace(joined, sponsor_key=joined.coordinator_key)
