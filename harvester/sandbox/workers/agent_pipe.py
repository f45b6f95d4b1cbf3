"""Connects a batch worker to its agent."""

import marshal
import os
import sys
from typing import Any

from harvester.sandbox.workers import LENGTH, REPLY, REQUEST_FILE
from harvester_checkpoint.runtime import descriptors


class AgentPipe:
    def __init__(self) -> None:
        from_agent, to_agent, self.folder = sys.argv.pop(1).split(":", 2)
        self._from_agent = descriptors.adopt(int(from_agent))
        self._to_agent = descriptors.adopt(int(to_agent))
        for descriptor in (self._from_agent, self._to_agent):
            os.set_inheritable(descriptor, False)
        self._requests = open(os.path.join(self.folder, REQUEST_FILE), "rb", buffering=0)  # noqa: SIM115
        self._pid = os.getpid()

    def receive(self) -> Any:
        if not (length := os.read(self._from_agent, LENGTH.size)):
            os._exit(1)  # The agent is gone.
        self._requests.seek(0)
        return marshal.loads(self._requests.read(LENGTH.unpack(length)[0]))

    def reply(
        self,
        status: int = 0,
        value: bytes = b"",
        *,
        is_last: bool = False,
        goes_on: bool = False,
        used: tuple[int, int] = (0, 0),
    ) -> None:
        if os.getpid() != self._pid:
            os._exit(0)  # A call has forked, and returned twice.
        head = REPLY.pack(status, is_last, goes_on, len(value), *used)
        for whole in [head + value] if len(value) < 1 << 16 else [head, value]:
            data = memoryview(whole)
            while data:
                data = data[os.write(self._to_agent, data[: 1 << 20]) :]
