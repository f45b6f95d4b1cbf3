"""A frozen job that cannot be saved starts again elsewhere, once it has waited as long as its work took."""

import pytest
from msgspec.structs import replace

from cores.factories import HOME, chosen
from cores.test_agent import BOOT, ONE, RULES, hosting, saved, touch
from harvester.model import Gang
from harvester.protocol.messages import Orders
from harvester_agent.core import events
from harvester_agent.core.attempt_phases import Phase
from harvester_coordinator.core.views.jobs import job_view
from harvester_coordinator.scheduling.config import SchedulingConfig
from harvester_simulator.guest import job
from harvester_simulator.world import World

PATIENT = replace(RULES, grace_s=600, idle_after_s=900)


def has_a_running_guest(desk):
    return any(attempt.phase is Phase.RUNNING for attempt in desk.core.attempts.values())


class Office:
    """Two desktops. A job has run on one of them for 15 s when that one's owner comes."""

    def __init__(self, **options):
        self.world = World(0)
        self.site = self.world.add_site(chosen(), SchedulingConfig())
        desks = [self.world.add_desktop(self.site, 1, PATIENT, dedicated=False) for _ in range(2)]
        self.world.open()
        self.world.clock.run(15)
        self.job = self.world.submit(self.site, replace(job(1000, can_be_saved=False), **options))
        while not (hosts := list(filter(has_a_running_guest, desks))):
            self.world.clock.run(0.1)
        self.world.clock.run(15)
        hosts[0].visit(3600)

    def endings_after(self, seconds):
        self.world.clock.run(seconds)
        state = self.site.core.state
        return [attempt.ended_by for attempt in job_view(state, state.jobs[self.job]).attempts]


def test_it_waits_as_long_as_it_has_worked():
    office = Office()
    assert office.endings_after(14) == [None]
    assert office.endings_after(6) == ["owner", None]


def test_with_stay_it_waits_on():
    assert Office(stay=True).endings_after(100) == [None]


def test_it_waits_until_a_machine_is_free():
    office = Office()
    office.world.submit(office.site, job(100, can_be_saved=False))
    assert office.endings_after(95) == [None]
    assert office.endings_after(20) == ["owner", None]


def would_restart_at(agent, start):
    for now in range(start, 200):
        agent.handle(events.Sampled(), now)
        if agent.attempts[ONE].report().would_restart:
            return now
    return None


def test_only_the_work_since_the_last_checkpoint_counts():
    agent = hosting(ONE, rules=PATIENT, checkpoint_every_s=0)
    for now in range(1, 51):
        agent.handle(events.Sampled(), now)
        if now == 40:
            saved(agent, 1, now, 1)
    touch(agent, 50)
    agent.handle(events.Sampled(), 51)
    agent.handle(events.SaveFailed(ONE, "a socket is open"), 51)
    assert would_restart_at(agent, 52) == 60


@pytest.mark.parametrize(("options", "at"), [({}, 4), ({"kind": Gang(2)}, None)])
def test_a_rank_does_not_ask_to_restart(options, at):
    agent = hosting(ONE, savable=False, rules=PATIENT, **options)
    touch(agent, 2)
    assert would_restart_at(agent, 3) == at


def test_an_order_that_comes_after_the_owner_has_left_is_not_kept_for_the_next_freeze():
    agent = hosting(ONE, savable=False, rules=replace(PATIENT, idle_after_s=20))
    agent.handle(events.Ordered(HOME, Orders(BOOT, 0, 1, restart_elsewhere=(ONE,))), 1)
    touch(agent, 2)
    assert would_restart_at(agent, 3) == 4
    assert agent.attempts[ONE].is_active
