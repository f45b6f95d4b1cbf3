"""A coordinator's core with a disk that outlives it, and one machine that ends attempts on request."""

import msgspec

from cores.factories import coordinator
from harvester.model import (
    AttemptEnd,
    Availability,
    EndReason,
    JobSpec,
    MachineInfo,
    MergedOutput,
    Snapshot,
    State,
)
from harvester.protocol.messages import AttemptReport, Report
from harvester_coordinator.core import actions, events
from harvester_coordinator.core.state.invariants import find_inconsistencies
from harvester_coordinator.core.state.records import Task
from harvester_coordinator.core.views import explain
from harvester_simulator.guest import NOTHING

KEEP_FOR_S = 1000


def _place(record):
    return type(record), (record.job, record.index) if isinstance(record, Task) else record.id


class StoredCoordinator:
    def __init__(self):
        self.core = coordinator()
        self.now = 0
        self._disk = {}
        self._submitted = 0

    @property
    def state(self):
        return self.core.state

    def handle(self, event):
        for action in self.core.handle(event, self.now):
            if isinstance(action, actions.Store | actions.Erase):
                place = _place(action.record)
                self._disk[place] = msgspec.json.encode(action.record)
                if isinstance(action, actions.Erase):
                    del self._disk[place]

    def check(self):
        """Asserts that the disk holds just what the core does, and that its indexes are right."""
        held = {
            _place(record): msgspec.json.decode(msgspec.json.encode(record))
            for record in self.state.records()
        }
        assert {place: msgspec.json.decode(body) for place, body in self._disk.items()} == held
        assert list(find_inconsistencies(self.state)) == []

    def restart(self):
        self.core = coordinator(
            [msgspec.json.decode(body, type=kind) for (kind, _), body in self._disk.items()]
        )

    def wait(self, seconds):
        self.now += seconds
        self.handle(events.Tick())

    def submit(self, user="ada", notify=(), **options):
        self._submitted += 1
        job = f"{self._submitted:08x}"
        self.handle(events.Submitted(user, user, job, JobSpec(("job",), NOTHING, **options), 0, notify))
        return job

    def report(self, *runs):
        machine = MachineInfo("desk", 4, 1 << 30, "linux", "x86_64", "3.11")
        report = Report("b007b007", 1, machine, Availability.AVAILABLE, "idle", 4, 1 << 30, runs)
        self.handle(events.Reported("desk", report))

    def start(self, job):
        """Returns the key of the attempt that the machine is given."""
        self.report()
        task = next(task for task in self.state.tasks_of(job) if task.live)
        return self.state.key_of(task, task.live)

    def run(self, job, exit_code=0):
        """Runs a job of one task to its end."""
        key = self.start(job)
        result = Snapshot(1, NOTHING, {})
        self.handle(events.SnapshotCommitted(key, result))
        self.report(
            AttemptReport(
                key, State.RUNNING, True, ending=AttemptEnd(EndReason.EXIT, exit_code, result=result)
            )
        )
        self.merge_outputs()
        return job

    def merge_outputs(self):
        for job, round_number in list(self.state.unmerged.items()):
            self.handle(events.OutputsMerged(job, round_number, MergedOutput(())))

    def why(self, job):
        return explain.why(self.state, self.state.jobs[job])
