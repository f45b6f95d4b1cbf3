"""Simulates a guest that only counts.

It prints a byte for each millisecond of work, so its output is known.
"""

import itertools
import math
from typing import NamedTuple

from harvester.model import AttemptKey, CheckpointMode, JobSpec, Snapshot, Stream
from harvester.protocol.messages import Assignment
from harvester_checkpoint.store.blobs import Blob

NOTHING = Blob(0, ())


class Stamp(NamedTuple):
    """What a snapshot really holds. No core looks at it."""

    attempt: int
    done_ms: int

    @classmethod
    def of(cls, snapshot: Snapshot) -> "Stamp":
        return cls(*map(int, snapshot.folder.split()))


def job(work_s: float, *, can_be_saved: bool) -> JobSpec:
    command = ("count.py" if can_be_saved else "count", str(max(1, round(1000 * work_s))))
    return JobSpec(command, NOTHING, saving=CheckpointMode.AUTO if can_be_saved else CheckpointMode.OFF)


def work_ms(spec: JobSpec) -> int:
    return int(spec.command[1])


class Guest:
    def __init__(self, assignment: Assignment) -> None:
        self.key: AttemptKey = assignment.key
        self.cpus = 0 if assignment.is_ahead else assignment.spec.cpus
        self.due_ms = work_ms(assignment.spec)
        self.item = assignment.item
        self.is_batch_worker = assignment.is_batch_worker
        self.has_runtime = assignment.spec.saving.has_runtime
        self.base = Stamp.of(assignment.checkpoint) if assignment.checkpoint else None
        self.base_ms = self.done_ms = self.base.done_ms if self.base else 0
        self.saved_ms = self.base_ms
        self.asked_at_ms = 0
        """The guest had done this much when it was last asked to save."""
        self.started_at = math.inf
        self.ended_at = math.inf
        self.started = False
        self.frozen = False
        self.ended = False
        self.waiting = True
        self.asked_to_run_on: bool | None = None
        """While the guest has been asked to save, this says whether it then runs on. Otherwise it is None."""
        self.running_since: float | None = None
        self.spell = 0
        """This counts the guest's changes of state, so that a call planned before one can tell that it is
        void.
        """
        self._snapshots = itertools.count(1)

    @property
    def may_run(self) -> bool:
        return not (self.waiting or self.frozen or self.ended)

    def catch_up(self, now: float) -> float:
        """Returns the seconds that it has worked since the last time."""
        worked_s = 0.0 if self.running_since is None else now - self.running_since
        self.done_ms = min(self.due_ms, self.done_ms + round(1000 * worked_s))
        self.running_since = now if self.may_run else None
        if self.ended:
            self.ended_at = min(self.ended_at, now)
        self.spell += 1
        return worked_s

    def pack(self) -> Snapshot:
        self.saved_ms = self.done_ms
        stamp = f"{self.key.attempt} {self.done_ms}"
        output_bytes: dict[Stream, int] = {"stdout": self.done_ms - self.base_ms}
        return Snapshot(next(self._snapshots), NOTHING, output_bytes, stamp, has_memory=self.has_runtime)
