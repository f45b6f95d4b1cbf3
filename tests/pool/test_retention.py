"""A result is kept until its user has it, or can be told why not."""

import os
import re

import pytest

from harness.waiting import until
from harvester.protocol import messages

MIB = 1 << 20


def make_result(lab, user, size=0):
    job = user.submit("sh", "-c", f"echo said; head -c {size} /dev/urandom > result")
    lab.await_job(job, "done")
    return job


def listed(user):
    return [job.id for job in user.ask(messages.ListJobs(), messages.Jobs).jobs[::-1]]


def outlast_keep_for(lab):
    """Waits until a job that ends now, with nothing to fetch, has expired."""
    marker = lab.admin.submit("--on", "nowhere", "true")
    lab.admin.ask(messages.Cancel(marker), messages.Done)
    until(lambda: marker not in listed(lab.admin), "keep-for to pass")


@pytest.mark.full
def test_a_result_waits_for_its_own_user_and_a_deleted_job_says_when_and_why(bare_lab):
    lab = bare_lab
    lab.coordinator("--keep-for", "1s")
    lab.server("a")
    ada = lab.enrol("ada")
    forgotten = make_result(lab, ada)
    job = make_result(lab, ada, 1000)
    lab.admin.do("fetch", job, "--to", lab.root / "admins")
    outlast_keep_for(lab)

    ada.do("fetch", job)
    assert (lab.project / "result").stat().st_size == 1000
    ada.ask(messages.Received(job), messages.Done)
    until(lambda: job not in listed(ada), "the job to expire")
    assert f"job {job} (done) was deleted" in ada.harvester("logs", "last").refusal()
    lab.admin.do("forget", forgotten)
    lab.admin.daemon.stop()
    lab.restart_coordinator()

    for command in ("show", "why", "wait", "fetch", "logs"):
        told = ada.harvester(command, job).refusal()
        assert re.search(r"deleted on \d{4}-\d\d-\d\d \d\d:\d\d.*had been fetched, and keep-for", told)
    assert "admin ran `harvester forget`" in ada.harvester("why", forgotten).refusal()
    assert "you have no job" in lab.enrol("eve").harvester("why", job).refusal()


@pytest.mark.full
def test_a_full_quota_costs_the_oldest_overdue_result_and_only_if_that_helps(bare_lab):
    lab = bare_lab
    lab.coordinator("--keep-for", "1s", "--quota", "5M")
    lab.server("a")
    oldest = make_result(lab, lab.admin, 2 * MIB)
    newer = make_result(lab, lab.admin, 2 * MIB)
    outlast_keep_for(lab)

    lab.write({"input": os.urandom(900_000)})
    fitting = lab.admin.submit("--on", "nowhere", "cat", "input")
    assert listed(lab.admin) == [oldest, newer, fitting]

    lab.write({"input": os.urandom(900_000)})
    needy = lab.admin.submit("--on", "nowhere", "cat", "input")
    assert listed(lab.admin) == [newer, fitting, needy]
    assert "quota was full" in lab.admin.harvester("fetch", oldest).refusal()

    lab.write({"input": os.urandom(6 * MIB)})
    assert "would pass your quota" in lab.admin.remote_run("-d", "cat", "input").finish(125).err
    (lab.project / "input").unlink()
    outlast_keep_for(lab)
    assert listed(lab.admin) == [newer, fitting, needy]
