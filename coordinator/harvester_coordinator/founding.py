"""Makes a pool on a coordinator's first start, and opens it on every later one."""

import time
from contextlib import closing
from pathlib import Path

from harvester import trust
from harvester.address import Address
from harvester.errors import HarvesterError
from harvester.member import MemberFolder, Membership
from harvester.model import Role
from harvester_checkpoint import disk
from harvester_coordinator.database import DATABASE, Database, Site
from harvester_coordinator.roster import Member

_DRAFT = "pool.db.new"


def open_pool(folder: MemberFolder, data: Path, name: str, listen: Address) -> tuple[Membership, Database]:
    """The key file makes a pool exist. The database is drafted before it, and put in place after it."""
    if not folder.has_joined:
        if (data / DATABASE).exists():
            raise HarvesterError(
                f"{folder.path} has a pool's database but not its keys; restore member.json from a backup, "
                "or move the folder aside to found a new pool"
            )
        folder.save(_found(data / _DRAFT, name, listen))
    membership = folder.membership()
    if membership.role is not Role.ADMIN:
        raise HarvesterError(
            f"{folder.path} belongs to the pool at {membership.address}; "
            "give a new coordinator its own HARVESTER_HOME"
        )
    if (data / _DRAFT).exists() and not (data / DATABASE).exists():
        (data / _DRAFT).rename(data / DATABASE)
        disk.sync(data)
    return membership, Database(data / DATABASE)


def _found(draft: Path, name: str, listen: Address) -> Membership:
    pool_seed, invitation_seed = trust.new_seed(), trust.new_seed()
    keys = trust.connection_keys(trust.new_seed())
    invitation = trust.Invitation(trust.signing_key(invitation_seed), Role.ADMIN, name, time.time())
    certificate = trust.Certificate(
        trust.sign(invitation, pool_seed), trust.sign(trust.Claim(keys.public, name), invitation_seed)
    )
    for leftover in draft.parent.glob(f"{draft.name}*"):
        leftover.unlink()
    with closing(Database(draft, create=True)) as database:
        database.store(Site(str(listen)))
        database.store(Member(keys.public.hex(), name, Role.ADMIN, certificate))
        database.commit()
    return Membership(
        name=name,
        role=Role.ADMIN,
        public_key=keys.public,
        secret_key=keys.secret,
        pool_key=trust.signing_key(pool_seed),
        coordinator_key=keys.public,
        address=str(listen),
        invitation=certificate.invitation,
        claim=certificate.claim,
        pool_seed=pool_seed,
    )
