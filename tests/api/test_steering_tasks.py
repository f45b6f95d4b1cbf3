"""Signals, restarts, rules for exit codes, and the cancelling of single tasks, as the home decides them."""

import pytest

from harvester.errors import RequestError
from harvester.jobs.arrays import parse_sweep
from harvester.model import Array, AttemptEnd, EndReason, Gang, ItemResult, Restart, Signal, Snapshot, State
from harvester.protocol import messages
from harvester.protocol.messages import AttemptReport

USR1 = Signal("SIGUSR1")


def view(member, job):
    return member.ask(messages.Watch(job)).job


def tasks(member, job):
    return {task.task: task.state for task in member.ask(messages.ListTasks(job)).tasks}


def end(agent, attempt, by=EndReason.EXIT, exit_code=85, restart=None):
    result = Snapshot(1, agent.upload({"step": b"1"}, attempt), {}, ran_s=50.0, is_warned=True)
    agent.ask(messages.CommitSnapshot(attempt, result))
    ending = AttemptEnd(by, exit_code, result=result, restart=restart)
    return agent.report(AttemptReport(attempt, State.RUNNING, True, ending=ending)), result


def test_a_signal_is_ordered_once_until_it_is_delivered_and_follows_a_saved_job(ada, agent):
    job = ada.submit()
    with pytest.raises(RequestError, match="running no task"):
        ada.ask(messages.SendSignal(job, "aa" * 8, USR1))
    first = agent.start()
    with pytest.raises(RequestError, match="cannot be sent SIGCONT"):
        ada.ask(messages.SendSignal(job, "aa" * 8, Signal("SIGCONT")))
    for key in ("aa" * 8, "aa" * 8, "bb" * 8):
        ada.ask(messages.SendSignal(job, key, USR1))
    assert agent.report(AttemptReport(first, State.RUNNING, True)).signals == (
        (first, 1, USR1),
        (first, 2, USR1),
    )
    assert agent.report(AttemptReport(first, State.RUNNING, True, last_signal=1)).signals == (
        (first, 2, USR1),
    )
    agent.leave_saved(first, has_memory=True)
    second = agent.start()
    assert agent.report(AttemptReport(second, State.RUNNING, True)).signals == ((second, 2, USR1),)
    agent.leave_saved(second)  # Its command starts again, and has had no time to set a handler.
    assert agent.report(AttemptReport(agent.start(), State.RUNNING, True)).signals == ()


@pytest.mark.parametrize(
    ("restart", "ran_s", "restarts"), [(Restart.BY_EXIT_CODE, 50, 0), (Restart.ASKED, 0, 1)]
)
def test_a_restart_makes_the_result_a_checkpoint_and_uses_no_retry(ada, agent, restart, ran_s, restarts):
    job = ada.submit(restart_code=85, may_ask_to_restart=True, time_s=60.0)
    orders, result = end(agent, agent.start(), restart=restart)
    (again,) = orders.start
    assert (again.checkpoint.manifest, again.checkpoint.ran_s) == (result.manifest, ran_s)
    assert (again.restarts, again.checkpoint.is_warned) == (restarts, not restarts)
    attempt = agent.start()
    ada.ask(messages.Cancel(job))
    end(agent, attempt, restart=restart)
    assert view(ada, job).state == "cancelled"


def test_a_job_that_restarts_without_end_is_given_up(ada, agent, monkeypatch):
    monkeypatch.setattr("harvester_coordinator.core.jobs.attempt_end.RESTARTS_MAX", 2)
    job = ada.submit(restart_code=85)
    for _ in range(3):
        end(agent, agent.start(), restart=Restart.BY_EXIT_CODE)
    assert (view(ada, job).state, view(ada, job).reason) == (
        "failed",
        "it has started again 2 times, which is the limit",
    )
    with pytest.raises(RequestError, match="only a plain job or an array"):
        ada.submit(restart_code=85, kind=Gang(2))


@pytest.mark.parametrize("kind", [{}, {"kind": Array(parse_sweep("1"))}], ids=["single", "array"])
@pytest.mark.parametrize(
    ("codes", "state"), [([0, 1, 3], "done"), ([0, 7], "failed"), ([1, 1, 1, 0], "failed")]
)
def test_exit_codes_decide_what_is_success_and_what_is_tried_again(ada, agent, kind, codes, state):
    job = ada.submit(retries=3, success_code=3, final_codes=(7,), **kind)
    for code in codes:
        agent.finish(agent.start(), exit_code=code)
    assert view(ada, job).tasks == {state: 1}


def test_single_tasks_are_cancelled_whether_they_run_or_wait(site, ada, agent):
    job = ada.submit(kind=Array(parse_sweep("10-60:10"), at_once=1))
    running = agent.start()
    ada.ask(messages.Cancel(job, parse_sweep("10-20,50")))
    assert running in site.orders[agent.key.hex()].cancel
    end(agent, running, EndReason.CANCEL, 137)
    assert [label for label, state in tasks(ada, job).items() if state == "cancelled"] == [10, 20, 50]
    ada.ask(messages.Retry(job, "cc" * 8))
    assert "cancelled" not in tasks(ada, job).values()
    with pytest.raises(RequestError, match="has no such task"):
        ada.ask(messages.Cancel(job, parse_sweep("11")))
    with pytest.raises(RequestError, match="is no array"):
        ada.ask(messages.Cancel(ada.submit(), parse_sweep("1")))


def test_a_cancelled_task_in_a_batch_stays_cancelled(ada, agent):
    job = ada.submit(kind=Array(parse_sweep("0-40")))
    agent.finish(agent.start())
    while not agent.report().start[0].is_batch_worker:
        agent.finish(agent.start())
    worker = agent.start()
    items = agent.ask(messages.GetBatch(worker, 1, [], 2)).items
    ada.ask(messages.Cancel(job, parse_sweep(str(items[0]))))
    agent.ask(messages.GetBatch(worker, 2, [ItemResult(item) for item in items], 0))
    assert [tasks(ada, job)[item] for item in items] == ["cancelled", "done"]
