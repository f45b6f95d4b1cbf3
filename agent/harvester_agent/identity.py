"""Ties an installed agent's key to the machine that made it, so that a cloned disk enrols anew."""

import logging
import os
import socket

import msgspec
from msgspec import Struct

from harvester.errors import HarvesterError
from harvester.host import network_cards, paths
from harvester.host.versioned_file import VersionedFile
from harvester.membership.member import MemberFolder, Membership
from harvester.membership.tokens import Token
from harvester_agent.owner import cpu_time_file, idle_history_file
from harvester_checkpoint.store.blobs import digest_of

FILE = "enrolment.json"

_log = logging.getLogger(__name__)


class Fingerprint(Struct, frozen=True):
    machine_id: str
    """A cloned disk may keep this id, so the network cards count too."""
    cards: frozenset[str]

    def is_of_the_same_machine(self, other: "Fingerprint") -> bool:
        """Compares two fingerprints.

        One card in common is enough, since cards come and go with docks and repairs.
        """
        cards_differ = self.cards and other.cards and self.cards.isdisjoint(other.cards)
        return self.machine_id == other.machine_id and not cards_differ


class _Record(Struct):
    token: str
    made_on: Fingerprint


def remember(folder: MemberFolder, token: Token, made_on: Fingerprint) -> None:
    VersionedFile(folder.path / FILE, _Record).write(_Record(str(token), made_on))


def made_on(folder: MemberFolder) -> Fingerprint | None:
    return record.made_on if (record := _recall(folder)) else None


def own_membership(folder: MemberFolder) -> Membership:
    if (record := _recall(folder)) and not record.made_on.is_of_the_same_machine(here := fingerprint()):
        from harvester.membership.enrolment import enrol

        token = Token.parse(record.token)
        try:
            folder.save(enrol(token, installation=installation_of(folder), is_a_copy=True))
        except HarvesterError as error:
            raise HarvesterError(
                f"this disk is a copy of another machine's, and cannot enrol anew: {error} "
                "(`harvester install TOKEN` takes a new token)"
            ) from error
        for name in (cpu_time_file.FILE, idle_history_file.FILE):
            (folder.path / "agent" / name).unlink(missing_ok=True)
        remember(folder, token, here)
        _log.info(
            "this disk is a copy of another machine's, so it has enrolled as %s", folder.membership().name
        )
    return folder.membership()


def installation_of(folder: MemberFolder) -> str:
    """Returns a name for this folder on this machine, by which a pool knows a revoked agent again."""
    here = fingerprint()
    marks = (here.machine_id, sorted(here.cards), socket.gethostname(), os.fsencode(folder.path))
    return digest_of(msgspec.msgpack.encode(marks))[:16].hex()


def fingerprint() -> Fingerprint:
    return Fingerprint(paths.machine_id(), network_cards.addresses())


def _recall(folder: MemberFolder) -> _Record | None:
    return VersionedFile(folder.path / FILE, _Record).read()
