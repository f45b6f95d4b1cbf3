"""Decides which machines may upgrade now. Nothing here does I/O or reads a clock.

One machine goes first. Once a machine has kept the release, up to `batch` are under way at a time. The first
failure stops the rollout, and those that are installing by then still finish or go back by themselves.
"""

from msgspec import Struct

from harvester.formatting.units import format_duration
from harvester.model.upgrades import UpgradeState
from harvester_checkpoint.store.blobs import Blob

PREPARING_SILENCE_S = 300.0
INSTALLING_SILENCE_S = 1800.0


class Progress(Struct):
    """What the coordinator last heard from one machine about the release."""

    name: str
    state: UpgradeState
    detail: str
    heard_at: float
    has_been_tried: bool = False
    """The machine has installed the release in this rollout. One that had it before proves nothing."""


class Rollout(Struct):
    """One release on its way to a site's machines. A site stores only its latest."""

    release: bytes
    """This is the signed statement. The coordinator passes it on, and only the desktops judge it."""
    version: str
    uploader: str
    """The archive is among this user's chunks."""
    manifest: Blob
    archive: Blob
    label: str | None
    batch: int
    stopped: str = ""
    """If no further machine may begin, this says why."""
    machines: dict[str, Progress] = {}
    """This is by the key of each machine's agent."""

    def note(self, key: str, name: str, state: UpgradeState, detail: str, now: float) -> bool:
        """Takes in a machine's report, and returns whether it has the turn that it has asked for."""
        progress = self.machines.setdefault(key, Progress(name, UpgradeState.WAITING, "", now))
        may_have_turn = not self.stopped and (progress.state.is_under_way or self._has_room())
        if state is UpgradeState.PREPARING and not may_have_turn:
            state = UpgradeState.WAITING
            detail = "the rollout is stopped" if self.stopped else "its turn has not come"
        if state is UpgradeState.FAILED:
            self.stop(f"{name} failed: {detail}")
        progress.name = name
        progress.state = state
        progress.detail = detail
        progress.heard_at = now
        progress.has_been_tried |= state is UpgradeState.INSTALLING
        return state is UpgradeState.PREPARING

    def standing_of(self, key: str) -> tuple[UpgradeState, str]:
        progress = self.machines.get(key)
        return (
            (progress.state, progress.detail) if progress else (UpgradeState.WAITING, "it has not asked yet")
        )

    def stop(self, reason: str) -> None:
        self.stopped = self.stopped or reason

    def expire(self, now: float) -> bool:
        """Takes the turn from machines that have gone silent, and returns whether there were any.

        One that was installing stops the rollout, because the release may be why it is silent.
        """
        under_way = [progress for progress in self.machines.values() if progress.state.is_under_way]
        for progress in under_way:
            silent_s = now - progress.heard_at
            if progress.state is UpgradeState.PREPARING and silent_s > PREPARING_SILENCE_S:
                progress.state = UpgradeState.WAITING
                progress.detail = "it went silent before it installed anything"
            elif progress.state is UpgradeState.INSTALLING and silent_s > INSTALLING_SILENCE_S:
                progress.state = UpgradeState.FAILED
                progress.detail = f"it was silent for {format_duration(INSTALLING_SILENCE_S)} as it installed"
                self.stop(f"{progress.name} failed: {progress.detail}")
        return not all(progress.state.is_under_way for progress in under_way)

    def _has_room(self) -> bool:
        every = self.machines.values()
        is_proven = any(each.has_been_tried and each.state is UpgradeState.UPGRADED for each in every)
        return sum(each.state.is_under_way for each in every) < (self.batch if is_proven else 1)
