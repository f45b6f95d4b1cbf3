"""The decisions about the lease, and the epochs by which agents tell a deposed leader."""

from random import Random

import pytest

from harvester.protocol.messages import Orders
from harvester_agent.core.heartbeat import ReportSender
from harvester_coordinator.leadership.lease import LEASE_S, Answer, Lease, Phase


def ask(lease, now, answer, answered_at=None):
    assert lease.begin_asking(now)
    lease.note_answer(answer, answered_at or now)


def leader(now=0):
    ask(lease := Lease(), now, Answer.GRANTED)
    return lease


def test_a_standby_waits_for_as_long_as_it_is_refused_or_unanswered():
    lease = Lease()
    ask(lease, 0, Answer.REFUSED)
    ask(lease, 1000, Answer.NONE)
    assert lease.phase(2000) is Phase.STANDBY
    assert 0 < lease.wait_s(1000) < 1


def test_a_lease_counts_from_the_request_and_ends_before_the_database_says_so():
    ask(lease := Lease(), 0, Answer.GRANTED, answered_at=5)
    assert lease.phase(5) is Phase.LEADER
    assert lease.phase(LEASE_S - 0.5) is Phase.DEPOSED


def test_a_leader_outlasts_a_short_outage_but_not_a_refusal():
    lease = leader()
    ask(lease, 3, Answer.NONE)
    ask(lease, 5, Answer.GRANTED)
    assert lease.phase(11) is Phase.LEADER
    ask(lease, 11, Answer.REFUSED)
    assert lease.phase(11) is Phase.DEPOSED


def test_a_renewal_that_arrives_after_the_lapse_does_not_revive_the_leader():
    lease = leader()
    ask(lease, 6, Answer.GRANTED, answered_at=LEASE_S)
    assert lease.phase(LEASE_S) is Phase.DEPOSED
    assert not lease.begin_asking(LEASE_S)


def test_a_leader_whose_loop_is_stuck_stops_renewing():
    lease = leader()
    lease.note_turn(0)
    for now in range(1, 100):
        if lease.begin_asking(now):
            lease.note_answer(Answer.GRANTED, now)
        assert now > 60 or lease.phase(now) is Phase.LEADER
    assert lease.phase(100) is Phase.DEPOSED


def test_a_takeover_that_hangs_does_not_keep_the_lease_for_ever():
    lease = leader()
    for now in range(1, 400):
        if lease.begin_asking(now):
            lease.note_answer(Answer.GRANTED, now)
        assert now > 300 or lease.phase(now) is Phase.LEADER
    assert lease.phase(400) is Phase.DEPOSED


class Contender:
    """A coordinator whose requests and answers are delayed or lost, and which starts afresh when deposed."""

    def __init__(self, row, rng):
        self.lease, self.epoch, self.wakes_at = Lease(), 0, 0
        self._row, self._rng = row, rng
        self._steps = self._live()
        next(self._steps)

    def step(self, now):
        if now >= self.wakes_at:
            self.wakes_at = now + self._steps.send(now)

    def _delay_s(self):
        return self._rng.choice([0] * 12 + [1, 4, 9, 20])

    def _live(self):
        now = yield
        while True:
            self.lease.note_turn(now)
            if not self.lease.begin_asking(now):
                self.lease, self.epoch = Lease(), 0
                continue
            now = yield self._delay_s()
            is_granted = self.epoch == self._row["epoch"] if self.epoch else self._row["expires_at"] < now
            if is_granted:
                self._row.update(epoch=self.epoch or self._row["epoch"] + 1, expires_at=now + LEASE_S)
            epoch = self._row["epoch"]
            now = yield self._delay_s()
            if self._rng.random() < 0.1:
                self.lease.note_answer(Answer.NONE, now)
            else:
                self.lease.note_answer(Answer.GRANTED if is_granted else Answer.REFUSED, now)
                self.epoch = epoch if is_granted else self.epoch
            now = yield self.lease.wait_s(now) if self.lease.phase(now) is not Phase.DEPOSED else 0


@pytest.mark.parametrize("seed", range(5))
def test_only_the_holder_of_the_newest_epoch_ever_leads(seed):
    row, rng = {"epoch": 0, "expires_at": -1}, Random(seed)
    contenders = [Contender(row, rng) for _ in range(3)]
    led = set()
    for now in (tick / 4 for tick in range(4000)):
        for contender in contenders:
            contender.step(now)
        leading = [each.epoch for each in contenders if each.lease.phase(now) is Phase.LEADER]
        assert leading in ([], [row["epoch"]])
        led.update(leading)
    assert len(led) > 10


def test_an_agent_ignores_a_deposed_leader_but_follows_a_site_that_has_left_postgres():
    sender = ReportSender(0)
    assert sender.accept(Orders("boot", 1, 1, epoch=8))
    assert not sender.accept(Orders("boot", 2, 1, epoch=7))
    assert sender.accept(Orders("boot", 2, 1, epoch=0))
