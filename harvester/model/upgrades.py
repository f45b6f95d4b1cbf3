"""Describes how far an upgrade has got, on one machine and at a whole site."""

from enum import StrEnum

from msgspec import Struct


class UpgradeState(StrEnum):
    """Says where one machine stands with one release."""

    WAITING = "waiting"
    """The machine is off, its owner is there, or its turn has not come."""
    PREPARING = "preparing"
    """The agent fetches the release, and moves its guests away."""
    INSTALLING = "installing"
    """The updater builds the release, or is trying the new agent."""
    UPGRADED = "upgraded"
    DECLINED = "declined"
    """The release is not for this machine. The others go on."""
    FAILED = "failed"
    """The release was damaged or did not work, so the rollout stops."""

    @property
    def is_under_way(self) -> bool:
        return self in (UpgradeState.PREPARING, UpgradeState.INSTALLING)

    @property
    def is_final(self) -> bool:
        return self in (UpgradeState.UPGRADED, UpgradeState.DECLINED, UpgradeState.FAILED)


class MachineUpgradeView(Struct, frozen=True):
    name: str
    version: str
    """The machine's agent had this version when it last reported."""
    state: UpgradeState
    detail: str


class RolloutView(Struct, frozen=True):
    version: str
    label: str | None
    batch: int
    stopped: str
    """If no further machine may begin, this says why."""
    machines: list[MachineUpgradeView]
