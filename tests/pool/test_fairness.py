"""Shares, queues, resources, reservations and dependencies, with real processes."""

import signal

import pytest

from harness import programs
from harness.waiting import until

RULES = """
[queues.short]
max-time = "1h"

[users.adda]
weight = 2

[resources.matlab]
command = ["cat", "{free}"]
"""


@pytest.mark.full
def test_a_newcomer_gets_in_and_the_job_that_makes_way_loses_nothing(pool):
    lab, ada, bob = pool, pool.enrol("ada"), pool.enrol("bob")
    programs.install(lab, programs.SAVABLE)
    first = ada.submit("--env", "HOLD_ON=a", "job.py")
    lab.await_output(first, "step 9")
    second = ada.submit("--time", "1h", "true")
    assert ada.json("why", second)["place"] == 1 and "number 1 in line" in ada.do("why", second)

    bob.remote_run("true").finish()
    assert "preempted on a: bob is owed a fair share" in ada.json("why", first)["history"]
    until(lambda: lab.route(first) == [("a", "preempt"), ("a", None)] and lab.job(first).state == "running")
    ada.do("hold", first)
    assert "ada has put it on hold" in lab.await_job(first, "held").reason
    ada.do("release", first)
    lab.await_job(first, "running")
    lab.open_gate(lab.agents["a"])
    assert programs.outcome(lab, first) == programs.undisturbed(lab, programs.SAVABLE)
    users = {each["name"]: each for each in bob.json("users")}
    assert users["ada"]["cpu_hours"] > users["bob"]["cpu_hours"] >= 0 == users["ada"]["lost_cpu_hours"]


@pytest.mark.full
def test_settings_reload_and_resources_and_reservations_hold_jobs_back(pool):
    lab, admin, ada = pool, pool.admin, pool.enrol("ada")
    (free := lab.root / "free").write_text("0\n")
    (config := admin.folder.path / "config.toml").write_text(RULES.format(free=free))
    assert "the pool's admin" in ada.harvester("reload").refusal()
    assert admin.harvester("reload").finish().err.endswith("no user or machine called adda\n")
    config.write_text(RULES.replace('"1h"', '"soon"'))
    assert "line 3: queues.short.max-time" in admin.harvester("reload").refusal()
    admin.daemon.send(signal.SIGHUP)
    until(lambda: "the old settings stay" in admin.daemon.err)
    assert "allows 1h" in ada.remote_run("-d", "--queue", "short", "--time", "2h", "true").refusal()

    job = ada.submit("--queue", "short", "--resource", "matlab", "true")
    until(lambda: "needs 1 of matlab" in lab.job(job).reason)
    reservation = admin.do("reserve", "admin", "--nodes", "1", "--start", "30m", "--for", "1h").strip()
    assert [each["machines"] for each in ada.json("reservations")] == [["a"]]
    free.write_text("1\n")
    until(lambda: "matlab" not in lab.job(job).reason)
    ada.remote_run("--time", "10m", "true").finish()
    assert "reserved for admin" in ada.json("why", job)["machines"]["a"]
    admin.do("reserve", "--cancel", reservation)
    lab.await_job(job, "done")


def test_a_child_starts_with_its_parents_files_and_a_failed_parent_holds_it(pool):
    lab, admin = pool, pool.admin
    lab.write({"given": "old\n"})
    one = admin.submit("sh", "-c", "mkdir out; echo 1 > out/one")
    two = admin.submit("--after", "last", "sh", "-c", "echo 2 > out/two")
    lab.write({"given": "new\n"})
    child = admin.remote_run("--after", one, "--after", two, "cat", "out/one", "out/two", "given")
    assert child.finish().out == "1\n2\nnew\n"

    failed = admin.submit("false")
    held = admin.remote_run("--after", failed, "echo", "anyway")
    until(lambda: f"job {failed} failed" in held.err)
    admin.do("release", "last")
    assert held.finish().out == "anyway\n"


def test_a_childs_file_replaces_its_parents_but_not_your_own_edit(pool):
    parent = pool.admin.submit("sh", "-c", "echo 1 | tee log edited")
    child = pool.admin.submit("--after", parent, "sh", "-c", "echo 2 | tee -a log edited")
    pool.admin.do("wait", parent)
    pool.write({"edited": "mine\n"})
    pool.admin.do("wait", child)
    kept = [pool.read(name) for name in ("log", "edited", f"edited.harvester-{child}")]
    assert kept == ["1\n", "mine\n", "1\n2\n"]

    pool.write({"edited": "1\n"})
    pool.admin.do("wait", child)
    assert pool.read("log") == pool.read("edited") == "1\n2\n"


def test_a_lone_site_tells_its_load(lab):
    lab.server("a", "--cpus", "2")
    lab.await_job(lab.admin.submit("sleep", "60"), "running")
    lab.admin.submit("--cpus", "2", "true")
    (site,) = lab.admin.json("sites")
    assert (site["cpus"], site["busy_cpus"], site["waiting_cpus"]) == (2, 1, 2)
