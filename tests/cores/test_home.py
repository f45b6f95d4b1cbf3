"""The coordinator's core: rules that a pool of real processes would take too long to reach."""

from cores.simulation import HOME, NOTHING
from harvester.messages import Report, RunReport
from harvester.model import Availability, EndedBy, Ending, JobSpec, MachineInfo, State
from harvester_coordinator.core import events, explain
from harvester_coordinator.core.home import Home

JOB = "aaaaaaaa"


def new_home():
    home = Home(HOME, [], 0, lost_after_s=100, keep_for_s=1000, restart_limit_s=1800)
    home.handle(events.Submitted("ada", "ada", JOB, JobSpec(("job",), NOTHING), 0), 0)
    return home


def report(home, name, *runs, cpus=4, arch="x86_64", now=0):
    """The attempts that the home asks anyone to start, by machine."""
    machine = MachineInfo(name, cpus, 1 << 30, "linux", arch, "3.11", dedicated=name == "server")
    state = Report("b007b007", 1, machine, Availability.AVAILABLE, "idle", cpus, 1 << 30, runs)
    actions = home.handle(events.Reported(name, state), now)
    kinds = [type(action) for action in actions]
    assert kinds == sorted(kinds, key=lambda kind: kind is events.Send), "nothing is said before it is stored"
    sent = (action for action in actions if isinstance(action, events.Send))
    return {send.machine: send.orders.start[0].key for send in sent if send.orders.start}


def end(home, starts, by, now=0):
    ((name, key),) = starts.items()
    return report(home, name, RunReport(key, State.MOVING, True, ending=Ending(by, detail="why")), now=now)


def test_after_three_wasted_evictions_the_user_is_told_and_a_dedicated_machine_is_preferred():
    home = new_home()
    starts = report(home, "one")
    report(home, "two")
    report(home, "server", cpus=1)
    route = [*starts]
    for _ in range(3):
        route += (starts := end(home, starts, EndedBy.OWNER))
    assert route == ["one", "two", "one", "server"]
    assert "prefers dedicated machines" in explain.why(home.pool, home.pool.jobs[JOB]).history[-1]


def test_a_job_is_bound_to_the_platform_where_it_first_ran():
    home = new_home()
    starts = report(home, "intel")
    report(home, "arm", arch="aarch64", cpus=64)
    assert list(end(home, starts, EndedBy.OWNER)) == ["intel"]


def test_a_machine_that_failed_a_task_is_offered_it_again_only_later():
    home = new_home()
    assert end(home, report(home, "one"), EndedBy.FAULT) == {}
    assert explain.why(home.pool, home.pool.jobs[JOB]).machines == {"one": "why"}
    home.handle(events.Tick(), 61)
    assert report(home, "one", now=61)["one"].attempt == 2


def test_an_order_that_was_lost_is_given_again_as_the_same_attempt():
    home = new_home()
    assert report(home, "one") == report(home, "one") != {}


def test_a_machine_that_comes_back_is_preferred_to_a_successor_that_has_not_started():
    home = new_home()
    running = RunReport(report(home, "one")["one"], State.RUNNING, True)
    report(home, "one", running)
    report(home, "two", now=99)
    home.handle(events.Tick(), 101)
    assert home.pool.tasks[JOB][0].live.machine == "two"
    report(home, "one", running, now=102)
    assert [(each.machine, each.ended_by) for each in home.pool.tasks[JOB][0].attempts] == [("one", None)]
    assert report(home, "two", now=103) == {}
