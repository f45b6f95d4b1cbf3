"""The decisions about services, in each core alone and in the simulator."""

from itertools import pairwise

import msgspec
import pytest

from cores.factories import coordinator
from cores.stored_coordinator import StoredCoordinator
from cores.test_loans import Campus
from harvester.errors import RequestError
from harvester.model import STARTUP_S, AttemptEnd, EndReason, Probe, Service, State
from harvester.protocol.messages import AttemptReport
from harvester_agent.core import events as agent_events
from harvester_coordinator.core import events
from harvester_coordinator.core.kinds.service import ATTEMPTS_KEPT, GOOD_RUN_S, PAUSE_S_MAX
from harvester_coordinator.core.state.invariants import find_inconsistencies
from harvester_coordinator.core.views.jobs import job_view
from harvester_coordinator.scheduling.config import Queue, SchedulingConfig

PROBED = Service(probe=Probe(8000))


def view(campus, name):
    return job_view(campus.pool(name), campus.pool(name).jobs[name])


def healthy_machines(campus, name):
    return sorted(each.machine for each in view(campus, name).copies if each.healthy)


def pause_of(home, job):
    return home.state.tasks[job][0].copy.restart_at - home.now


def probe_for(campus, seconds, failure):
    """Plays the prober of the first desktop, also while its guest is frozen."""
    desk = campus.desks[0]
    for _ in range(seconds):
        for key in list(desk.core.attempts):
            desk.handle(agent_events.Probed(key, failure))
        campus.run(1)


def test_the_pause_doubles_up_to_a_limit_outlives_a_restart_and_is_reset_by_a_good_run():
    home = StoredCoordinator()
    job = home.submit(kind=Service())
    pauses = []
    for exit_code in range(11):
        home.run(job, exit_code)
        home.restart()
        pauses.append(pause_of(home, job))
        home.wait(pauses[-1] - 0.5)
        home.report()
        assert home.why(job).reason.startswith(f"it exited with {exit_code}, and starts again")
        home.wait(0.5)
    assert pauses == [1, 2, 4, 8, 16, 32, 64, 128, 256, PAUSE_S_MAX, PAUSE_S_MAX]

    home.report(AttemptReport(home.start(job), State.RUNNING, True, is_healthy=True))
    home.wait(GOOD_RUN_S)
    home.report()  # The agent has lost the copy, which is no failure of the copy's.
    home.run(job)
    assert pause_of(home, job) == 1


@pytest.mark.full
def test_thousands_of_restarts_leave_a_record_of_the_same_size():
    home = StoredCoordinator()
    job = home.submit(kind=Service())
    sizes = []
    for _ in range(2000):
        home.run(job, 1)
        home.wait(pause_of(home, job))
        sizes.append(len(msgspec.json.encode(list(home.state.records()))))
    assert sizes[-1] < 1.05 * sizes[100]
    shown = job_view(home.state, home.state.jobs[job])
    assert shown.copies[0].restarts == 2000 and len(shown.attempts) <= ATTEMPTS_KEPT
    assert not list(find_inconsistencies(home.state))


def test_lost_machines_never_end_a_service():
    home = StoredCoordinator()
    job = home.submit(kind=Service())
    for _ in range(20):
        home.report(AttemptReport(home.start(job), State.RUNNING, True))
        home.report()
        home.wait(PAUSE_S_MAX)
    assert home.why(job).state is State.QUEUED


@pytest.mark.parametrize("has_run", [False, True])
def test_an_environment_that_cannot_be_built_ends_only_a_service_that_has_never_run(has_run):
    home = StoredCoordinator()
    job = home.submit(kind=Service(2))
    if has_run:
        home.run(job)
    ending = AttemptEnd(EndReason.ENVIRONMENT, detail="no such package")
    home.report(AttemptReport(home.start(job), State.QUEUED, False, ending=ending))
    assert home.state.outcome_of(job) == (None if has_run else State.FAILED)
    assert "no such package" in str(home.why(job))


def test_a_release_ends_the_pause_and_a_cancelled_service_can_be_retried():
    home = StoredCoordinator()
    job = home.submit(kind=Service())
    home.run(job)
    home.handle(events.Held(job, "ada", False))
    assert home.why(job).state is State.HELD
    home.handle(events.Released(job, restart=False))
    home.run(job)
    assert pause_of(home, job) == 1

    home.handle(events.Cancelled(job))
    assert home.state.outcome_of(job) is State.CANCELLED
    home.handle(events.Retried(job, "key", []))
    home.run(job)
    assert home.why(job).state is State.QUEUED


def test_a_service_is_refused_where_it_could_not_stay_up():
    home = StoredCoordinator()
    with pytest.raises(RequestError, match="--require in place of --on"):
        home.submit(kind=Service(2), on="desk")
    home.core = coordinator(scheduling_config=SchedulingConfig(queues={"default": Queue(max_time=3600)}))
    with pytest.raises(RequestError, match="choose another --queue"):
        home.submit(kind=Service())
    assert not home.state.jobs


@pytest.mark.parametrize("savable", [True, False])
def test_copies_keep_to_different_machines_and_a_frozen_one_soon_runs_elsewhere(savable):
    campus = Campus([4, 4, 1])
    job = campus.submit(kind=Service(2), savable=savable)
    campus.run(100)
    before = healthy_machines(campus, job)
    assert len(set(before)) == 2
    next(desk for desk in campus.desks if desk.name == before[0]).visit(1000)
    campus.run(5.5)  # This is less than the grace of a frozen job.
    assert set(healthy_machines(campus, job)) == {desk.name for desk in campus.desks} - {before[0]}
    assert view(campus, job).reason == "all 2 copies are healthy"


def test_a_copy_is_restarted_only_by_failures_in_a_row_while_it_runs():
    campus = Campus([1])
    job = campus.submit(kind=PROBED, savable=False)
    probe_for(campus, 50, "refused")
    assert not healthy_machines(campus, job)
    for _ in range(3):
        probe_for(campus, 1, "")
        assert healthy_machines(campus, job)
        probe_for(campus, 2, "refused")
        assert not healthy_machines(campus, job)
    probe_for(campus, 1, "")

    campus.desks[0].visit(0)
    probe_for(campus, 3, "no answer")
    campus.run(3)
    assert healthy_machines(campus, job) and len(campus.route(job)) == 1
    probe_for(campus, 4, "refused")
    assert view(campus, job).copies[0].last_failure == "failed its probe: refused"


def test_a_copy_that_is_slow_to_start_gets_twice_as_long_each_time():
    campus = Campus([1])
    job = campus.submit(kind=PROBED, savable=False)
    probe_for(campus, int(7.5 * STARTUP_S), "refused")
    attempts = campus.pool(job).tasks[job][0].attempts
    lasted = [round((each.ended_at - each.issued_at) / STARTUP_S) for each in attempts[:-1]]
    assert lasted == [1, 2, 4]
    assert all(earlier.ended_at < later.issued_at for earlier, later in pairwise(attempts))
