"""The coordinator's core: rules that a pool of real processes would take too long to reach."""

import pytest

from cores.factories import coordinator
from harvester.errors import RequestError
from harvester.model import (
    SAVES_PROCESSES,
    AttemptEnd,
    Availability,
    CheckpointMode,
    EndReason,
    JobSpec,
    MachineInfo,
    Snapshot,
    State,
)
from harvester.protocol.messages import AttemptReport, Report
from harvester_coordinator.core import actions, events
from harvester_coordinator.core.views import explain
from harvester_coordinator.core.views.jobs import job_view
from harvester_coordinator.scheduling.config import SchedulingConfig, User
from harvester_simulator.guest import NOTHING

JOB = "aaaaaaaa"


def new_home():
    home = coordinator()
    home.handle(events.Submitted("ada", "ada", JOB, JobSpec(("job",), NOTHING), 0), 0)
    return home


def report(home, name, *runs, cpus=4, arch="x86_64", now=0, capabilities=()):
    """The attempts that the home asks anyone to start, by machine."""
    machine = MachineInfo(
        name, cpus, 1 << 30, "linux", arch, "3.11", dedicated=name == "server", capabilities=capabilities
    )
    state = Report("b007b007", 1, machine, Availability.AVAILABLE, "idle", cpus, 1 << 30, runs)
    decided = home.handle(events.Reported(name, state), now)
    kinds = [type(action) for action in decided]
    assert kinds == sorted(kinds, key=lambda kind: kind is actions.Send), (
        "nothing is said before it is stored"
    )
    sent = (action for action in decided if isinstance(action, actions.Send))
    return {send.machine: send.orders.start[0].key for send in sent if send.orders.start}


def end(home, starts, by, now=0):
    ((name, key),) = starts.items()
    return report(
        home, name, AttemptReport(key, State.MOVING, True, ending=AttemptEnd(by, detail="why")), now=now
    )


def test_after_three_wasted_evictions_the_user_is_told_and_a_dedicated_machine_is_preferred():
    home = new_home()
    starts = report(home, "one")
    report(home, "two")
    report(home, "server", cpus=1)
    route = [*starts]
    for _ in range(3):
        route += (starts := end(home, starts, EndReason.OWNER))
    assert route == ["one", "two", "one", "server"]
    assert "prefers dedicated machines" in explain.why(home.state, home.state.jobs[JOB]).history[-1]


def test_a_job_that_outgrows_its_quota_fails_and_does_not_wait_for_ever():
    home = coordinator(scheduling_config=SchedulingConfig(users={"ada": User(max_memory=100 << 20)}))
    home.handle(events.Submitted("ada", "ada", JOB, JobSpec(("job",), NOTHING), 0), 0)
    starts = report(home, "one")
    for peak_mib in (80, 120):
        ending = AttemptEnd(EndReason.OUTGREW, peak_memory_bytes=peak_mib << 20)
        starts = report(home, "one", AttemptReport(starts["one"], State.MOVING, True, ending=ending))
    assert view(home).reason == "used 120 MiB of memory, and your quota is 100 MiB"


def test_a_job_is_bound_to_the_platform_where_it_first_ran():
    home = new_home()
    starts = report(home, "intel")
    report(home, "arm", arch="aarch64", cpus=64)
    assert list(end(home, starts, EndReason.OWNER)) == ["intel"]


def test_a_machine_that_failed_a_task_is_offered_it_again_only_later():
    home = new_home()
    assert end(home, report(home, "one"), EndReason.FAULT) == {}
    assert explain.why(home.state, home.state.jobs[JOB]).machines == {"one": "why"}
    home.handle(events.Tick(), 61)
    assert report(home, "one", now=61)["one"].attempt == 2


def test_an_order_that_was_lost_is_given_again_as_the_same_attempt():
    home = new_home()
    assert report(home, "one") == report(home, "one") != {}


def test_a_machine_that_comes_back_is_preferred_to_a_successor_that_has_not_started():
    home = new_home()
    running = AttemptReport(report(home, "one")["one"], State.RUNNING, True)
    report(home, "one", running)
    report(home, "two", now=99)
    home.handle(events.Tick(), 101)
    assert home.state.tasks[JOB][0].live.machine == "two"
    report(home, "one", running, now=102)
    assert [(each.machine, each.ended_by) for each in home.state.tasks[JOB][0].attempts] == [("one", None)]
    assert report(home, "two", now=103) == {}


def checkpointed(home, starts, *ran_s):
    """Then its owner comes back."""
    ((name, key),) = starts.items()
    for number, seconds in enumerate(ran_s, 1):
        snapshot = Snapshot(number, NOTHING, {}, ran_s=seconds, has_memory=True, is_transparent=True)
        home.handle(events.SnapshotCommitted(key, snapshot), 0)
        report(home, name, AttemptReport(key, State.RUNNING, True, checkpoint=snapshot))
    return end(home, starts, EndReason.OWNER)


def raises(home, starts, ran_s, raised="KeyError at job.py line 3"):
    ((name, key),) = starts.items()
    home.handle(events.SnapshotCommitted(key, result := Snapshot(9, NOTHING, {}, ran_s=ran_s)), 0)
    ending = AttemptEnd(EndReason.EXIT, 1, result=result, raised=raised)
    return report(home, name, AttemptReport(key, State.RUNNING, True, ending=ending))


def resumes_from_s(home):
    base = home.state.tasks[JOB][0].live.base
    return base.snapshot.ran_s if base else 0


def view(home):
    return job_view(home.state, home.state.jobs[JOB])


def test_a_checkpoint_that_does_not_load_gives_way_to_the_one_before_and_then_to_the_start():
    home = new_home()
    starts = checkpointed(home, report(home, "one"), 600, 1200)
    route = [resumes_from_s(home)]
    for _ in range(2):
        starts = end(home, starts, EndReason.UNLOADABLE)
        route.append(resumes_from_s(home))
    assert route == [1200, 600, 0]


@pytest.mark.parametrize(("restart", "from_s"), [(False, 7200), (True, 0)])
def test_past_the_restart_limit_the_job_is_held_until_it_is_released(restart, from_s):
    home = new_home()
    assert end(home, checkpointed(home, report(home, "one"), 7200), EndReason.UNLOADABLE) == {}
    assert view(home).state == "held" and "would lose 2h of work" in view(home).reason
    records = [home.state.jobs[JOB], *home.state.tasks_of(JOB)]
    home = coordinator(records)
    assert report(home, "one") == {}
    home.handle(events.Released(JOB, restart), 0)
    assert resumes_from_s(home) == from_s


def test_a_held_job_can_be_cancelled_and_no_other_can_be_released():
    home = new_home()
    with pytest.raises(RequestError, match="is not held"):
        home.handle(events.Released(JOB, restart=True), 0)
    end(home, checkpointed(home, report(home, "one"), 7200), EndReason.BAD_CHECKPOINT)
    home.handle(events.Cancelled(JOB), 0)
    assert view(home).state == "cancelled"


def test_an_exception_soon_after_a_resume_is_tried_once_from_the_checkpoint_before():
    home = new_home()
    starts = raises(home, checkpointed(home, report(home, "one"), 600, 630), 640)
    assert resumes_from_s(home) == 600
    assert raises(home, starts, 640) == {}
    assert (view(home).state, view(home).exit_code) == ("failed", 1)
    assert "soon after a move to one, and did the same when it was tried again" in view(home).reason


def test_a_crash_soon_after_a_resume_is_not_called_an_exception():
    home = new_home()
    starts = raises(home, checkpointed(home, report(home, "one"), 600, 630), 640, "signal 11")
    told = explain.why(home.state, home.state.jobs[JOB]).history[-1]
    assert told.startswith("crashed with signal 11 soon after resuming on one; it goes on from")
    raises(home, starts, 640, "signal 6")
    assert view(home).reason.startswith(
        "it crashed with signal 11 soon after a move to one, and crashed with signal 6 when it was tried"
    )


@pytest.mark.parametrize(("ran_s", "raised"), [(700, "KeyError"), (601, "")])
def test_a_late_exception_or_a_plain_exit_code_is_the_jobs_own(ran_s, raised):
    home = new_home()
    assert raises(home, checkpointed(home, report(home, "one"), 600), ran_s, raised) == {}
    assert (view(home).state, view(home).reason) == ("failed", "")


def test_a_checkpoint_soon_after_a_resume_does_not_push_out_the_one_to_go_back_to():
    home = new_home()
    ((name, key),) = (starts := checkpointed(home, report(home, "one"), 1190, 1200)).items()
    for number in (1, 2):
        snapshot = Snapshot(number, NOTHING, {}, ran_s=1200 + number, has_memory=True, is_transparent=True)
        home.handle(events.SnapshotCommitted(key, snapshot), 0)
        report(home, name, AttemptReport(key, State.RUNNING, True, checkpoint=snapshot))
    raises(home, starts, 1215)
    assert resumes_from_s(home) == 1190


def test_a_held_job_still_has_its_newest_checkpoint():
    home = new_home()
    starts = checkpointed(home, report(home, "one"), 3600, 36000)
    assert end(home, end(home, starts, EndReason.UNLOADABLE), EndReason.UNLOADABLE) == {}
    assert "would lose 10h" in view(home).reason
    home.handle(events.Released(JOB, restart=False), 0)
    assert resumes_from_s(home) == 36000


def test_another_exception_long_after_is_not_blamed_on_the_move():
    home = new_home()
    starts = raises(home, checkpointed(home, report(home, "one"), 600, 630), 640)
    raises(home, starts, 90000, "OSError")
    assert (view(home).state, view(home).reason) == ("failed", "")


def test_a_machine_that_loses_work_has_its_guests_saved_more_often():
    home = new_home()
    starts, records = report(home, "one"), []
    for hour, by in enumerate((EndReason.MIGRATE, EndReason.LOST)):
        report(home, "one", AttemptReport(starts["one"], State.RUNNING, True, restored=True), now=3600 * hour)
        starts = end(home, starts, by, now=3600 * (hour + 1))
        records.append(home.state.machines["one"].loss_every_s / 3600)
    assert records == pytest.approx([9, 5], rel=0.01)


def test_a_job_is_not_handed_to_a_destination_that_went_silent_with_its_source():
    home = new_home()
    report(home, "destination", cpus=0)
    key = report(home, "source")["source"]
    report(home, "destination")
    assert [*report(home, "source", AttemptReport(key, State.RUNNING, True, wants_destination=True))] == [
        "destination"
    ]
    home.handle(events.Tick(), 101)
    assert [*report(home, "third", now=101)] == ["third"]


@pytest.mark.parametrize(
    ("command", "options", "without", "with_one"),
    [
        ("job.py", {}, True, True),
        ("job", {}, False, True),
        ("job", {"gpus": 1}, False, False),
        ("job", {"saving": CheckpointMode.PROCESS}, True, True),
        ("job", {"saving": CheckpointMode.FOLDER}, True, True),
        ("job.py", {"saving": CheckpointMode.OFF}, False, False),
    ],
)
def test_the_scheduler_is_told_whether_a_job_is_likely_to_be_savable(command, options, without, with_one):
    home = coordinator()
    home.handle(events.Submitted("ada", "ada", JOB, JobSpec((command,), NOTHING, **options), 0), 0)
    task = home.state.tasks[JOB][0]
    report(home, "one")
    assert home.state.resource_request(task).can_be_saved is without
    report(home, "two", capabilities=(SAVES_PROCESSES,))
    assert coordinator(home.state.records()).state.resource_request(task).can_be_saved is with_one
    assert home.state.resource_request(task).can_be_saved is with_one
