"""When a job starts: its conditions on other jobs and their tasks, its date, and a hold at submission."""

import pytest

from cores.stored_coordinator import StoredCoordinator
from harvester.errors import RequestError
from harvester.jobs.arrays import parse_sweep
from harvester.model import (
    Array,
    AttemptEnd,
    CheckpointMode,
    Condition,
    EndReason,
    Milestone,
    Snapshot,
    State,
)
from harvester.protocol.messages import AttemptReport
from harvester_coordinator.core import events
from harvester_simulator.guest import NOTHING


@pytest.fixture
def home():
    home = StoredCoordinator()
    yield home
    home.check()


def view(home, job):
    home.check()
    return home.core.views.job_view(home.state.jobs[job])


def waits(home, job):
    return view(home, job).waits_for is not None


def submit_array(home, labels, **options):
    return home.submit(kind=Array(parse_sweep(labels)), saving=CheckpointMode.FOLDER, **options)


def end_item(home, job, item, exit_code):
    home.report()
    (task,) = home.state.dispatches[job].by_item[item]
    key = home.state.key_of(task, task.live)
    result = Snapshot(1, NOTHING, {})
    home.handle(events.SnapshotCommitted(key, result))
    ending = AttemptEnd(EndReason.EXIT, exit_code, result=result)
    home.report(AttemptReport(key, State.RUNNING, True, ending=ending))
    home.merge_outputs()


@pytest.mark.parametrize("is_late", [False, True], ids=["submitted before", "submitted after"])
@pytest.mark.parametrize(
    ("ending", "met"),
    [
        ("succeeded", {"started", "ended", "succeeded"}),
        ("failed", {"started", "ended", "failed"}),
        ("was cancelled", {"started", "ended", "failed"}),
    ],
)
def test_each_milestone_is_met_or_holds_the_child(home, ending, met, is_late):
    def submit_children():
        milestones = ("started", "ended", "succeeded", "failed")
        return {each: home.submit(conditions=(Condition(parent, Milestone(each)),)) for each in milestones}

    parent = home.submit()
    children = {} if is_late else submit_children()
    assert all(waits(home, child) for child in children.values())
    home.restart()
    if ending == "was cancelled":
        home.handle(events.Cancelled(parent))
    else:
        home.run(parent, exit_code=0 if ending == "succeeded" else 1)
    children = children or submit_children()
    assert {milestone for milestone, child in children.items() if not waits(home, child)} == met
    (held,) = (child for milestone, child in children.items() if milestone not in met)
    assert view(home, held).state == "held"
    assert f"job {parent} {ending}, so a condition" in view(home, held).reason
    home.handle(events.Released(held, False))
    assert not waits(home, held)


@pytest.mark.parametrize("kind", [{}, {"kind": Array(parse_sweep("1-3"))}], ids=["single", "array"])
def test_ending_a_users_own_hold_does_not_overlook_a_parent_that_has_failed_meanwhile(home, kind):
    parent = home.submit()
    child = home.submit(after=(parent,), held=True, **kind)
    home.run(parent, exit_code=1)
    home.handle(events.Released(child, False))
    assert view(home, child).state == "held"
    assert f"job {parent} failed" in view(home, child).reason
    home.handle(events.Released(child, False))
    assert view(home, child).state == "queued" and not waits(home, child)


def test_a_delay_counts_from_the_parents_start_and_outlives_a_restart(home):
    parent = home.submit()
    child = home.submit(conditions=(Condition(parent, Milestone.STARTED, delay_s=60),))
    home.wait(10)
    home.report(AttemptReport(home.start(parent), State.RUNNING, True))
    home.restart()
    home.wait(59)
    assert view(home, child).reason == "waiting for its time to start, in 1s"
    home.wait(1)
    assert not waits(home, child)


def test_any_one_condition_is_enough_and_only_the_last_failure_holds(home):
    first, second, third = home.submit(), home.submit(), home.submit()
    either = home.submit(conditions=(Condition(first), Condition(second)), any_condition=True)
    neither = home.submit(conditions=(Condition(first), Condition(third)), any_condition=True)
    home.run(first, exit_code=1)
    assert view(home, either).reason == f"waiting for any of job {first}, {second}"
    home.run(second)
    home.run(third, exit_code=1)
    assert not waits(home, either)
    assert view(home, neither).state == "held"


def test_a_held_parent_holds_its_child_until_it_is_cancelled(home):
    grandparent = home.submit()
    parent = home.submit(conditions=(Condition(grandparent, Milestone.FAILED),))
    child = home.submit(conditions=(Condition(parent, Milestone.ENDED),))
    home.run(grandparent)
    assert view(home, child).state == "held"
    home.handle(events.Cancelled(parent))
    assert not waits(home, child) and view(home, child).state == "queued"


def test_a_condition_on_one_task_ignores_the_others_and_follows_a_retry(home):
    parent = submit_array(home, "10,20,30")
    after_ten, after_twenty = (home.submit(conditions=(Condition(parent, task=each),)) for each in (10, 20))
    end_item(home, parent, 1, exit_code=3)
    assert f"task 20 of job {parent} failed" in view(home, after_twenty).reason
    assert view(home, after_ten).state == "queued" and waits(home, after_ten)
    home.restart()
    end_item(home, parent, 0, exit_code=0)
    assert not waits(home, after_ten)
    assert view(home, after_twenty).state == "held"
    home.handle(events.Retried(parent, "key", [1]))
    assert view(home, after_twenty).state == "queued"
    end_item(home, parent, 1, exit_code=0)
    assert not waits(home, after_twenty)
    with pytest.raises(RequestError, match="has no task 15"):
        home.submit(conditions=(Condition(parent, task=15),))


def test_an_array_that_follows_another_runs_only_the_tasks_that_succeeded_there(home):
    parent = submit_array(home, "1-2")
    child = submit_array(home, "2-3,1", conditions=(Condition(parent, Milestone.SAME_TASK_SUCCEEDED),))
    end_item(home, parent, 1, exit_code=1)
    assert waits(home, child)
    end_item(home, parent, 0, exit_code=0)
    assert view(home, child).tasks == {State.CANCELLED: 1, State.QUEUED: 2}
    assert home.state.dispatches[child].by_item.keys() == {1, 2}


@pytest.mark.parametrize("kind", [{}, {"kind": Array(parse_sweep("1-3"))}], ids=["single", "array"])
def test_a_job_waits_for_its_date_across_a_restart_and_for_its_release(home, kind):
    dated = home.submit(not_before=100.0, **kind)
    held = home.submit(held=True, **kind)
    home.restart()
    home.wait(99)
    assert (view(home, dated).waits_for, view(home, held).state) == ("date", "held")
    assert not home.state.queue
    home.wait(1)
    assert {job for job, _ in home.state.queue} == {dated}
    home.handle(events.Released(held, False))
    assert {job for job, _ in home.state.queue} == {dated, held}
