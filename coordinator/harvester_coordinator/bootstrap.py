"""Makes a pool or a site on a coordinator's first start, and opens it on every later one."""

from contextlib import closing
from pathlib import Path

from msgspec.structs import replace

from harvester.errors import HarvesterError
from harvester.membership import address_book, certificates
from harvester.membership.enrolment import found
from harvester.membership.member import MemberFolder, Membership
from harvester.model import Role, Site
from harvester.protocol.address import Address
from harvester_checkpoint.store import disk
from harvester_coordinator.membership.member_record import Member
from harvester_coordinator.storage.database import Database, SiteRecord
from harvester_coordinator.storage.sqlite import DATABASE, SqliteDatabase

_NEW_DATABASE = "pool.db.new"


def open_pool(
    folder: MemberFolder, data: Path, name: str | None, listen: Address
) -> tuple[Membership, Database]:
    """Opens the site, and founds it first if need be.

    A site exists once its key file does. The database is made under another name before that, and renamed
    after.
    """
    if not (folder.has_joined and folder.membership().has_own_coordinator):
        if (data / DATABASE).exists():
            raise HarvesterError(
                f"{folder.path} has a pool's database but not its keys; restore member.json from a backup, "
                "or move the folder aside to found a new pool"
            )
        member = folder.membership() if folder.has_joined else found(name or "admin", listen)
        if member.role is not Role.ADMIN:
            member = _note_sponsor(folder, member)
        own = replace(
            member, coordinator_key=member.public_key, address=str(listen), has_own_coordinator=True
        )
        _create_database(data / _NEW_DATABASE, own)
        folder.save(own)
    if (data / _NEW_DATABASE).exists() and not (data / DATABASE).exists():
        (data / _NEW_DATABASE).rename(data / DATABASE)
        disk.sync(data)
    return folder.membership(), SqliteDatabase(data / DATABASE)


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
