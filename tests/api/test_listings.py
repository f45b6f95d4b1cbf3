"""Lists of jobs, their usage and history, the series for charts, and news of changes."""

import secrets
import time

import pytest

from harvester.model import AttemptEnd, Availability, EndReason, JobSpec, Role, RunUsage, State
from harvester.protocol import codec, messages
from harvester_coordinator.core.views.request_hint import request_hint
from harvester_coordinator.storage.series import Series
from harvester_coordinator.storage.use_history import JOB_PERIODS_MAX
from harvester_simulator.guest import NOTHING

MIB = 1 << 20
GIB = 1 << 30


def listed(member, **filters):
    return [job.id for job in member.ask(messages.ListJobs(**filters)).jobs]


def shown(member, job):
    return member.ask(messages.Watch(job, in_full=True)).job


def report_usage(agent, attempt, *figures, **fields):
    agent.report(messages.AttemptReport(attempt, State.RUNNING, True, usage=RunUsage(*figures), **fields))


def test_filters_and_counts_follow_jobs_through_their_states(site, ada, eve, agent):
    first = ada.submit(name="Größe 100%")
    attempt = agent.start()
    second = ada.submit(name="other", on="elsewhere")
    hers = eve.submit(name="größe", on="elsewhere")
    assert listed(ada, states=(State.RUNNING,)) == [first]
    assert listed(site.admin, states=(State.QUEUED,)) == [hers, second]
    assert listed(site.admin, user="eve") == [hers]
    assert listed(site.admin, search="GRÖSSE") == [hers, first]
    assert listed(ada, search="job %") == listed(ada, search=first[1:]) == [first]
    assert listed(ada, user="eve") == listed(ada, search=hers) == []

    ada.ask(messages.Cancel(second))
    eve.ask(messages.Hold(hers))
    agent.finish(attempt, exit_code=1)
    assert site.admin.ask(messages.ListJobs(limit=1)).counts == {"failed": 1, "cancelled": 1, "held": 1}
    ada.ask(messages.Retry(first, "ab" * 8))
    ada.ask(messages.Forget(second))
    assert ada.ask(messages.AskOverview()).overview.counts == {"queued": 1}
    assert listed(site.admin) == [hers, first]

    site.tick(time.time() + 600)
    assert (listed(ada, within_s=60), listed(ada, within_s=6000)) == ([], [first])


def test_pages_of_very_long_commands_fit_in_a_reply_and_lose_no_job(ada):
    spec = JobSpec(("echo", "é" * 60_000), ada.upload({}))
    jobs = [ada.ask(messages.Submit(secrets.token_hex(8), spec)).job for _ in range(25)]
    first = ada.ask(messages.ListJobs())
    assert len(first.jobs) < len(jobs) and len(codec.encode(1, first)) < codec.REPLY_BYTES_MAX / 4
    assert [job.id for job in first.jobs] + listed(ada, before=first.more_before) == jobs[::-1]


def test_usage_is_shown_without_a_commit_and_survives_the_loss_of_its_machine(site, ada, agent):
    job = ada.submit()
    attempt = agent.start()
    report_usage(agent, attempt, 5, 4, 300 * MIB)
    assert shown(ada, job).cpu_s == 4 and site.views.tasks_of(job)[0].live.usage is None
    report_usage(agent, attempt, 70, 60, 300 * MIB)
    report_usage(agent, attempt, 80, 70, 300 * MIB)
    assert site.views.tasks_of(job)[0].live.usage.cpu_s == 60, "it is stored now and then"

    again = agent.start()  # Its first report no longer has the attempt.
    report_usage(agent, again, 10, 9, 100 * MIB, ending=AttemptEnd(EndReason.EXIT, 1))
    ada.ask(messages.Retry(job, "ab" * 8))
    assert shown(ada, job).ended_at is None
    report_usage(agent, agent.start(), 1, 1, MIB, ending=AttemptEnd(EndReason.EXIT, 0))

    view = shown(ada, job)
    assert (view.run_s, view.cpu_s, view.peak_memory_bytes) == (91, 80, 300 * MIB)
    assert [each.cpu_s for each in view.attempts] == [70, 9, 1]
    kinds = ["submitted", "started", "lost", "started", "retried", "started", "ended"]
    assert [event.kind for event in view.events] == kinds
    assert [event.at for event in view.events] == sorted(event.at for event in view.events)


def test_why_answers_in_one_sentence(ada, agent):
    agent.availability = Availability.PAUSED
    agent.report()
    job = ada.submit()

    def answer():
        return ada.ask(messages.AskWhy(job)).why.answer

    assert answer().startswith(f"job {job} is queued: waiting for a free machine (desk: paused")
    agent.availability = Availability.AVAILABLE
    attempt = agent.start()
    assert answer() == f"job {job} is running on desk"
    agent.finish(attempt, exit_code=3)
    assert answer() == f"job {job} failed with exit code 3"


def test_jobs_that_fit_nowhere_are_each_told_so_until_a_machine_fits(site, ada, agent):
    agent.report()
    jobs = [ada.submit(on="desk"), ada.submit(cpus=4), ada.submit(on="lab")]
    reasons = [shown(ada, job).reason for job in jobs]
    assert "no machine has 4 cpus" in reasons[1] and "no machine is called lab" in reasons[2]
    site.enrol("lab", Role.AGENT).report()
    assert "no machine" not in shown(ada, jobs[2]).reason


def test_a_member_hears_only_of_changes_that_they_may_see(site, ada, eve, agent):
    def revisions():
        return [member.ask(messages.WatchChanges()).revisions for member in (ada, eve, site.admin)]

    def changed_by(act):
        before = revisions()
        act()
        pairs = list(zip(before, revisions(), strict=True))
        return [old.jobs != new.jobs for old, new in pairs], pairs[1][0].machines != pairs[1][1].machines

    nobody = [False, False, False]
    assert changed_by(agent.report) == (nobody, True)
    assert changed_by(agent.report) == (nobody, False)
    assert changed_by(ada.submit) == ([True, False, True], True)
    attempt = agent.start()
    assert changed_by(lambda: report_usage(agent, attempt, 1, 1, MIB)) == (nobody, False)
    agent.finish(attempt)
    assert changed_by(lambda: ada.ask(messages.Forget("last"))) == ([True, False, True], False)
    agent.availability = Availability.OWNER
    assert changed_by(agent.report) == (nobody, True)


def test_a_long_jobs_chart_stays_small_keeps_its_spike_and_goes_with_the_job(site, ada, agent):
    job = ada.submit()
    attempt = agent.start()
    began = time.time() - 300
    for second in range(1, 301):
        site.tick(began + second)
        report_usage(agent, attempt, second, second / 2, GIB, memory_bytes=GIB if second == 77 else MIB)
    agent.finish(attempt)

    chart = ada.ask(messages.AskJobUse(job))
    assert chart.step_s == 4 and JOB_PERIODS_MAX / 2 < len(chart.samples) <= JOB_PERIODS_MAX
    assert {sample.cpus for sample in chart.samples} == {0.5}
    (spike,) = (sample for sample in chart.samples if sample.memory_bytes == GIB)
    assert spike.at <= began + 78.001 < spike.at + chart.step_s
    newest = ada.ask(messages.AskPoolUse(60)).samples[-1]
    assert (newest.machines["available"], newest.busy_cpus, newest.running_jobs) == (1, 1, 1)

    ada.ask(messages.Forget(job))
    assert site.storage.use_history.job_use(job).samples == []


def test_a_series_leaves_gaps_and_recovers_from_a_clock_that_was_wrong():
    series = Series("test", 10, 1)
    for at, value in ((100, 1), (105, 3), (135, 5), (1e9, 7), (141, 9)):
        series.add(at, [value])
    assert [(each.at, *each.means) for each in series.periods] == [(100, 2), (130, 5), (140, 9)]
    series.keep_newest(2)
    assert [each.at for each in series.periods] == [130, 140]


@pytest.mark.parametrize(
    ("asked", "usage", "tasks", "flags"),
    [
        ({"memory_bytes": 8 * GIB}, (60, 60, 212 * MIB), 1, "--memory 512M"),
        ({"cpus": 8}, (60, 61, MIB), 1, "--cpus 1"),
        ({"cpus": 16, "memory_bytes": 64 * GIB}, (60, 200, GIB), 1, "--memory 2G --cpus 4"),
        ({"cpus": 2, "memory_bytes": 2 * GIB}, (60, 60, GIB), 1, None),
        ({"cpus": 8, "memory_bytes": 8 * GIB}, (0.1, 0, MIB), 1, None),
        ({"cpus": 8, "memory_bytes": 8 * GIB}, (60, 1, MIB), 1000, None),
        ({"memory_bytes": 100 * MIB}, (60, 0, MIB), 1, None),
        ({"memory_bytes": 8 * GIB}, (60, 0, 0), 1, None),
        # These ran on a busy machine.
        ({"cpus": 8}, (60, 30, MIB, 470), 1, None),
        ({"cpus": 16}, (60, 30, MIB, 245), 1, "--cpus 4"),
        ({"memory_bytes": 8 * GIB}, (7, 0.1, MIB, 5), 1, None),
        ({"cpus": 8, "memory_bytes": 8 * GIB}, (60, 30, MIB, 470), 1, "--memory 64M"),
    ],
)
def test_only_a_request_that_was_far_too_large_gets_a_hint(asked, usage, tasks, flags):
    hint = request_hint(JobSpec(("job",), NOTHING, **asked), RunUsage(*usage), tasks)
    assert f"with {flags} it may" in hint if flags else hint == ""
