"""The settings that a coordinator gives to its agents, and what each agent has made of them."""

from enum import StrEnum

from msgspec import Struct

from harvester.model.fields import LongText, ShortText

SettingValues = tuple[tuple[ShortText, LongText], ...]
"""Each setting's name comes with its value, as the admin typed it."""


class SettingStatus(StrEnum):
    APPLIED = "applied"
    LIMITED = "limited"
    """The value is beyond the machine's range, so the nearest one within it is in force."""
    REFUSED = "refused"
    """The machine's own value stays in force."""
    PENDING = "pending"
    """The machine has not answered yet."""


class SettingAnswer(Struct, frozen=True, array_like=True):
    """What an agent has done with one value."""

    name: ShortText
    value: LongText
    status: SettingStatus
    detail: LongText = ""


class MachineSettingView(Struct, frozen=True):
    machine: str
    status: SettingStatus
    detail: str = ""


class SettingView(Struct, frozen=True):
    key: str
    value: str
    label: str | None
    """This is None for a setting of the whole pool."""
    site: str
    machines: list[MachineSettingView]
    """These machines are given this value, rather than another label's."""
