"""The audit record, past jobs and the report, on both kinds of database."""

import contextlib
import csv
import io
import time

import pytest

from harness.in_process_site import InProcessSite
from harvester.client import records
from harvester.errors import ErrorCode, HarvesterError, RequestError
from harvester.membership import certificates
from harvester.model import (
    Array,
    AttemptEnd,
    AttemptKey,
    EndReason,
    ItemResult,
    JobSpec,
    RunUsage,
    Snapshot,
    State,
    Sweep,
)
from harvester.protocol import messages
from harvester.protocol.messages import AttemptReport, Moment
from harvester_coordinator.scheduling.config import Group, SchedulingConfig
from harvester_coordinator.storage import audit_log

HOUR = 3600


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.full)])
def site(request, tmp_path):
    url = request.getfixturevalue("postgres").new_database() if request.param == "postgres" else None
    with contextlib.closing(InProcessSite(tmp_path / "admin", url)) as site:
        site.tick(time.time())
        yield site


def audit(member, **filters):
    return [each for page in records.audit_pages(member, messages.ListAudit(**filters)) for each in page]


def deeds(member, **filters):
    return [(each.actor, each.action, each.detail) for each in audit(member, **filters)]


def history(member, limit=None, **filters):
    return records.past_jobs(member, messages.ListPastJobs(**filters), limit)[0]


def report(member, since=0, until=None):
    return member.ask(messages.AskUsageReport(Moment(since), until and Moment(until))).report


def hours(row):
    return row.cpu_hours, row.saved_cpu_hours, row.lost_cpu_hours


def tell(agent, attempt, run_s, joules=None, state=State.RUNNING, **fields):
    usage = RunUsage(run_s, run_s / 2, joules=joules)
    agent.report(AttemptReport(attempt, state, True, usage=usage, **fields))


def submit(user, *command, notify=(), **options):
    spec = JobSpec(command, user.upload({}), **options)
    return user.ask(messages.Submit("ab" * 16, spec, notify)).job


def test_a_jobs_whole_life_stays_on_record_after_it_is_forgotten(site, ada, agent):
    job = submit(ada, "train", "two words")
    assert submit(ada, "train", "two words") == job
    ada.ask(messages.Hold(job))
    ada.ask(messages.Release(job))
    agent.finish(agent.start(), exit_code=3)
    ada.ask(messages.Retry(job, "cd" * 16))
    site.admin.ask(messages.Hold(job, by_force=True))
    with pytest.raises(RequestError):
        ada.ask(messages.Release(job))
    agent.report()
    site.admin.ask(messages.Cancel(job))
    agent.report(
        *(
            AttemptReport(key, State.QUEUED, False, ending=AttemptEnd(EndReason.CANCEL))
            for key in live(site, job)
        )
    )
    ada.ask(messages.Forget(job))

    assert (
        deeds(ada)
        == deeds(site.admin, job=job)
        == [
            ("ada", "submit", "train 'two words'"),
            ("ada", "hold", ""),
            ("ada", "release", ""),
            ("ada", "attempt start", "attempt 1 on desk"),
            ("ada", "attempt end", "attempt 1 on desk: exit 3"),
            ("ada", "job end", "failed, exit 3"),
            ("ada", "retry", ""),
            ("admin", "hold", "--force"),
            ("admin", "cancel", ""),
            ("ada", "job end", "cancelled"),
            ("ada", "forget", ""),
        ]
    )
    assert [each.action for each in audit(site.admin, machine="desk", user="ada")] == [
        "attempt start",
        "attempt end",
    ]
    (past,) = history(ada)
    assert (past.id, past.command, past.state, past.machines) == (
        job,
        ["train", "two words"],
        "cancelled",
        ["desk"],
    )


def live(site, job):
    return [
        AttemptKey(site.views.site.id, job, task.index, task.live.number)
        for task in site.views.tasks_of(job).values()
        if task.live
    ]


def test_a_members_invitation_join_and_revocation_are_recorded(site, ada):
    site.admin.ask(messages.Revoke(site.sign(certificates.Revocation(ada.key))))
    assert [(each.actor, each.action, each.subject) for each in audit(site.admin)] == [
        ("admin", "invite", "user"),
        ("ada", "join", "ada"),
        ("admin", "revoke", "ada"),
    ]


def test_what_the_admin_does_to_machines_is_found_by_machine(site, ada, agent):
    agent.report()
    site.admin.ask(messages.Drain("desk"))
    site.admin.ask(messages.Drain("desk", draining=False))
    for _ in range(2):
        site.admin.ask(messages.Reserve("ab" * 4, "ada", time.time(), time.time() + HOUR, ("desk",)))
    site.admin.ask(messages.Unreserve("ab" * 4))
    actions = [each.action for each in audit(site.admin, machine="desk")]
    assert actions[-4:] == ["drain", "drain", "reserve", "unreserve"]
    assert audit(ada) == []


def test_a_user_sees_nothing_of_others_even_under_their_old_name(site, ada, eve, agent):
    job = ada.submit()
    tell(agent, attempt := agent.start(), 60)
    assert report(ada).total.cpu_hours > 0 and report(eve).by_machine == []
    agent.finish(attempt)
    site.admin.ask(messages.Revoke(site.sign(certificates.Revocation(ada.key))))
    namesake = site.enrol("ada")
    assert namesake.name == "ada"
    for other in (eve, namesake):
        assert audit(other) == audit(other, user="ada") == audit(other, job=job) == []
        assert history(other) == history(other, user="ada") == report(other).by_user == []
    assert [each.id for each in history(site.admin, user="ada")] == [job]
    assert history(site.admin, user="eve") == []


def test_no_secret_of_a_job_is_kept(site, ada):
    command = ("login", "--password", "a hunter2", "my-hunter2-key", "\x1b[2J\n")
    name = "login --password 'a hunter2' 'A=b hunter2'"
    job = submit(ada, *command, name=name, env={"API_KEY": "my-hunter2-key", "PLAIN": "hunter2"}, held=True)
    ada.ask(messages.Cancel(job))
    assert "hunter2" not in repr((audit(site.admin), history(site.admin)))
    assert audit(ada)[0].detail == r"login --password REDACTED REDACTED '\x1b[2J\n'"


def test_an_owners_return_reads_like_any_other_eviction(site, ada, agent):
    ada.submit()
    for by in (EndReason.OWNER, EndReason.DRAIN, EndReason.SHUTDOWN):
        attempt = agent.start()
        tell(agent, attempt, 5, state=State.SUSPENDED)
        tell(agent, attempt, 5, ending=AttemptEnd(by, detail="its owner is typing"))
    assert [each.detail for each in audit(ada)[1:]] == [
        f"attempt {number} on desk{end}" for number in (1, 2, 3) for end in ("", ": left the machine")
    ]


def test_a_batch_workers_items_share_entries(site, ada, agent):
    ada.submit(kind=Array(Sweep(((1, 40, 1),))))
    for _ in range(2):  # The second is placed before the first has proved quick.
        agent.finish(agent.start())
    worker = agent.start()
    results = []
    for sequence in range(1, 40):
        batch = agent.ask(messages.GetBatch(worker, sequence, results, 100))
        results = [ItemResult(item, exit_code=int(item == 6), ran_s=3.6, cpu_s=0.36) for item in batch.items]
        if batch.is_dismissed:
            break
    assert [each.detail for each in audit(ada) if each.action != "attempt start"][1:] == [
        "attempt 1 of task 1 on desk: exit 0",
        "attempt 1 of task 2 on desk: exit 0",
        f"attempt 1 of batch worker {worker.task} on desk: tasks 3-6,8-40: exit 0",
        f"attempt 1 of batch worker {worker.task} on desk: tasks 7: exit 1",
        f"attempt 1 of batch worker {worker.task} on desk: its work was over",
    ]
    total = report(ada).total
    assert (total.cpu_hours, total.used_cpu_hours) == pytest.approx((0.038, 0.0038))


def test_pages_are_bounded_and_only_age_removes_records(site, ada):
    job = ada.submit(held=True)
    ada.ask(messages.Cancel(job))
    site.storage.expire_records(50, keep_for_s=100)
    for number in range(2500):
        site.storage.audit.record("admin", "note", str(number), "x " * (2000 if number < 400 else 1))
    site.storage.commit(0)
    pages = list(records.audit_pages(site.admin, messages.ListAudit()))
    assert len(pages) == 3 and all(len(repr(page)) < 2 << 20 for page in pages)
    assert [each.subject for page in pages for each in page][-2500:] == list(map(str, range(2500)))
    assert len(audit(ada)) == 3 and len(history(ada)) == 1
    assert audit(ada, since=Moment(time.time() + 60)) == history(ada, since=Moment(time.time() + 60)) == []

    site.storage.expire_records(120, keep_for_s=100)
    site.storage.commit(0)
    assert audit(ada) == history(ada) == []
    assert len(audit(site.admin)) == 2500


def test_history_is_paged_newest_first(ada):
    jobs = [ada.submit(held=True) for _ in range(5)]
    for job in jobs:
        ada.ask(messages.Cancel(job))
    found, has_more = records.past_jobs(ada, messages.ListPastJobs(limit=2), 3)
    assert [each.id for each in found] == jobs[:1:-1] and has_more
    assert len(records.past_jobs(ada, messages.ListPastJobs(limit=2), None)[0]) == 5


def test_a_user_who_floods_the_record_must_wait(site, ada, eve, monkeypatch):
    monkeypatch.setattr(audit_log, "_BURST_BYTES", 1000)
    job = ada.submit(held=True)
    with pytest.raises(RequestError) as refusal:
        for _ in range(10):
            ada.ask(messages.Hold(job))
    assert refusal.value.cause is ErrorCode.BUSY
    eve.submit()
    site.storage.expire_records(1, keep_for_s=100)
    ada.ask(messages.Hold(job))


def test_work_counts_for_its_part_of_a_period_while_it_runs_and_afterwards(site, ada, agent):
    ada.submit()
    site.tick(began := time.time())
    attempt = agent.start()
    for run_s, wall_s in ((HOUR, HOUR), (1.5 * HOUR, 3 * HOUR), (2 * HOUR, 3.5 * HOUR)):
        site.tick(began + wall_s)
        tell(agent, attempt, run_s)

    def check():
        assert hours(report(ada).total) == pytest.approx((2, 0, 0))
        assert report(ada, until=began + HOUR / 4).total.cpu_hours == pytest.approx(0.25, abs=0.001)
        assert report(ada, began - 1, began + 2 * HOUR).total.cpu_hours == pytest.approx(1.25, abs=0.001)
        assert report(ada, until=began - 1).by_user == []

    check()
    agent.finish(attempt)
    check()


def test_evictions_are_split_into_saved_and_lost_work(site, ada, agent):
    ada.submit()
    tell(agent, agent.start(), HOUR, ending=AttemptEnd(EndReason.OWNER))
    assert hours(report(ada).total) == (1, 0, 1)

    attempt = agent.start()
    checkpoint = Snapshot(1, agent.upload({}, attempt), {}, ran_s=2 * HOUR)
    agent.ask(messages.CommitSnapshot(attempt, checkpoint))
    tell(agent, attempt, 2.5 * HOUR, checkpoint=checkpoint, ending=AttemptEnd(EndReason.OWNER))
    assert hours(report(ada).total) == (3.5, 2, 1.5)

    attempt = agent.start()
    checkpoint = Snapshot(1, agent.upload({}, attempt), {}, ran_s=3 * HOUR)
    agent.ask(messages.CommitSnapshot(attempt, checkpoint))
    tell(
        agent,
        attempt,
        HOUR,
        checkpoint=checkpoint,
        saved_and_frozen=True,
        ending=AttemptEnd(EndReason.MIGRATE),
    )
    assert hours(report(ada).total) == (4.5, 3, 1.5)


def test_a_machine_that_comes_back_has_lost_nothing(site, ada, agent):
    ada.submit()
    tell(agent, attempt := agent.start(), HOUR)
    site.now += 200
    site.tick(time.time() + 1)
    assert hours(report(ada).total) == (1, 0, 1)
    tell(agent, attempt, 2 * HOUR)
    agent.finish(attempt)
    assert hours(report(ada).total) == (2, 0, 0)


def test_energy_is_measured_or_labelled_and_groups_add_up(site, ada, agent):
    formula = site.enrol("=1+1")
    site.reload(SchedulingConfig(groups={"physics": Group(users=("ada",))}))
    for user, joules in ((ada, 7.2e6), (formula, None)):
        user.submit()
        tell(agent, attempt := agent.start(), 2 * HOUR, joules)
        agent.finish(attempt)
    view = report(site.admin)
    rows = list(csv.DictReader(io.StringIO(records.usage_as_csv(view))))
    assert [
        (row["by"], row["name"], row["cpu_hours"], row["energy_kwh"], row["energy_basis"]) for row in rows
    ] == [
        ("user", "'=1+1", "2.0", "0.01", "estimate"),
        ("user", "ada", "2.0", "2.0", "measured"),
        ("group", "(none)", "2.0", "0.01", "estimate"),
        ("group", "physics", "2.0", "2.0", "measured"),
        ("machine", "desk", "4.0", "2.01", "partly measured"),
    ]
    assert "10 W" in rows[0]["energy_assumption"]


def test_a_period_is_given_by_durations_or_dates():
    assert records.parse_since("2h").resolve(10_000) == 2800
    assert records.parse_until("2027-03-01") == records.parse_since("2027-03-02 00:00")
    assert records.parse_until("1800000000") == Moment(1.8e9)
    for text in ("", "5", "-2h", "2027-13-01", "yesterday"):
        with pytest.raises(HarvesterError, match="is not a time"):
            records.parse_until(text)
