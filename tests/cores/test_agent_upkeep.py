"""The agent's core, when its coordinator changes its settings or asks for a checkup."""

from msgspec.structs import replace

from cores.factories import HOME
from cores.test_agent import BOOT, ONE, RULES, TWO, hosting, offer, touch
from harvester.model import Site
from harvester.model.central_settings import SettingAnswer, SettingStatus
from harvester.protocol.messages import Checkup, Loan, Orders
from harvester_agent.core import events
from harvester_agent.core.actions import Configure, Examine, Freeze, Kill

GRACE = (("grace", "1m"),)


def order(agent, home=HOME, **fields):
    return agent.handle(events.Ordered(home, Orders(BOOT, 0, 1, **fields)), 0)


def reconfigure(agent, now=0, cpus=2, memory_bytes=1 << 30, answers=(), **policy):
    event = events.Reconfigured(replace(RULES, **policy), cpus, memory_bytes, True, answers)
    return agent.handle(event, now)


def test_only_the_machines_own_coordinator_is_obeyed_and_only_once():
    agent = hosting()
    borrower = Site(b"b" * 32, "physics", "127.0.0.1:1")
    loan = Loan(borrower, 1, 60)
    order(agent, loan=loan)
    assert order(agent, borrower.id, settings=GRACE, checkup="1", labels=("gpu",)) == []
    assert agent.machine.labels == ()
    assert order(agent, settings=GRACE, checkup="1", loan=loan) == [Configure(GRACE), Examine("1")]
    agent.handle(events.Examined(Checkup("1", ())), 0)
    assert order(agent, settings=GRACE, checkup="1", loan=loan) == []
    assert order(agent, checkup="2", loan=loan) == [Configure(()), Examine("2")]


def test_a_stored_setting_that_was_unset_meanwhile_is_dropped():
    agent = hosting()
    reconfigure(agent, answers=(SettingAnswer("grace", "1m", SettingStatus.APPLIED),))
    assert order(agent, settings=GRACE) == []
    assert order(agent) == [Configure(())]


def test_guests_keep_the_room_and_the_limits_that_they_came_with():
    agent = hosting(ONE, memory_bytes=512 << 20)
    assert reconfigure(agent, cpus=1, memory_bytes=64 << 20, processes_max=1) == []
    usage = events.ResourceUsage(memory_bytes=256 << 20, processes=5)
    assert agent.handle(events.Sampled(usage={ONE: usage}), 1) == []
    assert not offer(agent, TWO, 1)

    later = hosting()
    reconfigure(later, processes_max=1)
    assert offer(later, ONE, 0)
    later.handle(events.Fetched(ONE), 0)
    assert Kill in map(type, later.handle(events.Sampled(usage={ONE: usage}), 1))


def test_a_longer_quiet_time_evicts_no_guest_but_counts_from_the_next_input():
    empty, busy = hosting(), hosting()
    quiet_at = RULES.idle_after_s + 1
    for agent in (empty, busy):
        touch(agent, 0)
        agent.handle(events.Sampled(), quiet_at)
    assert offer(busy, ONE, quiet_at)
    busy.handle(events.Fetched(ONE), quiet_at)
    for agent in (empty, busy):
        assert reconfigure(agent, quiet_at, idle_after_s=3600) == []
    assert (empty.availability().state, busy.availability().state) == ("owner", "available")
    assert touch(busy, quiet_at + 1) == [Freeze(ONE)]
    busy.handle(events.Sampled(), 3 * quiet_at)
    assert busy.availability().state == "owner"
