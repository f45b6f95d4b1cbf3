"""Models how much data a job has, and how fast a disk and a coordinator's link move it."""

from collections.abc import Callable
from dataclasses import dataclass

from harvester.protocol.rpc import WINDOW
from harvester_checkpoint.store.blobs import CHUNK_BYTES
from harvester_simulator.event_loop import SimulatedClock

GIGABIT = 117_000_000
"""Gigabit Ethernet carries this many bytes of payload in a second."""
_STEP_S = 0.25


@dataclass(frozen=True, kw_only=True)
class Hardware:
    link_bytes_per_s: float = GIGABIT
    """A coordinator's link carries this much in each direction."""
    desktop_link_bytes_per_s: float = GIGABIT
    disk_bytes_per_s: float = 400 << 20
    """A desktop saves or loads a job's memory at this speed."""
    memory_bytes: int = 4 << 30
    """Each job that can be saved has this much."""
    change_bytes_per_s: float = 256 << 10
    """A running job changes this much of its memory. At worst, as here, it changes no page twice."""

    def changed_bytes(self, work_ms: int) -> float:
        return min(self.memory_bytes, self.change_bytes_per_s * abs(work_ms) / 1000)


@dataclass
class Replica:
    """What one machine has of a job's memory."""

    missing_bytes: float
    done_ms: int = 0
    """With the missing bytes it would hold the memory as it was after this much work."""

    def aim_at(self, done_ms: int, hardware: Hardware) -> None:
        changed_bytes = hardware.changed_bytes(done_ms - self.done_ms)
        self.missing_bytes = min(hardware.memory_bytes, self.missing_bytes + changed_bytes)
        self.done_ms = done_ms


@dataclass(eq=False)
class Flow:
    """A transfer that fills a replica."""

    replica: Replica
    can_advance: Callable[[], bool]
    on_progress: Callable[[float], None]
    """This gets the bytes that have just arrived."""


class Link:
    """One direction of a coordinator's link, which the flows that can advance share equally, as under TCP."""

    def __init__(self, clock: SimulatedClock, hardware: Hardware) -> None:
        self.carried_bytes = 0.0
        self.queue_s = 0.0
        """A message waits this long. At worst, as here, it is behind all that the flows have in flight."""
        self._clock = clock
        self._hardware = hardware
        self._flows: list[Flow] = []
        self._is_stepping = False

    def add(self, flow: Flow) -> None:
        self._flows.append(flow)
        if not self._is_stepping:
            self._is_stepping = True
            self._clock.after(_STEP_S, self._step)

    def remove(self, flow: Flow) -> None:
        self._flows.remove(flow)

    def _step(self) -> None:
        hardware = self._hardware
        advancing = [flow for flow in self._flows if flow.can_advance()]
        advancing.sort(key=lambda flow: flow.replica.missing_bytes)  # The others get what a short one leaves.
        in_flight_bytes = sum(min(WINDOW * CHUNK_BYTES, flow.replica.missing_bytes) for flow in advancing)
        self.queue_s = in_flight_bytes / hardware.link_bytes_per_s
        spare_bytes = hardware.link_bytes_per_s * _STEP_S
        desktop_bytes = min(hardware.desktop_link_bytes_per_s, hardware.disk_bytes_per_s) * _STEP_S
        for served, flow in enumerate(advancing):
            moved_bytes = min(
                spare_bytes / (len(advancing) - served), desktop_bytes, flow.replica.missing_bytes
            )
            spare_bytes -= moved_bytes
            self.carried_bytes += moved_bytes
            flow.replica.missing_bytes -= moved_bytes
            flow.on_progress(moved_bytes)
        self._is_stepping = bool(self._flows)
        if self._is_stepping:
            self._clock.after(_STEP_S, self._step)
        else:
            self.queue_s = 0.0
