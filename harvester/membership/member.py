"""Manages a member's folder, which holds its keys, settings and data."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec import Struct

from harvester.errors import HarvesterError
from harvester.host import locks, paths
from harvester.host.versioned_file import VersionedFile
from harvester.membership.stored_addresses import StoredAddresses
from harvester.model import Certificate, Key, Role, Site
from harvester.protocol.address import Addresses
from harvester.protocol.transport import Endpoint

HOW_TO_GET_A_POOL = (
    "join one with `harvester join TOKEN`, or start one with `harvester coordinator` or `harvester install`"
)


class Membership(Struct, frozen=True, dict=True):
    """A member's keys and certificate, and the address of its coordinator. It is stored in `member.json`."""

    name: str
    role: Role
    public_key: Key
    secret_key: Key
    pool_key: Key
    coordinator_key: Key
    address: str
    """Several addresses are separated by commas."""
    invitation: bytes
    claim: bytes
    pool_seed: Key | None = None
    """This is the secret of the pool's key. Only the admin who founded the pool has it."""
    has_own_coordinator: bool = False
    """This is set at the first start of a coordinator from this folder."""
    sponsor_key: Key | None = None
    """This is the key of the coordinator at which this one joined."""
    agent_beside: Certificate | None = None
    """On a desktop that is its own coordinator, this is the certificate of its agent."""

    @property
    def endpoint(self) -> Endpoint:
        """Returns the way to this member's coordinator. One that came from a folder follows its changes."""
        addresses = Addresses.parse(self.address)
        source = vars(self).get("address_source")
        return Endpoint(addresses, self.coordinator_key, self.public_key, self.secret_key, source)

    def endpoint_at(self, site: Site) -> Endpoint:
        return Endpoint(Addresses.parse(site.address), site.key, self.public_key, self.secret_key)


class MemberFolder:
    """The folder that `HARVESTER_HOME` names, or else the usual one of this account."""

    def __init__(self, path: Path) -> None:
        self.path = path.expanduser().absolute()
        self.membership_file = self.path / "member.json"
        self.following = self.path / "following"
        """This exists only while batch jobs are followed, or there is something to tell about them."""
        remedy = "restore it from a copy, or remove it and join again"
        self._file = VersionedFile(self.membership_file, Membership, remedy=remedy)

    @classmethod
    def locate(cls) -> "MemberFolder":
        return cls(paths.chosen_member_folder() or paths.usual_member_folder())

    @classmethod
    def for_commands(cls, *, as_admin: bool = False) -> "MemberFolder":
        """Returns the folder for a command.

        A user whose own membership would not do acts as an installed coordinator, if they can read its key.
        """
        own = cls.locate()
        would_do = (Role.ADMIN,) if as_admin else (Role.ADMIN, Role.COORDINATOR, Role.USER)
        if paths.chosen_member_folder() or (own.has_joined and own.membership().role in would_do):
            return own
        installed = (cls(layout.coordinator) for layout in paths.installations())
        return next((each for each in installed if os.access(each.membership_file, os.R_OK)), own)

    @property
    def has_joined(self) -> bool:
        return self.membership_file.exists()

    def membership(self) -> Membership:
        if (membership := self._file.read()) is None:
            raise HarvesterError(f"no pool is joined (no key in {self.path}); {HOW_TO_GET_A_POOL}")
        # This is no field, so it is neither stored nor passed on to a changed copy.
        vars(membership)["address_source"] = StoredAddresses(
            self.membership_file, membership.coordinator_key, membership.address
        )
        return membership

    def give_back(self, file: Path) -> None:
        """Gives a file that root has just written here to the folder's owner, whose daemon may be running."""
        if sys.platform != "win32" and os.geteuid() == 0:
            owner = self.path.stat()
            os.chown(file, owner.st_uid, owner.st_gid, follow_symlinks=False)

    def save(self, membership: Membership) -> None:
        self.make()
        self._file.write(membership)

    def make(self, *names: str) -> Path:
        """Makes the folder, or one inside it, and closes it to other accounts."""
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder = self.path.joinpath(*names)
        folder.mkdir(mode=0o700, exist_ok=True)
        return folder

    @contextmanager
    def exclusively(self, daemon: str) -> Iterator[Path]:
        """Locks a daemon's data folder, so that no second daemon of its kind can use it at the same time."""
        folder = self.make(daemon)
        with locks.if_free(folder / "lock") as is_ours:
            if not is_ours:
                raise HarvesterError(
                    f"another {daemon} is already running from {self.path}; "
                    "stop it, or give this one its own HARVESTER_HOME"
                )
            yield folder
