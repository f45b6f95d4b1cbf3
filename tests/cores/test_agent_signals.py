"""When the agent's core signals a job: for its user, and to warn it of its time limit."""

import pytest
from msgspec.structs import replace

from cores.factories import HOME
from cores.test_agent import BOOT, ONE, RULES, hosting, touch
from cores.test_termination_grace import sample_until_a_step, steps
from harvester.model import AttemptEnd, EndReason, Restart, Signal, Snapshot, TimeWarning
from harvester.protocol.messages import Assignment, Orders
from harvester_agent.core import events
from harvester_agent.core.actions import SendSignal, Terminate, Thaw
from harvester_agent.core.attempt import AttemptState
from harvester_simulator.guest import NOTHING

USR1 = Signal("SIGUSR1")


@pytest.mark.parametrize(("before_s", "due_at"), [(25, 5), (90, 10)])
def test_the_warning_comes_once_and_never_at_the_very_start(before_s, due_at):
    agent = hosting(ONE, savable=False, time_s=30, time_warning=TimeWarning(USR1, before_s))
    assert sample_until_a_step(agent, 1) == (due_at, [SendSignal(ONE, USR1)])
    now, (step,) = sample_until_a_step(agent, due_at + 1)
    assert (now, type(step)) == (30, Terminate)


def test_a_checkpoint_says_whether_it_has_had_the_warning():
    agent = hosting(ONE, time_s=30, time_warning=TimeWarning(USR1, 25))
    attempt = agent.attempts[ONE]

    def saved_and_resumed(now):
        agent.handle(events.Saved(ONE, Snapshot(now, NOTHING, {}, has_memory=True), runs_on=True), now)
        return AttemptState.assigned(Assignment(ONE, attempt.spec, "ada", attempt.snapshot))

    assert saved_and_resumed(1).warning_in_s == 4
    sample_until_a_step(agent, 2)
    assert saved_and_resumed(6).warning_in_s > 30


def test_a_frozen_job_gets_its_signal_once_when_it_thaws():
    agent = hosting(ONE, rules=replace(RULES, save_after_s=100, idle_after_s=20))
    touch(agent, 1)
    orders = events.Ordered(HOME, Orders(BOOT, 0, 1, signals=((ONE, 1, USR1),)))
    assert steps(agent.handle(orders, 2)) == []
    assert sample_until_a_step(agent, 2) == (21, [Thaw(ONE), SendSignal(ONE, USR1)])
    assert steps(agent.handle(orders, 21)) == []
    assert agent.attempts[ONE].report().last_signal == 1


def test_a_job_that_asks_to_restart_is_terminated():
    agent = hosting(ONE, may_ask_to_restart=True)
    sample = events.Sampled(usage={ONE: events.ResourceUsage(asks_to_restart=True)})
    assert steps(agent.handle(sample, 1)) == [
        Terminate(ONE, AttemptEnd(EndReason.EXIT, restart=Restart.ASKED))
    ]
