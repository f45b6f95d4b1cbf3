"""The messages by which the admin looks after the machines."""

from typing import Annotated

from msgspec import Meta

from harvester.model import Hex, LongText, ShortText
from harvester.model.central_settings import SettingView
from harvester.model.views import Finding
from harvester.protocol.messages.base import Reply, Request

MachineNames = Annotated[tuple[ShortText, ...], Meta(max_length=10_000)]


class Label(Request, frozen=True):
    """Gives a label to some of the site's machines, or takes it from them. The reply is `Done`."""

    machines: MachineNames
    label: ShortText
    remove: bool = False


class ChangeSetting(Request, frozen=True):
    """Sets one of the agents' settings, or unsets it if there is no value. The reply is `Done`."""

    name: ShortText
    value: LongText | None
    label: ShortText | None = None


class ListSettings(Request, frozen=True):
    """Asks for the site's central settings. The reply is `Settings`."""


class Settings(Reply, frozen=True):
    settings: list[SettingView]


class Examine(Request, frozen=True):
    """Has machines run the checks of `harvester doctor`. The reply is `Examined`, and comes at once.

    The request is repeated with the same id, for the machines that have yet to answer.
    """

    id: Hex
    machines: MachineNames


class Examined(Reply, frozen=True):
    findings: dict[str, tuple[Finding, ...]]
    """These are by machine, for those that have answered."""
