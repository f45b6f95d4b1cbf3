"""The agent's decisions about sleep."""

import math

import pytest
from msgspec.structs import replace

from cores.factories import HOME
from cores.test_agent import BOOT, ONE, hosting, offer, touch
from cores.test_agent import RULES as USUAL
from harvester.config.hours import Hours
from harvester.model import AttemptEnd, Availability, EndReason
from harvester.protocol.messages import Orders
from harvester_agent.core import actions, events, reasons

RULES = replace(USUAL, idle_after_s=120, sleep_after_s=300, sample_every_s=10)
HOUR_S = 3600
DAY_S = 24 * HOUR_S


class Desk:
    def __init__(self, hours="always", may_keep_awake=True):
        self.agent = hosting(rules=RULES)
        self.now = 0
        self.handle(events.PowerConditions(may_keep_awake, (Hours.parse(hours),)))

    def handle(self, event):
        return self.agent.handle(event, self.now)

    def order(self, **orders):
        return self.handle(events.Ordered(HOME, Orders(BOOT, 1 << 30, 30, **orders)))

    def wait(self, seconds):
        """Returns how long it took for the agent to ask for sleep, or None if it did not."""
        for waited_s in range(10, seconds + 1, 10):
            self.now += 10
            if actions.Suspend() in self.handle(events.Sampled(local_s=self.now)):
                return waited_s
        return None

    def sleep(self, seconds):
        self.handle(events.Sleeping())
        self.now += seconds
        self.handle(events.Woke())
        self.handle(events.Sampled(local_s=self.now))

    def start_a_guest(self):
        assert offer(self.agent, ONE, self.now)
        self.handle(events.Fetched(ONE))

    def end_the_guest(self):
        self.handle(events.Ended(ONE, AttemptEnd(EndReason.EXIT, 0)))
        self.order(forget=(ONE,))

    def notice(self):
        self.handle(events.Sleeping())
        return self.agent.sleep.notice


def test_only_a_guest_that_is_at_work_keeps_the_machine_awake():
    desk = Desk()
    assert not desk.agent.sleep.keeps_awake
    desk.start_a_guest()
    assert desk.agent.sleep.keeps_awake
    touch(desk.agent, 0)
    assert desk.agent.attempts and not desk.agent.sleep.keeps_awake


def test_a_machine_on_battery_or_against_the_rule_is_neither_kept_awake_nor_woken():
    desk = Desk(may_keep_awake=False)
    desk.start_a_guest()
    desk.order(is_wakeable=True)
    assert not desk.agent.sleep.keeps_awake and desk.notice().windows == ()


def test_the_machine_stays_awake_until_the_result_has_arrived_and_briefly_for_the_next_guest():
    desk = Desk()
    desk.handle(events.Connected(HOME))
    desk.start_a_guest()
    desk.handle(events.Ended(ONE, AttemptEnd(EndReason.EXIT, 0)))
    desk.wait(60)
    assert desk.agent.sleep.keeps_awake
    desk.order(forget=(ONE,))
    assert desk.agent.sleep.keeps_awake
    desk.wait(10)
    assert not desk.agent.sleep.keeps_awake


def test_sleep_waits_until_the_coordinator_has_heard_of_it():
    desk = Desk()
    desk.handle(events.Connected(HOME))
    (sent,) = desk.handle(events.Sleeping())
    assert sent.report.availability == "asleep" and desk.agent.delays_sleep
    desk.handle(events.Ordered(HOME, Orders(BOOT, sent.report.sequence, 30)))
    assert not desk.agent.delays_sleep


def test_the_hours_are_told_only_to_a_coordinator_that_may_wake_the_machine():
    assert Desk("18:00-08:00").notice().windows == ()
    desk = Desk("Mon-Fri 18:00-08:00")
    desk.order(is_wakeable=True)
    desk.wait(10 * HOUR_S)
    notice = desk.notice()
    assert notice.time_of_week_s == 10 * HOUR_S
    assert notice.windows == tuple((day * DAY_S + 8 * HOUR_S, day * DAY_S + 22 * HOUR_S) for day in range(5))
    for weeks_s in (0, 21 * DAY_S):
        assert notice.lends_from(weeks_s + 8 * HOUR_S, 600)
        assert not notice.lends_from(weeks_s + 8 * HOUR_S - 1, 600)
        assert not notice.lends_from(weeks_s + 22 * HOUR_S - 300, 600)
        assert not notice.lends_from(weeks_s + 5 * DAY_S + 9 * HOUR_S, 600)


def test_a_machine_that_always_lends_may_be_woken_across_the_end_of_a_week():
    desk = Desk()
    desk.order(is_wakeable=True)
    assert desk.notice().lends_from(7 * DAY_S - 1, 600)


@pytest.mark.parametrize(
    ("event", "after_two_hours"),
    [
        (events.Paused(HOUR_S, ""), True),
        (events.Paused(math.inf, ""), False),
        (events.Vetoed(reasons.in_use("you are running blender")), False),
    ],
)
def test_a_paused_or_busy_machine_is_not_to_be_woken(event, after_two_hours):
    desk = Desk()
    desk.order(is_wakeable=True)
    desk.handle(event)
    notice = desk.notice()
    assert not notice.lends_from(60, 600)
    assert notice.lends_from(2 * HOUR_S, 600) == after_two_hours


def woken(**options):
    desk = Desk(**options)
    desk.handle(events.Ordered(HOME, Orders(BOOT, 0, 30, is_wakeable=True)))
    desk.sleep(HOUR_S)
    touch(desk.agent, desk.now + 0.5)  # The desktop resets its idle counter.
    desk.now += 1
    desk.agent.handle(events.Ordered(HOME, Orders(BOOT, 0, 30, was_woken=True)), desk.now)
    return desk


def test_a_woken_machine_sleeps_again_after_its_last_guest_and_asks_again_if_refused():
    desk = woken()
    assert desk.agent.sleep.keeps_awake
    assert desk.wait(130) is None
    desk.start_a_guest()
    assert desk.wait(HOUR_S) is None
    desk.end_the_guest()
    assert desk.wait(HOUR_S) == 300
    assert desk.wait(HOUR_S) == 300


def test_no_coordinator_can_put_a_machine_to_sleep_that_did_not_agree_to_be_woken():
    never_slept = Desk()
    never_slept.order(is_wakeable=True, was_woken=True)
    assert never_slept.wait(HOUR_S) is None
    assert woken(may_keep_awake=False).wait(HOUR_S) is None


def test_a_busy_program_outside_the_hours_keeps_a_machine_from_being_put_to_sleep_or_woken():
    desk = woken()
    desk.handle(events.Vetoed(reasons.LendingStatus(Availability.PAUSED, "outside its hours")))
    desk.handle(replace(desk.agent.sleep.conditions, has_busy_program=True))
    assert desk.wait(HOUR_S) is None
    desk.order(is_wakeable=True)
    assert desk.notice().windows == ()


def test_a_woken_machine_is_not_put_to_sleep_during_an_upgrade():
    desk = woken()
    desk.handle(events.Upgrading(True))
    assert desk.wait(HOUR_S) is None
    desk.handle(events.Upgrading(False))
    assert desk.wait(HOUR_S) == 300


def test_a_woken_machine_is_left_to_an_owner_who_has_come():
    desk = woken()
    desk.wait(60)
    touch(desk.agent, desk.now)
    desk.order(was_woken=True)
    assert not desk.agent.sleep.keeps_awake and desk.wait(HOUR_S) is None


@pytest.mark.parametrize(
    "sample",
    [events.Sampled(foreign_cores=4), events.Sampled((events.SensorHealth("x11", 0, "it hangs"),))],
    ids=["load", "failed sensor"],
)
def test_a_woken_machine_stays_up_while_its_owner_may_be_there(sample):
    desk = woken()
    for _ in range(100):
        desk.now += 10
        assert actions.Suspend() not in desk.handle(sample)
    assert desk.wait(HOUR_S)


def test_a_machine_that_its_owner_woke_or_that_never_sleeps_is_not_put_to_sleep():
    for has_slept in (False, True):
        desk = Desk()
        if has_slept:
            desk.sleep(HOUR_S)
            desk.wait(130)
        desk.start_a_guest()
        desk.wait(HOUR_S)
        desk.end_the_guest()
        assert desk.wait(HOUR_S) is None


@pytest.mark.parametrize(
    ("sleeps_after_s", "idle_before_s", "guest_s", "sleeps"),
    [
        ((1200, 1200), 130, 1500, True),
        ((1200, 1200), 130, 600, False),
        ((1200, 1200), 1500, 1500, False),
        ((600, 1200), 130, 1500, False),
    ],
)
def test_a_machine_is_put_to_sleep_if_guests_have_kept_it_past_its_own_idle_time(
    sleeps_after_s, idle_before_s, guest_s, sleeps
):
    desk = Desk()
    for quiet_s in sleeps_after_s:
        desk.wait(quiet_s)
        desk.sleep(HOUR_S)
    desk.wait(idle_before_s)  # If it stays up for over 20 minutes now, its timer has been turned off.
    desk.start_a_guest()
    desk.wait(guest_s)
    desk.end_the_guest()
    assert bool(desk.wait(HOUR_S)) == sleeps
