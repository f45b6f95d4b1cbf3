"""Decides where a coordinator listens, and which addresses its members are given."""

import socket
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from harvester.config.coordinator import CoordinatorSettings
from harvester.config.storage_location import StorageLocation
from harvester.host.versioned_file import VersionedFile
from harvester.membership.member import MemberFolder
from harvester.protocol import name_resolution
from harvester.protocol.address import DEFAULT_PORT, EVERY_INTERFACE, Address, Addresses
from harvester.protocol.transport import Listener
from harvester_coordinator.storage.database import SiteRecord


class Socket(NamedTuple):
    """A coordinator's open port."""

    listener: Listener
    bound: Address
    advertise: str | None
    """This is the `advertise` setting, as it is given now or was last time."""


class _LastStart(Struct):
    """Each coordinator of a site in PostgreSQL keeps this itself, since each has an address of its own."""

    member_folder: str
    listen: str
    advertise: str | None


def first_address(settings: CoordinatorSettings) -> Address:
    return settings.listen or Address(EVERY_INTERFACE[0], DEFAULT_PORT)


def listen_alone(
    folder: MemberFolder, location: StorageLocation, settings: CoordinatorSettings, record: SiteRecord
) -> Socket:
    """Opens the port of a site's only coordinator, whose last address is in the site's record."""
    opened = _open(folder, settings, Address.parse(record.listen), record.advertise)
    if not settings.advertise and record.listen != str(opened.bound):
        opened = opened._replace(advertise=None)
    record.advertise = opened.advertise
    _last_start_file(location).path.unlink(missing_ok=True)
    _tell_own_commands(folder, opened)
    return opened


def listen_as_standby(
    folder: MemberFolder, location: StorageLocation, settings: CoordinatorSettings, record: SiteRecord | None
) -> Socket:
    """Opens the port of one of a site's coordinators. `record` is None if the database was not read."""
    file = _last_start_file(location)
    last = file.read() or _LastStart(
        str(folder.path), record.listen if record else str(first_address(settings)), None
    )
    listen = Address.parse(last.listen)
    if settings.listen and last.member_folder != str(folder.path):
        listen = settings.listen  # In a copy of the folder, port 0 must not mean the original's port.
    opened = _open(folder, settings, listen, (record and record.advertise) or last.advertise)
    if (this := _LastStart(str(folder.path), str(opened.bound), opened.advertise)) != file.read():
        file.write(this)
    _tell_own_commands(folder, opened)
    return opened


def advertised(record: SiteRecord) -> Addresses:
    """Returns the addresses that tokens carry and other sites call."""
    if record.advertise:
        return Addresses.parse(record.advertise)
    bound = Address.parse(record.listen)
    return Addresses([Address(socket.gethostname(), bound.port) if bound.host in EVERY_INTERFACE else bound])


def own_first(addresses: Addresses) -> Addresses:
    """Puts this machine's addresses first, since a rank that runs here is known by the first."""
    return Addresses(sorted(addresses, key=lambda address: not _is_this_machine(address.host)))


def _open(
    folder: MemberFolder, settings: CoordinatorSettings, last: Address, advertise: str | None
) -> Socket:
    """Port 0 takes a free port at first, and the same one ever after."""
    wanted = settings.listen or last
    listen = wanted if wanted.port else Address(wanted.host, last.port)
    advertise = str(settings.advertise) if settings.advertise else advertise
    listener = Listener(_reachable(listen, advertise), folder.membership().secret_key, None)
    return Socket(listener, Address(listen.host, listener.port), advertise)


def _reachable(listen: Address, advertise: str | None) -> Address:
    """Adds IPv6 to `0.0.0.0` if that is the only way to an address that members are given."""
    if listen.host != EVERY_INTERFACE[0]:
        return listen
    hosts = [each.host for each in Addresses.parse(advertise)] if advertise else [socket.gethostname()]
    if any(map(name_resolution.has_only_ipv6, hosts)):
        return Address(name_resolution.EVERY_IPV4_AND_IPV6_INTERFACE, listen.port)
    return listen


def _tell_own_commands(folder: MemberFolder, opened: Socket) -> None:
    """Has the commands that use this folder call this coordinator, and the others that it advertises."""
    membership = folder.membership()
    if membership.address != str(opened.bound.from_here):
        folder.save(replace(membership, address=str(opened.bound.from_here)))
    if source := folder.membership().endpoint.source:
        source.learn(opened.advertise or "")


def _is_this_machine(host: str) -> bool:
    try:
        address = name_resolution.resolve(host)[0]
        with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as probe:
            probe.bind((address, 0))
    except OSError:
        return False
    return True


def _last_start_file(location: StorageLocation) -> VersionedFile[_LastStart]:
    return VersionedFile(location.own_folder / "listen.json", _LastStart)
