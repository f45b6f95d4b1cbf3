"""When a job's notices are made, tried again and given up."""

import pytest

from cores.stored_coordinator import StoredCoordinator
from harvester.model import Array, Gang, Single, Sweep
from harvester_coordinator.core import events
from harvester_coordinator.core.jobs.notices import RETRY_DELAYS_S

URLS = ("https://hooks.lab.org/secret",)


@pytest.fixture
def home():
    return StoredCoordinator()


def try_all(home, failure=""):
    """Returns the job, state and exit code of each notice that was due."""
    due = home.core.views.due_notices(100)
    for job, notice in due:
        home.handle(events.NoticeTried(job.id, notice.number, "https://hooks.lab.org", failure))
    return [(job.id, notice.state, notice.exit_code) for job, notice in due]


def test_each_destination_hears_of_each_end_once_also_across_a_restart(home):
    home.run(home.submit())
    job = home.run(home.submit(notify=(*URLS, "mailto:ada@lab.org")), exit_code=3)
    home.restart()
    assert try_all(home) == [(job, "failed", 3)] * 2
    home.restart()
    home.handle(events.Received(job))
    assert try_all(home) == []
    home.handle(events.Retried(job, "ab" * 16, []))
    home.run(job, exit_code=4)
    assert try_all(home) == [(job, "failed", 4)] * 2


def test_one_users_backlog_does_not_hide_anothers_notice(home):
    for user in ["ada"] * 5 + ["ben"]:
        home.handle(events.Cancelled(home.submit(user, notify=URLS)))
    assert [job.user for job, _ in home.core.views.due_notices(3)] == ["ada", "ben", "ada"]


def test_an_array_makes_one_notice(home):
    job = home.submit(notify=URLS, kind=Array(Sweep(((1, 3, 1),)), at_once=1), stay=True)
    home.run(job, exit_code=1)
    home.run(job)
    assert try_all(home) == []
    home.run(job)
    assert try_all(home) == [(job, "failed", 1)]


@pytest.mark.parametrize("kind", [Single(), Gang(3), Array(Sweep(((1, 100, 1),)))])
def test_each_hold_is_told_once_and_so_is_a_cancel(home, kind):
    job = home.submit(notify=URLS, kind=kind)
    for _ in range(2):
        home.handle(events.Held(job, "ada"))
        home.handle(events.Held(job, "ada"))
        assert try_all(home) == [(job, "held", None)]
        home.handle(events.Released(job, False))
    home.handle(events.Cancelled(job))
    home.merge_outputs()
    assert [state for _, state, _ in try_all(home)] == ["cancelled"]


def test_a_hold_that_a_failed_parent_causes_is_told_with_its_cause(home):
    parent = home.submit()
    home.submit(notify=URLS, after=(parent,))
    home.run(parent, exit_code=1)
    ((_, notice),) = home.core.views.due_notices(100)
    assert (notice.state, notice.reason) == ("held", f"job {parent} failed")


def test_a_failing_notice_waits_longer_each_time_and_is_given_up(home):
    job = home.run(home.submit(notify=URLS))
    for delay_s in RETRY_DELAYS_S:
        assert try_all(home, "it answered with status 500")
        home.wait(delay_s - 1)
        assert not try_all(home)
        home.wait(1)
    assert try_all(home, "it answered with status 500")
    assert not home.state.notifying
    told = [line.rpartition("; ")[2] for line in home.why(job).history if "status 500" in line]
    assert told == ["it will be tried again", "it is given up"]


def test_a_hold_that_could_not_be_told_is_not_told_after_the_end(home):
    job = home.submit(notify=URLS)
    home.handle(events.Held(job, "ada"))
    try_all(home, "it is down")
    home.handle(events.Released(job, False))
    home.run(job)
    home.wait(100)
    assert try_all(home) == [(job, "done", 0)]
