"""Decides how long a simulated desktop takes to save, upload and fetch a job."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from harvester.model import AttemptKey
from harvester.protocol.messages import FIRST_PROGRESS_S, PROGRESS_EVERY_S, TransferProgress
from harvester_agent.core import actions, events
from harvester_simulator.bandwidth import Flow, Hardware, Link, Replica
from harvester_simulator.event_loop import Call
from harvester_simulator.guest import Guest, Stamp

if TYPE_CHECKING:
    from harvester_simulator.desktop import Desktop
    from harvester_simulator.world import World

_STATE_BYTES = 100 << 20


class DataPath:
    """Takes a short random time for everything, whatever its size."""

    def __init__(self, world: "World", desktop: "Desktop") -> None:
        self._world = world
        self._desktop = desktop

    def fetch(self, guest: Guest, then: Call, *, is_prepared: bool) -> None:
        self._desktop.soon(self._world.transfer_s(), then)

    def upload(self, order: actions.Upload, then: Call) -> None:
        self._desktop.soon(self._world.transfer_s(), then)

    def saving_left_s(self, guest: Guest) -> float:
        return self._world.transfer_s()

    def finish_saving(self, guest: Guest) -> events.CheckpointStats:
        return events.CheckpointStats(_STATE_BYTES, self._world.rng.choice([1, 1, 30, 90]) << 20, took_s=1.0)

    def note(self, action: actions.AttemptAction) -> None:
        """Hears of each action of the core before the desktop carries it out."""

    def reboot(self) -> None:
        """Ends every transfer."""


@dataclass
class _Transfer:
    link: Link
    flow: Flow
    report_at: float


class SizedDataPath(DataPath):
    """Takes the time that a job's memory needs on the desktop's disk and on its home's link.

    Inputs and results are still taken to be small.
    """

    def __init__(self, world: "World", desktop: "Desktop", hardware: Hardware) -> None:
        super().__init__(world, desktop)
        self.takes_turns = True
        """If this is false, the desktop reports no transfer, and so is never told to pause."""
        self._hardware = hardware
        self._replicas: dict[tuple[str, int], Replica] = {}
        self._transfers: dict[AttemptKey, _Transfer] = {}
        self._moved_bytes: dict[AttemptKey, float] = {}
        self._paused: set[AttemptKey] = set()
        self._saved_at_ms: dict[AttemptKey, int] = {}

    def fetch(self, guest: Guest, then: Call, *, is_prepared: bool) -> None:
        if not (guest.base and guest.has_runtime):
            super().fetch(guest, then, is_prepared=is_prepared)
            return
        hardware = self._hardware
        loading_s = 0.0 if is_prepared else hardware.memory_bytes / hardware.disk_bytes_per_s
        replica = self._replica(self._replicas, guest.key, guest.base.done_ms)
        link = self._world.sites[guest.key.home].link_out
        self._begin(guest.key, link, replica, lambda: self._desktop.soon(loading_s, then))

    def upload(self, order: actions.Upload, then: Call) -> None:
        if order.is_result or order.without_memory or not order.snapshot.has_memory:
            self._end(order.key)
            super().upload(order, then)
            return
        site = self._world.sites[order.key.home]
        replica = self._replica(site.replicas, order.key, Stamp.of(order.snapshot).done_ms)
        self._begin(order.key, site.link_in, replica, lambda: self._desktop.soon(0, then))

    def saving_left_s(self, guest: Guest) -> float:
        return max(0.0, self._saving_s(guest) - (guest.done_ms - guest.asked_at_ms) / 1000)

    def finish_saving(self, guest: Guest) -> events.CheckpointStats:
        hardware = self._hardware
        took_s = self._saving_s(guest)
        last_ms = self._saved_at_ms.get(guest.key, guest.base_ms if guest.base else None)
        new_bytes = (
            hardware.memory_bytes if last_ms is None else hardware.changed_bytes(guest.done_ms - last_ms)
        )
        self._saved_at_ms[guest.key] = guest.done_ms
        self._replicas[guest.key.job, guest.key.task] = Replica(0, guest.done_ms)
        return events.CheckpointStats(hardware.memory_bytes, round(new_bytes), took_s, last_ms is None)

    def note(self, action: actions.AttemptAction) -> None:
        key = action.key
        match action:
            case actions.PauseTransfer(is_paused=True):
                self._paused.add(key)
            case actions.PauseTransfer():
                self._paused.discard(key)
            case actions.Kill() if not self._desktop.guests[key].started:
                self._end(key)
            case actions.Discard(but_its_chunks=but_its_chunks):
                self._end(key)
                self._paused.discard(key)
                self._saved_at_ms.pop(key, None)
                self._moved_bytes.pop(key, None)
                if not but_its_chunks:
                    self._replicas.pop((key.job, key.task), None)

    def reboot(self) -> None:
        for key in list(self._transfers):
            self._end(key)
        self._paused.clear()

    def _saving_s(self, guest: Guest) -> float:
        """The first checkpoint on a machine reads all of the memory, and later ones what has changed."""
        hardware = self._hardware
        last_ms = self._saved_at_ms.get(guest.key)
        size = (
            hardware.memory_bytes if last_ms is None else hardware.changed_bytes(guest.asked_at_ms - last_ms)
        )
        return size / hardware.disk_bytes_per_s

    def _replica(self, replicas: dict[tuple[str, int], Replica], key: AttemptKey, done_ms: int) -> Replica:
        replica = replicas.setdefault((key.job, key.task), Replica(self._hardware.memory_bytes))
        replica.aim_at(done_ms, self._hardware)
        return replica

    def _begin(self, key: AttemptKey, link: Link, replica: Replica, then: Call) -> None:
        """Starts a transfer, in place of any that the attempt has under way."""
        clock = self._world.clock

        def can_advance() -> bool:
            return key not in self._paused and self._desktop.reaches(key.home)

        def on_progress(moved_bytes: float) -> None:
            self._moved_bytes[key] = self._moved_bytes.get(key, 0) + moved_bytes
            if replica.missing_bytes <= 0:
                self._end(key)
                then()
            elif self.takes_turns and clock.now >= transfer.report_at:
                transfer.report_at = clock.now + PROGRESS_EVERY_S
                progress = TransferProgress(round(self._moved_bytes[key]), math.ceil(replica.missing_bytes))
                self._desktop.post(events.Transferring(key, progress))

        if old := self._transfers.get(key):
            old.link.remove(old.flow)
        transfer = _Transfer(link, Flow(replica, can_advance, on_progress), clock.now + FIRST_PROGRESS_S)
        self._transfers[key] = transfer
        link.add(transfer.flow)

    def _end(self, key: AttemptKey) -> None:
        if transfer := self._transfers.pop(key, None):
            transfer.link.remove(transfer.flow)
            self._desktop.post(events.Transferring(key, None))
