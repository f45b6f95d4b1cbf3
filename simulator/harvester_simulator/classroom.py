"""Simulates a class that walks in: at ten o'clock the owners of many busy desktops return within a minute."""

import math
from dataclasses import dataclass
from enum import StrEnum
from functools import partial
from random import Random
from statistics import median

from msgspec import Struct
from msgspec.structs import replace

from harvester_agent.core.idle_forecast import IdleForecaster, IdleHistory
from harvester_agent.owner.rules import policy_of
from harvester_simulator.bandwidth import Hardware
from harvester_simulator.data_path import SizedDataPath
from harvester_simulator.desktop import Desktop
from harvester_simulator.experiment import Configuration
from harvester_simulator.guest import Guest, job
from harvester_simulator.owners import DAY_S, HOUR_S, MINUTE_S
from harvester_simulator.world import World

_WEEK_S = 7 * DAY_S
_TEN_OCLOCK_S = 10 * HOUR_S
CLASS_AT = 2 * _WEEK_S + _TEN_OCLOCK_S
"""The class is on Mondays, and this is the third."""
_CLASS_S = 2 * HOUR_S
_FIRST_JOB_AT = CLASS_AT - 3.5 * HOUR_S
_LAST_JOB_AT = CLASS_AT - 1.5 * HOUR_S
_SAMPLE_EVERY_S = 300.0
_LOST_AFTER_S = 2 * HOUR_S
"""This makes heartbeats rare, for speed. The outcome says how long any message has taken."""


class Preparation(StrEnum):
    UNORDERED = "unordered"
    """As `UNPREPARED`, but the desktops take no turns, so all transfers share the link equally."""
    UNPREPARED = "unprepared"
    """The desktops have never seen the class. Their jobs have only the usual periodic checkpoints."""
    LEARNED = "learned"
    """The desktops have seen the class on the two Mondays before."""


@dataclass(frozen=True, kw_only=True)
class Classroom:
    desktops: int = 40
    guests: int = 1
    """Each desktop has this many jobs."""
    spare: int = 40
    """This many idle servers could each take one desktop's jobs."""
    class_s: float = _CLASS_S


class Outcome(Struct, frozen=True):
    """What the class has come to. Times count from the return of each job's own owner."""

    jobs: int
    moved: int
    """This many jobs ran elsewhere before the class was over."""
    median_move_s: float | None
    """This and the next are of the jobs that have moved, until each was running again."""
    longest_move_s: float | None
    longest_in_memory_s: float
    lost_work_s: float
    slowest_message_s: float
    carried_before_bytes: int
    """The link carried this much, in both directions, in the hour before the class."""
    carried_after_bytes: int


class ClassScenario:
    """One run. The world's checker raises `InvariantViolation` if a guest is not frozen at once."""

    def __init__(
        self, room: Classroom, hardware: Hardware, choice: Configuration, preparation: Preparation, seed: int
    ) -> None:
        self.world = world = World(seed, hardware)
        self._room = room
        self._rng = Random(f"{seed} class")
        self._rules = replace(policy_of(choice.agent), sample_every_s=_SAMPLE_EVERY_S)
        self._preparation = preparation
        self._displaced: list[tuple[Guest, float]] = []
        """These guests were there when their owner came, at these times."""
        world.clock.run(_FIRST_JOB_AT)
        self.site = world.add_site(
            replace(choice.coordinator, lost_after=_LOST_AFTER_S), choice.scheduling_config
        )
        self.desktops = [self._add_machine(dedicated=False) for _ in range(room.desktops)]
        if preparation is Preparation.LEARNED:
            history = _history_of_two_mondays()
            for desktop in self.desktops:
                desktop.core.forecaster.record = history
        world.open()
        for _ in range(room.desktops * room.guests):
            submit = partial(world.submit, self.site, job(DAY_S, can_be_saved=True))
            world.clock.at(self._rng.uniform(_FIRST_JOB_AT, _LAST_JOB_AT), submit)
        world.clock.at(_LAST_JOB_AT + MINUTE_S, self._add_spare_machines)
        for desktop in self.desktops:
            world.clock.at(CLASS_AT + self._rng.uniform(0, MINUTE_S), partial(self._sit_down, desktop))

    def run(self) -> Outcome:
        clock = self.world.clock
        clock.run(CLASS_AT - HOUR_S - clock.now)
        at_nine_bytes = self._carried_bytes()
        clock.run(HOUR_S)
        at_ten_bytes = self._carried_bytes()
        clock.run(MINUTE_S)
        can_move = min(len(self._displaced), self._room.spare * self._room.guests)
        while clock.now < CLASS_AT + _CLASS_S - MINUTE_S:
            clock.run(MINUTE_S)
            if len(self.moves_s()) >= can_move and all(guest.ended for guest, _ in self._displaced):
                break
        moves_s = list(self.moves_s().values())
        in_memory_s = (min(guest.ended_at, clock.now) - came_at for guest, came_at in self._displaced)
        return Outcome(
            jobs=len(self._displaced),
            moved=len(moves_s),
            median_move_s=round(median(moves_s), 1) if moves_s else None,
            longest_move_s=round(max(moves_s), 1) if moves_s else None,
            longest_in_memory_s=round(max(in_memory_s, default=0.0), 1),
            lost_work_s=round(self.lost_work_s(), 1),
            slowest_message_s=round(self.world.network.delay_s_longest, 3),
            carried_before_bytes=round(at_ten_bytes - at_nine_bytes),
            carried_after_bytes=round(self._carried_bytes() - at_ten_bytes),
        )

    def moves_s(self) -> dict[str, float]:
        """Returns, for each job that runs again, the time from its owner's return until it did."""
        return {
            guest.key.job: successor.started_at - came_at
            for guest, came_at in self._displaced
            if (successor := self._successor_of(guest))
        }

    def lost_work_s(self) -> float:
        return sum(self._lost_work_s(guest) for guest, _ in self._displaced)

    def _successor_of(self, guest: Guest) -> Guest | None:
        started = self.world.checker.jobs[guest.key.job].tasks[0].guests
        return next((each for each in started if each.key.attempt > guest.key.attempt), None)

    def _lost_work_s(self, guest: Guest) -> float:
        """A job that has yet to run again loses what was not in the last checkpoint that it made."""
        successor = self._successor_of(guest)
        kept_ms = successor.base_ms if successor else guest.saved_ms
        return (guest.done_ms - kept_ms) / 1000 if guest.ended_at < math.inf else 0.0

    def _carried_bytes(self) -> float:
        return self.site.link_in.carried_bytes + self.site.link_out.carried_bytes

    def _add_machine(self, *, dedicated: bool) -> Desktop:
        desktop = self.world.add_desktop(self.site, self._room.guests, self._rules, dedicated=dedicated)
        assert isinstance(desktop.data_path, SizedDataPath)
        desktop.data_path.takes_turns = self._preparation is not Preparation.UNORDERED
        return desktop

    def _add_spare_machines(self) -> None:
        """They come last, since the jobs would otherwise have started on them."""
        for _ in range(self._room.spare):
            self._add_machine(dedicated=True)

    def _sit_down(self, desktop: Desktop) -> None:
        at_work = (guest for guest in desktop.guests.values() if guest.started and not guest.ended)
        self._displaced += [(guest, self.world.clock.now) for guest in at_work]
        desktop.visit(self._room.class_s)


def _history_of_two_mondays() -> IdleHistory:
    forecaster = IdleForecaster(IdleHistory())
    forecaster.set_clock(0, 0)
    for now in range(0, round(_FIRST_JOB_AT) + 1, round(_SAMPLE_EVERY_S)):
        forecaster.note(not 0 <= now % _WEEK_S - _TEN_OCLOCK_S < _CLASS_S, now)
    return forecaster.record
