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
_READ_BYTES = 1 << 20
_CLAIM_MAX = 1 << 50
"""A guest can write anything into a reply, and its home would refuse figures that are far larger."""


class WorkerReply(NamedTuple):
    status: int
    is_last: bool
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
        head = b""
        reply = None
        while reply is None or self.value.length < reply.value_bytes:
            ready = self._wait(replies)
            if replies in ready and reply is None:
                head += replies.read(workers.REPLY.size - len(head))
                reply = WorkerReply(*workers.REPLY.unpack(head)) if len(head) == workers.REPLY.size else None
            elif replies in ready and reply and reply.value_bytes <= value_bytes_max:
                self.value.write(replies.read(min(_READ_BYTES, reply.value_bytes - self.value.length)))
            elif (reply and reply.value_bytes > value_bytes_max) or self._tree in ready or not meanwhile():
                return None
        return reply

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

    def _wait(self, *more: Pipe) -> list[Pipe | ProcessTree]:
        began = time.monotonic()
        outputs = [spool.pipe for spool in self.spools.values()]
        sources: list[Pipe | ProcessTree] = [*more, self._tree]
        ready = readable([*sources, *outputs], _LOOK_S)
        if any(pipe in ready for pipe in outputs):
            for spool in self.spools.values():
                spool.drain()
            ready = readable(sources, OUTPUT_PAUSE_S)
        self.ran_s += 0 if self._tree.is_frozen else min(time.monotonic() - began, 2 * _LOOK_S)
        return ready
