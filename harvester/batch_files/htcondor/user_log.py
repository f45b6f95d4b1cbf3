"""Spells out the events of the user log, which `log =` names and `condor_wait` reads."""

import time

import msgspec

from harvester.formatting.text import printable

LISTENER = "htcondor"
_ADDRESS = "<127.0.0.1:0?alias={}>"
"""Readers expect a daemon's address. No machine has one, so only the alias says anything."""


class UserLogs(msgspec.Struct, frozen=True):
    """The log of each task of one job. A task is given by its position in the plan."""

    cluster: int
    processes: list[int]
    paths: list[str]
    """A task that has no log has an empty path."""

    def encode(self) -> str:
        return msgspec.json.encode(self).decode()

    @classmethod
    def decode(cls, text: str) -> "UserLogs":
        return msgspec.json.decode(text, type=cls)

    def submitted(self, position: int, at: float) -> bytes:
        return self._event(0, position, at, f"Job submitted from host: {_ADDRESS.format('localhost')}")

    def executing(self, position: int, at: float, machine: str) -> bytes:
        return self._event(1, position, at, f"Job executing on host: {_ADDRESS.format(machine)}")

    def aborted(self, position: int, at: float, reason: str) -> bytes:
        return self._event(9, position, at, "Job was aborted.", reason[:1000] or "by Harvester")

    def terminated(self, position: int, at: float, exit_code: int, cpu_s: float) -> bytes:
        days, rest = divmod(int(cpu_s), 86400)
        used = f"Usr {days} {time.strftime('%H:%M:%S', time.gmtime(rest))}, Sys 0 00:00:00"
        none = "Usr 0 00:00:00, Sys 0 00:00:00"
        return self._event(
            *(5, position, at, "Job terminated."),
            f"(1) Normal termination (return value {exit_code})",
            *(f"{used}  -  Run Remote Usage", f"{none}  -  Run Local Usage"),
            *(f"{used}  -  Total Remote Usage", f"{none}  -  Total Local Usage"),
        )

    def _event(self, kind: int, position: int, at: float, *lines: str) -> bytes:
        when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(at))
        text = "\n\t".join(map(printable, lines))
        job = f"{self.cluster:03}.{self.processes[position]:03}.000"
        return f"{kind:03} ({job}) {when} {text}\n...\n".encode()
