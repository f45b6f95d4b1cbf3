"""The agent's end of the process that runs a batch worker's items. See `harvester.sandbox.workers`."""

import marshal
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from harvester.model import INLINE_BYTES_MAX, STREAMS
from harvester.sandbox import workers
from harvester_agent.core.events import Measured
from harvester_agent.isolation.sandbox import LaunchCommand
from harvester_agent.processes.pipes import Pipe, as_inherited, readable
from harvester_agent.processes.tree import Exit, ProcessIO, ProcessTree, ResourceLimits
from harvester_agent.runner.output_spool import OUTPUT_PAUSE_S, OutputLimit, Spool
from harvester_agent.runner.workspace import Workspace

_LOOK_S = 0.1
_READ_BYTES = 1 << 16
_GATHER_S = 0.001
"""While a worker goes from call to call, its replies are left to gather for this long."""
_CLAIM_MAX = 1 << 50
"""A guest can write anything into a reply, and its home would refuse figures that are far larger."""


class WorkerReply(NamedTuple):
    status: int
    is_last: bool
    goes_on: bool
    """The worker has begun the next call of its request, and all that this one printed has been read."""
    value_bytes: int
    cpu_us: int
    largest_bytes: int


class WorkerProcess:
    """What the process prints goes to `spools`, and the value of a call to `value`."""

    def __init__(
        self,
        folder: Path,
        workspace: Workspace,
        tree: ProcessTree,
        output_limit: OutputLimit,
        prepare: Callable[[str], tuple[LaunchCommand, ResourceLimits]],
    ) -> None:
        self.spools = {
            stream: Spool(folder, stream, output_limit, memory_bytes=INLINE_BYTES_MAX) for stream in STREAMS
        }
        self.value = Spool(folder, "value", output_limit, memory_bytes=INLINE_BYTES_MAX)
        self.ran_s = 0.0
        """The process has run for this long since its last order, not counting time spent frozen."""
        self.goes_on = False
        """The process has begun another call of its last order."""
        self.has_waited = False
        """This is false if the last reply had been read together with the one before it."""
        self._unread = bytearray()
        self._workspace = workspace
        self._tree = tree
        self._prepare = prepare
        self._orders = open(workspace.control / workers.REQUEST_FILE, "wb", buffering=0)  # noqa: SIM115
        self._pipes: tuple[Pipe, Pipe] | None = None
        self._exact_cpu_s_before: float | None = None

    @property
    def is_running(self) -> bool:
        return self._pipes is not None

    def launch(self) -> None:
        self._pipes = Pipe(to_guest=True), Pipe()
        ends = [pipe.guests_end for pipe in self._pipes]
        start, limits = self._prepare(":".join(str(as_inherited(end)) for end in ends))
        stdout, stderr = (spool.pipe.guests_end for spool in self.spools.values())
        self._tree.launch(
            start,
            ProcessIO(self._workspace.takeover_pipe, self._workspace.stdin, stdout, stderr, ends),
            limits,
        )
        self.ran_s = 0.0

    def give(self, order: object) -> None:
        assert self._pipes is not None
        self._tree.usage.begin_item()
        self._exact_cpu_s_before = self._tree.exact_cpu_s()
        self._orders.seek(0)
        length = self._orders.write(marshal.dumps(order, workers.MARSHAL_VERSION))  # type: ignore[arg-type]
        self._pipes[0].write(workers.LENGTH.pack(length))
        self.ran_s = 0.0

    def await_reply(self, meanwhile: Callable[[], bool], value_bytes_max: int) -> WorkerReply | None:
        """Returns None if the process has died, or if `meanwhile` says not to wait on."""
        assert self._pipes is not None
        replies = self._pipes[1]
        reply = None
        self.has_waited = False
        if self.goes_on:
            self.ran_s = 0.0
            if not self._unread:
                time.sleep(_GATHER_S)
        self.goes_on = False
        while True:
            if reply is None and len(self._unread) >= workers.REPLY.size:
                reply = WorkerReply._make(workers.REPLY.unpack(self._take(workers.REPLY.size)))
                if reply.value_bytes > value_bytes_max:
                    return None
            if reply:
                self.value.write(self._take(reply.value_bytes - self.value.length))
                if self.value.length >= reply.value_bytes:
                    self.goes_on = reply.goes_on
                    return reply
            self.has_waited = True
            ready = self._wait(replies)
            if replies in ready:
                self._unread += replies.read(_READ_BYTES)
            elif self._tree in ready or not meanwhile():
                return None

    def measure_item(self, reply: WorkerReply | None) -> Measured:
        """Returns what was used since the last order. The worker and the samples can each miss some of it."""
        cpu_s, peak_bytes, *_ = self._tree.usage.of_item
        if reply:
            cpu_s = max(cpu_s, min(reply.cpu_us, _CLAIM_MAX) / 1e6)
            peak_bytes = max(peak_bytes, min(reply.largest_bytes, _CLAIM_MAX))
        if self._exact_cpu_s_before is not None and (exact_cpu_s := self._tree.exact_cpu_s()):
            cpu_s = exact_cpu_s - self._exact_cpu_s_before
        return Measured(cpu_s, peak_bytes)

    def await_end(self, meanwhile: Callable[[], bool]) -> None:
        """Waits until no process is left, or `meanwhile` says not to wait on."""
        while self._tree not in self._wait() and meanwhile():
            pass

    def stop(self) -> Exit | None:
        """Kills the process. Returns how it had ended, or None if it was still running."""
        pipes = self._pipes or ()
        self._pipes = None
        self._unread.clear()
        self.goes_on = False
        self._tree.kill()
        try:
            return self._tree.reap()
        finally:
            for pipe in pipes:
                pipe.close()

    def close(self) -> None:
        self._orders.close()
        try:
            self.stop()
        finally:
            for spool in (*self.spools.values(), self.value):
                spool.pipe.close()

    def _take(self, most: int) -> bytes:
        taken = bytes(self._unread[:most])
        del self._unread[:most]
        return taken

    def _wait(self, *more: Pipe) -> list[Pipe | ProcessTree]:
        began = time.monotonic()
        outputs = [spool.pipe for spool in self.spools.values()]
        sources: list[Pipe | ProcessTree] = [*more, self._tree]
        # Replies are read first, since the output may be that of a later call. So they are polled last.
        ready = readable([*outputs, *sources], _LOOK_S)
        if any(pipe in ready for pipe in outputs) and not any(pipe in ready for pipe in more):
            for spool in self.spools.values():
                spool.drain()
            ready = readable(sources, OUTPUT_PAUSE_S)
        self.ran_s += 0 if self._tree.is_frozen else min(time.monotonic() - began, 2 * _LOOK_S)
        return ready
