"""Keeps what only a user's home knows of them: their devices, a suspension, and their membership's end.

A person is identified for good by the key that they first joined with. Their jobs, chunks and quota are
stored under that key, even after the device that held it has been revoked.
"""

from collections.abc import Callable, Iterable

from msgspec import Struct

from harvester.errors import ErrorCode, RequestError
from harvester.formatting.moments import format_moment
from harvester.formatting.text import suggestion
from harvester.membership import certificates
from harvester.model.views import DeviceView
from harvester_coordinator.membership.member_record import Member

FIRST_DEVICE = "first"
DEVICES_MAX = 16
"""A person may have this many working devices and open tokens. As many former ones are remembered."""


class Device(Struct):
    name: str
    key: str = ""
    """The device connects with this key. It is empty until the device has joined."""
    token_key: bytes = b""
    """The seed in the device's token signs with this key. The first device has none."""
    token_expires_at: float = 0.0
    is_revoked: bool = False
    invited_by: str = ""
    """This is the key of the member who made the token: the person, or an admin who replaced their key."""

    @property
    def token_connection_key(self) -> str:
        return certificates.connection_key_of(self.token_key).hex() if self.token_key else ""

    def state(self, wall_time: float) -> str:
        if self.is_revoked:
            return "revoked"
        if self.key:
            return "active"
        return "expired" if wall_time > self.token_expires_at else "invited"

    def is_current(self, wall_time: float) -> bool:
        return self.state(wall_time) in ("active", "invited")


class Person(Struct):
    """A user who has no such record has one device, no suspension and no end date."""

    key: str
    devices: list[Device]
    suspension: str = ""
    """While the person is suspended, this says by whom and why."""
    ends_at: float | None = None
    jobs_held_for: str = ""
    """The core has held the person's jobs for this reason."""

    def has_ended(self, wall_time: float) -> bool:
        return self.ends_at is not None and wall_time >= self.ends_at

    def state(self, wall_time: float) -> str:
        if self.has_ended(wall_time):
            return "ended"
        return "suspended" if self.suspension else "active"

    def reason_to_hold_jobs(self, wall_time: float) -> str:
        if self.has_ended(wall_time):
            return "its user's membership has ended"
        return f"its user was {self.suspension}" if self.suspension else ""


class People:
    def __init__(self, records: Iterable[Person], store: Callable[[Person], None]) -> None:
        self._store = store
        self._people = {person.key: person for person in records}
        self._owners: dict[str, str] = {}
        """This maps the keys of devices, and of their tokens, to their person's key."""
        for person in self._people.values():
            self._index(person)

    def owner_of(self, connection_key: str) -> str | None:
        return self._owners.get(connection_key)

    def is_awaited(self, token_key: str) -> bool:
        """Says whether this is the key of a token whose device has not joined yet."""
        devices = self._people[self._owners[token_key]].devices
        return any(each.token_connection_key == token_key and not each.key for each in devices)

    def of(self, member: Member) -> Person:
        return self._people.get(member.key) or Person(member.key, [Device(FIRST_DEVICE, member.key)])

    def check_device(self, member: Member, connection_key: str) -> None:
        device = next((each for each in self.of(member).devices if each.key == connection_key), None)
        if device is None and connection_key != member.key:
            raise RequestError("a token is good only for `harvester join`", ErrorCode.DENIED)
        if device is None or device.is_revoked:
            raise RequestError(
                f"this device of {member.name}'s was revoked; run `harvester devices --add NAME` on another, "
                "or ask the pool's admin to replace your key",
                ErrorCode.REVOKED,
            )

    def check_not_ended(self, member: Member, wall_time: float) -> None:
        person = self.of(member)
        if person.ends_at is not None and person.has_ended(wall_time):
            raise RequestError(
                f"{member.name}'s membership ended on {format_moment(person.ends_at)}; unfinished jobs are "
                "held and results are kept, and the pool's admin can fetch them or run `harvester extend`",
                ErrorCode.DENIED,
            )

    def check_not_suspended(self, member: Member) -> None:
        if suspension := self.of(member).suspension:
            raise RequestError(
                f"{member.name} was {suspension}; until the pool's admin lifts that, you can only "
                "look at your jobs, fetch their results and cancel them",
                ErrorCode.DENIED,
            )

    def set_suspension(self, member: Member, suspension: str) -> None:
        person = self.of(member)
        person.suspension = suspension
        self._keep(person)

    def set_end(self, member: Member, ends_at: float | None) -> None:
        person = self.of(member)
        person.ends_at = ends_at
        self._keep(person)

    def take_changed_holds(self, wall_time: float) -> list[Person]:
        """Returns the people whose jobs must now be held or released, with `jobs_held_for` up to date."""
        changed = []
        for person in self._people.values():
            if (reason := person.reason_to_hold_jobs(wall_time)) != person.jobs_held_for:
                person.jobs_held_for = reason
                self._store(person)
                changed.append(person)
        return changed

    def invite_device(self, member: Member, device: Device, wall_time: float) -> None:
        person = self.of(member)
        current = [each for each in person.devices if each.is_current(wall_time)]
        if any(each.name == device.name for each in current):
            raise RequestError(
                f"{member.name} has a device called {device.name}; choose another name, or revoke that one"
            )
        if len(current) >= DEVICES_MAX:
            raise RequestError(f"{member.name} has {DEVICES_MAX} devices, which is the most; revoke one")
        former = [each for each in person.devices if not each.is_current(wall_time)]
        for forgotten in former[:-DEVICES_MAX]:
            self._owners.pop(forgotten.key, None)
            self._owners.pop(forgotten.token_connection_key, None)
        person.devices = [*former[-DEVICES_MAX:], *current, device]
        self._keep(person)

    def revoke_device(self, member: Member, name: str, wall_time: float) -> None:
        person = self.of(member)
        named = [each for each in person.devices if each.name == name]
        if not named:
            names = {each.name for each in person.devices}
            raise RequestError(f"{member.name} has no device {name!r}; {suggestion(name, names)}")
        if [each.name for each in person.devices if each.state(wall_time) == "active"] == [name]:
            raise RequestError(
                f"{name} is {member.name}'s only device; add another first, "
                "or have the pool's admin run `harvester replace-key`"
            )
        for device in named:
            device.is_revoked = True
        self._keep(person)

    def revoke_all_devices(self, member: Member) -> None:
        person = self.of(member)
        for device in person.devices:
            device.is_revoked = True
        self._keep(person)

    def close_tokens_made_by(self, admin: Member) -> None:
        for person in self._people.values():
            for device in person.devices:
                if device.invited_by == admin.key and not device.key:
                    device.is_revoked = True
                    self._store(person)

    def join(
        self, member: Member, token_key: str, claim: bytes, wall_time: float, is_known: Callable[[str], bool]
    ) -> Device:
        """Enrols the device whose token has made this connection. A repeat changes nothing."""
        person = self.of(member)
        device = next((each for each in person.devices if each.token_connection_key == token_key), None)
        if device is None:
            raise RequestError("joining takes a token", ErrorCode.DENIED)
        key = certificates.verify(claim, device.token_key, certificates.Claim).key.hex()
        state = device.state(wall_time)
        if state == "active" and device.key == key:
            return device
        if state != "invited":
            problem = {"active": "has been used", "expired": "has expired", "revoked": "was revoked"}[state]
            raise RequestError(f"this device's token {problem}; get a new one", ErrorCode.DENIED)
        if is_known(key):
            raise RequestError("that key is already enrolled", ErrorCode.DENIED)
        device.key = key
        self._keep(person)
        return device

    def device_views(self, member: Member, wall_time: float) -> list[DeviceView]:
        return [DeviceView(each.name, each.state(wall_time), each.key) for each in self.of(member).devices]

    def _keep(self, person: Person) -> None:
        self._people[person.key] = person
        self._index(person)
        self._store(person)

    def _index(self, person: Person) -> None:
        for device in person.devices:
            for key in filter(None, (device.key, device.token_connection_key)):
                self._owners[key] = person.key
