"""Both cores in one world, with a fake clock, a network that loses and delays, and guests that only count.

A guest's work is a list of steps. Its parcels carry the steps done so far, so the result of a job that ran
every step exactly once, in order, is known in advance.
"""

import heapq
import itertools
import random
from dataclasses import dataclass, field

import msgspec

from harvester.errors import Refusal
from harvester.model import EndedBy, Ending, JobSpec, MachineInfo, Parcel, Saving, Way
from harvester_agent.core import events as desk
from harvester_agent.core.agent import Agent
from harvester_agent.core.desk import Rules
from harvester_checkpoint.blobs import Blob
from harvester_coordinator.core import events as home
from harvester_coordinator.core.home import Home
from harvester_coordinator.core.records import Job, Task

HOME = "0123456789abcdef"
RULES = Rules(
    idle_after_s=4,
    max_load=1,
    save_after_s=1,
    save_limit_s=3,
    grace_s=6,
    processes_max=10,
    disk_bytes_max=1 << 30,
)
LOST_AFTER_S = 8
STEP_S = 0.25
NOTHING = Blob(0, ())


@dataclass
class Guest:
    steps_due: int
    steps_done: int
    savable: bool
    printed: int = 0
    started: bool = False
    waiting: bool = True
    frozen: bool = False
    asked: bool = False
    runs_on: bool = False
    ended: bool = False
    parcels: itertools.count = field(default_factory=lambda: itertools.count(1))

    @property
    def is_running(self):
        return not (self.waiting or self.frozen or self.ended)

    def pack(self):
        python = "3.11" if self.savable else None
        return Parcel(next(self.parcels), NOTHING, {"stdout": self.printed}, str(self.steps_done), python)


class Desktop:
    def __init__(self, world, name):
        self.world, self.name = world, name
        self.info = MachineInfo(name, 2, 4 << 30, "linux", "x86_64", "3.11")
        self.lockers = {}
        self.is_cut_off = False
        self.touched_at = -99
        self.boot()

    def boot(self):
        self.guests, self.keepsakes = {}, set()
        self.core = Agent(self.info, RULES, [HOME], self.world.random.randbytes(8).hex(), self.world.now)
        self.handle(desk.Sampled())
        self.handle(desk.Input(self.touched_at, "the keyboard"))
        for legacy in list(self.lockers.values()):
            self.handle(desk.Recovered(legacy))
        self.handle(desk.Connected(HOME))

    def touch(self):
        was_idle = self.core.availability()[0] != "owner"
        self.touched_at = self.world.now
        self.handle(desk.Input(self.touched_at, "the keyboard"))
        assert not (was_idle and self.running()), "a guest runs on after the owner's first touch"

    def running(self):
        return [key for key, guest in self.guests.items() if guest.is_running]

    def step(self):
        self.handle(desk.Sampled())
        if self.core.availability()[0] == "owner":
            assert len(self.running()) <= 1 and all(
                self.guests[key].asked or self.core.runs[key].is_copying for key in self.running()
            )
        assert sum(not guest.ended for guest in self.guests.values()) <= self.info.cpus
        for key in self.running():
            guest = self.guests[key]
            guest.steps_done, guest.printed = guest.steps_done + 1, guest.printed + 1
            if guest.steps_done >= guest.steps_due:
                guest.ended = True
                self.handle(desk.Ended(key, Ending(EndedBy.EXIT, 0, result=guest.pack())))
            elif guest.asked and self.world.random.random() < 0.5:
                self._save(key, guest)

    def _save(self, key, guest):
        guest.asked = False
        if self.world.random.random() < 0.1:
            self.handle(desk.SaveFailed(key, "bad luck"))
            return
        guest.waiting = not guest.runs_on
        bill = desk.Bill(100 << 20, self.world.random.choice([1, 1, 30, 90]) << 20)
        self.handle(desk.Saved(key, guest.pack(), bill, guest.runs_on))

    def _fetch(self, assignment):
        base, spec, key = assignment.checkpoint, assignment.spec, assignment.key
        self.guests[key] = Guest(int(spec.name), int(base.folder) if base else 0, spec.saving is Saving.AUTO)
        self.soon(desk.CaughtUp(key, base) if assignment.prepared else desk.Fetched(key))

    def handle(self, event):
        for action in self.core.handle(event, self.world.now):
            self._carry_out(action)

    def soon(self, event):
        core = self.core
        self.world.later(lambda: self.core is core and self.handle(event), 0.01)

    def _carry_out(self, action):
        guest = self.guests.get(getattr(action, "key", None))
        match action:
            case desk.Send(_, report):
                self.world.carry(self, lambda: self.world.handle(home.Reported(self.name, report)))
            case desk.Fetch(assignment, keepsake=keepsake):
                self.keepsakes.discard(keepsake)
                self._fetch(assignment)
            case desk.Follow(_, assignment):
                self._fetch(assignment)
            case desk.Proceed(key):
                if not guest.started:
                    self.world.note_start(key)
                    if guest.savable:
                        self.soon(desk.Attached(key))
                guest.started, guest.waiting = True, False
            case desk.Freeze() | desk.Thaw():
                guest.frozen = isinstance(action, desk.Freeze)
            case desk.AskToSave(_, runs_on):
                guest.asked, guest.runs_on = True, runs_on
            case desk.Kill(key, ending):
                guest.ended = True
                result = guest.pack() if ending.by.has_result else None
                self.soon(desk.Ended(key, msgspec.structs.replace(ending, result=result)))
            case desk.Remember(key, legacy):
                self.lockers[key] = legacy
            case desk.Ship():
                self._ship(action, self.core)
            case desk.Discard(key, but_its_chunks):
                (self.keepsakes.add if but_its_chunks else self.keepsakes.discard)(key)
                self.guests.pop(key, None)
                self.lockers.pop(key, None)

    def _ship(self, order, core):
        def arrive():
            if self.core is not core or order.key not in core.runs:
                return
            if self.is_cut_off or not (
                self.world.home and self.world.home.pool.live_task(order.key, self.name)
            ):
                self._ship(order, core)
                return
            self.world.handle(home.Sealed(order.key, order.parcel))
            self.soon(desk.Shipped(order.key, order.parcel.number))

        self.world.later(arrive, self.world.random.uniform(0.05, 1))


class World:
    def __init__(self, seed, desktops=3):
        self.random = random.Random(seed)
        self.now = 0.0
        self.loss = 0.0
        self.disk = {}
        self.steps_due, self.cancelled, self.starts, self.outcomes = {}, set(), set(), {}
        self._agenda, self._order = [], itertools.count()
        self.start_home()
        self.desktops = {name: Desktop(self, name) for name in map(str, range(desktops))}

    def start_home(self):
        records = [msgspec.json.decode(body, type=kind) for (kind, _), body in self.disk.items()]
        self.home = Home(
            HOME, records, self.now, lost_after_s=LOST_AFTER_S, keep_for_s=1e9, restart_limit_s=1e9
        )

    def later(self, call, delay_s):
        heapq.heappush(self._agenda, (self.now + delay_s, next(self._order), call))

    def carry(self, desktop, deliver):
        if not desktop.is_cut_off and self.random.random() >= self.loss:
            self.later(deliver, self.random.uniform(0.001, 0.001 + 3 * self.loss))

    def handle(self, event):
        for action in self.home.handle(event, self.now) if self.home else ():
            match action:
                case home.Store(record):
                    name = (record.job, record.index) if isinstance(record, Task) else record.id
                    self.disk[type(record), name] = msgspec.json.encode(record)
                    if isinstance(record, Task) and record.outcome:
                        verdict = (record.outcome, record.result)
                        assert self.outcomes.setdefault(record.job, verdict) == verdict, "a second result"
                case home.Send(machine, orders):
                    desktop, ordered = self.desktops[machine], desk.Ordered(HOME, orders)
                    self.carry(desktop, lambda desktop=desktop, ordered=ordered: desktop.handle(ordered))

    def note_start(self, key):
        assert key not in self.starts, "an attempt started twice"
        stored = msgspec.json.decode(self.disk[Task, (key.job, key.task)], type=Task)
        assert key.attempt <= stored.attempts_issued, "an attempt started before its number was durable"
        self.starts.add(key)

    def submit(self):
        key, steps = self.random.randbytes(8).hex(), self.random.randint(1, 120)
        saving = self.random.choice([Saving.AUTO, Saving.AUTO, Saving.OFF])
        way = self.random.choice(list(Way))
        spec = JobSpec(("count",), NOTHING, name=str(steps), saving=saving, checkpoint_every_s=3, migrate=way)
        for _ in range(2):
            self.handle(home.Submitted("ada", "ada", key, spec, 0.0))
        if (Job, key[:8]) in self.disk:
            self.steps_due[key[:8]] = steps

    def ask(self, event):
        try:
            self.handle(event)
        except Refusal:
            return

    def run(self, seconds, each_step=lambda: None):
        for _ in range(round(seconds / STEP_S)):
            end = self.now + STEP_S
            while self._agenda and self._agenda[0][0] <= end:
                self.now, _, call = heapq.heappop(self._agenda)
                call()
            self.now = end
            self.handle(home.Tick())
            for desktop in self.desktops.values():
                desktop.step()
            each_step()
