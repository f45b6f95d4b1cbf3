"""The agent's core between a job's SIGTERM and its SIGKILL."""

from msgspec.structs import replace

from cores.factories import HOME
from cores.test_agent import BOOT, ONE, RULES, hosting, touch
from harvester.model import TERMINATION_GRACE_S, AttemptEnd, EndReason
from harvester.protocol.messages import Orders
from harvester_agent.core import actions, events
from harvester_agent.core.actions import Freeze, Kill, Terminate, Thaw

CANCELLED = AttemptEnd(EndReason.CANCEL)


def cancel(agent, now):
    return steps(agent.handle(events.Ordered(HOME, Orders(BOOT, 0, 1, cancel=(ONE,))), now))


def steps(decided):
    return [action for action in decided if isinstance(action, actions.AttemptAction)]


def sample_until_a_step(agent, now):
    """Samples come every second, as they would from a live agent."""
    for second in range(now, now + 100):
        if decided := steps(agent.handle(events.Sampled(), second)):
            return second, decided
    raise AssertionError("the core did nothing")


def test_a_job_is_killed_a_grace_after_its_time_is_up():
    agent = hosting(ONE, time_s=3)
    now, (terminate,) = sample_until_a_step(agent, 1)
    assert (now, type(terminate), terminate.ending.by) == (3, Terminate, EndReason.TIME)
    assert sample_until_a_step(agent, 4) == (3 + TERMINATION_GRACE_S, [Kill(ONE, terminate.ending)])


def test_the_owners_return_freezes_it_and_it_then_has_only_the_time_that_saving_would_have():
    agent = hosting(ONE, savable=False, stay=True, rules=replace(RULES, idle_after_s=100))
    assert cancel(agent, 1) == [Terminate(ONE, CANCELLED)]
    assert steps(touch(agent, 2)) == [Freeze(ONE)]
    thawed_at = 2 + RULES.save_after_s
    assert sample_until_a_step(agent, 2) == (thawed_at, [Thaw(ONE, for_a_turn=True)])
    assert RULES.save_limit_s < TERMINATION_GRACE_S - 1
    now, decided = sample_until_a_step(agent, int(thawed_at))
    assert (now, decided[-1]) == (thawed_at + RULES.save_limit_s, Kill(ONE, CANCELLED))


def test_time_spent_frozen_is_not_taken_from_the_grace():
    agent = hosting(ONE, rules=replace(RULES, save_after_s=100, idle_after_s=20))
    touch(agent, 1)
    assert cancel(agent, 2) == [Terminate(ONE, CANCELLED)]
    assert sample_until_a_step(agent, 2) == (21, [Thaw(ONE)])
    assert sample_until_a_step(agent, 22) == (21 + TERMINATION_GRACE_S, [Kill(ONE, CANCELLED)])


def test_where_no_guest_may_run_beside_the_owner_it_is_killed_at_once():
    agent = hosting(ONE, rules=replace(RULES, save_limit_s=0))
    touch(agent, 1)
    assert cancel(agent, 2) == [Terminate(ONE, CANCELLED), Kill(ONE, CANCELLED)]
