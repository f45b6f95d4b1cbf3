"""Tells an agent that has restarted from a second machine with the same key.

Both call with a new boot id. The difference is whether the first is still there, so it is asked.
"""

from collections.abc import Callable
from dataclasses import dataclass

from harvester.errors import ErrorCode, RequestError
from harvester.protocol.messages import Report
from harvester.protocol.transport import Peer

_ANSWER_S = 4.0
_DOUBT_LASTS_S = 20.0


@dataclass
class _Holder:
    peer: Peer
    report: Report
    heard_at: float
    doubted_at: float | None = None


class AgentConnections:
    def __init__(self, request_report: Callable[[Peer], bool]) -> None:
        """`request_report` asks an agent to report, and returns False if its connection has closed."""
        self._request_report = request_report
        self._holders: dict[str, _Holder] = {}

    def peer(self, key: str) -> Peer:
        return self._holders[key].peer

    def find(self, key: str) -> Peer | None:
        return holder.peer if (holder := self._holders.get(key)) else None

    def has_hung_up(self, key: str) -> bool:
        holder = self._holders.get(key)
        return holder is not None and not self._request_report(holder.peer)

    def request_reports(self) -> None:
        for holder in self._holders.values():
            self._request_report(holder.peer)

    def dismiss(self, key: str) -> Peer | None:
        return holder.peer if (holder := self._holders.pop(key, None)) else None

    def admit(self, machine: str, peer: Peer, report: Report, now: float) -> None:
        holder = self._holders.get(machine)
        if holder and holder.report.boot == report.boot:
            holder.peer = peer
            holder.report = report
            holder.heard_at = now
            return
        if holder and not holder.report.availability.is_away and self._request_report(holder.peer):
            self._doubt(holder, now)
        self._holders[machine] = _Holder(peer, report, now)

    def _doubt(self, holder: _Holder, now: float) -> None:
        """Returns only if the holder has stayed silent."""
        if holder.doubted_at is None or now > holder.doubted_at + _DOUBT_LASTS_S:
            holder.doubted_at = now
        if holder.heard_at > holder.doubted_at:
            holder.doubted_at = None
            raise RequestError(
                f"another machine, {holder.report.machine.name}, is running with this same key, so one is "
                "a copy; enrol this one anew, with `harvester uninstall` and `harvester install TOKEN`, "
                "or by removing member.json and running `harvester join TOKEN`"
            )
        if now < holder.doubted_at + _ANSWER_S:
            raise RequestError(
                "the coordinator is checking that no other machine has this key", ErrorCode.BUSY
            )
