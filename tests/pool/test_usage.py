"""Jobs whose cpu time and memory are known, as real agents measure them and the commands show them."""

import signal

import pytest

from harness.waiting import until
from harvester.model import JobSpec
from harvester.protocol import messages

MIB = 1 << 20
WORKS = """
    import os, sys, time

    def work(cpu_s, mib):
        held = b"x" * (mib << 20)
        until = time.process_time() + cpu_s
        while time.process_time() < until:
            pass
        return held
"""


def write_job(lab, text):
    lab.write({"works.py": WORKS, "job.py": f"import os, sys, time\nfrom works import *\n{text}\n"})


def test_a_short_jobs_children_are_counted_although_they_have_exited(pool):
    write_job(pool, "work(0.1, 100)")
    run = pool.admin.remote_run("sh", "-c", "python3 job.py; python3 job.py").finish()
    job = pool.admin.json("show", "last")
    assert 0.2 <= job["cpu_s"] < 2 and job["cpu_s"] <= job["run_s"] + 0.1
    assert 100 * MIB < job["peak_memory_bytes"] < 150 * MIB
    assert job["submitted_at"] <= job["started_at"] < job["ended_at"]
    assert (job["command"][:2], job["folder"]) == (["sh", "-c"], str(pool.project))
    assert [event["kind"] for event in job["events"]] == ["submitted", "started", "ended"]
    (attempt,) = job["attempts"]
    assert all(attempt[field] == job[field] for field in ("started_at", "run_s", "cpu_s"))
    assert "asked for" not in run.err


@pytest.mark.full
def test_memory_that_forked_workers_share_counts_once_and_their_own_adds_up(lab):
    lab.server("a", "--memory", "2G")
    write_job(
        lab,
        "shared = work(0, 100)\n"
        "for _ in range(3):\n"
        "    if not os.fork():\n"
        "        own = work(0, 40); time.sleep(600)\n"
        "time.sleep(600)",
    )
    job = lab.admin.submit("job.py")
    until(lambda: (lab.job(job).peak_memory_bytes or 0) > 215 * MIB, "all three workers to be counted")
    until(lambda: lab.job(job).run_s > 3, "some more samples")
    assert lab.job(job).peak_memory_bytes < 300 * MIB


@pytest.mark.full
def test_usage_is_live_and_adds_up_over_a_move_and_a_restart(lab):
    lab.server("first")
    write_job(lab, "work(1, 150)\nwhile True: time.sleep(0.1)")
    job = lab.admin.submit("job.py")
    until(lambda: (lab.job(job).cpu_s or 0) >= 1, "the work to show while the job runs")
    assert lab.job(job).ended_at is None
    until(lambda: lab.admin.ask(messages.AskJobUse(job), messages.JobUse).samples, "a chart's first point")
    lab.server("second")
    lab.admin.do("migrate", job, "--wait")
    until(lambda: lab.job(job).attempts[1].peak_memory_bytes, "the second machine's figures")
    lab.admin.do("cancel", job)

    shown = lab.admin.json("show", job)
    first, second = shown["attempts"]
    assert first["cpu_s"] >= 1 > second["cpu_s"], "the work before the move is not counted again"
    assert first["peak_memory_bytes"] > 150 * MIB > second["peak_memory_bytes"]
    assert shown["cpu_s"] == pytest.approx(first["cpu_s"] + second["cpu_s"], abs=0.01)
    assert shown["run_s"] == pytest.approx(first["run_s"] + second["run_s"], abs=0.01)
    assert shown["peak_memory_bytes"] == first["peak_memory_bytes"]
    assert first["started_at"] < first["ended_at"] <= second["started_at"] < second["ended_at"]

    chart = lab.admin.ask(messages.AskJobUse(job), messages.JobUse)
    lab.admin.daemon.stop(signal.SIGKILL)
    lab.restart_coordinator()
    assert lab.admin.json("show", job) == shown
    assert lab.admin.ask(messages.AskJobUse(job), messages.JobUse) == chart


@pytest.mark.full
def test_each_task_of_an_array_is_measured_by_itself_also_in_a_batch_worker(pool):
    write_job(pool, "work(*((0.4, 120) if sys.argv[1] == '9' else (0, 1)))")
    pool.admin.remote_run("--array", "0-11", "job.py", "{}").finish()
    results = pool.admin.ask(messages.ListItemResults("last"), messages.ItemResults).results
    assert not results[9].segments, "it ran in a batch worker"
    assert results[9].cpu_s >= 0.4 and results[9].peak_memory_bytes > 120 * MIB
    for result in results[:9] + results[10:]:
        assert 0 < result.cpu_s < 0.4 and 0 < result.peak_memory_bytes < 60 * MIB
    job = pool.job()
    assert all(job.submitted_at <= each.started_at <= each.ended_at for each in results)
    assert job.cpu_s == pytest.approx(sum(each.cpu_s for each in results), abs=0.01)
    assert job.peak_memory_bytes == results[9].peak_memory_bytes


@pytest.mark.full
def test_a_request_that_was_far_too_large_gets_a_hint(lab):
    lab.server("a", "--memory", "2G")
    write_job(lab, "work(1, 0)")
    run = lab.admin.remote_run("--memory", "1G", "job.py").finish()
    assert run.err.count("with --memory 64M it may start sooner") == 1
    assert "hint: it used at most" in lab.admin.do("show", "last")


@pytest.mark.full
def test_threads_that_had_to_wait_for_a_core_are_not_taken_for_unused_cpus(lab):
    lab.server("a", "--cpus", "8")
    write_job(
        lab,
        "os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])\n"
        "for _ in range(8):\n"
        "    if not os.fork():\n"
        "        work(0.45, 0); os._exit(0)\n"
        "for _ in range(8): os.wait()",
    )
    lab.admin.remote_run("--cpus", "8", "job.py").finish()
    crowded = lab.job()
    assert crowded.run_s > 3 and crowded.cpu_s < 0.3 * 8 * crowded.run_s and not crowded.hint
    assert "with --cpus 1 it may" in lab.admin.remote_run("--cpus", "8", "sleep", "3.5").finish().err


@pytest.mark.full
def test_a_task_that_was_retried_has_the_time_of_all_its_runs(pool):
    write_job(pool, "work(0.5, 0); sys.exit(1)")
    pool.admin.remote_run("--array", "1", "--retries", "1", "job.py").finish(1)
    (task,) = pool.admin.json("tasks", "last")
    assert 1 <= task["cpu_s"] < task["run_s"] + 0.1 and task["run_s"] == pool.job().run_s


@pytest.mark.full
def test_a_table_of_jobs_says_what_it_leaves_out_and_json_leaves_out_nothing(lab):
    first = lab.admin.submit("true")
    spec = lab.admin.ask(messages.Watch(first), messages.Progress)
    for number in range(52):
        request = messages.Submit(f"{number:08x}", JobSpec(("job",), spec.inputs, name=f"sweep {number}"))
        lab.admin.ask(request, messages.Submitted)
    lab.admin.do("cancel", first)

    table = lab.admin.harvester("jobs").finish()
    assert len(table.out.splitlines()) == 1 + 50 and table.out.endswith("sweep 51\n")
    assert "3 older jobs (2 unfinished) not shown" in table.err
    assert len(lab.admin.json("jobs")) == len(lab.admin.do("jobs", "--limit", "0").splitlines()) - 1 == 53
    assert [job["name"] for job in lab.admin.json("jobs", "--limit", "2")] == ["sweep 50", "sweep 51"]
    assert [job["id"] for job in lab.admin.json("jobs", "--state", "cancelled", "--since", "1h")] == [first]
    assert len(lab.admin.json("jobs", "--state", "cancelled", "--state", "queued", "--user", "admin")) == 53
    assert "no job that you may see matches" in lab.admin.harvester("jobs", "--user", "nobody").finish().err


@pytest.mark.full
def test_the_pools_use_outlives_a_restart_which_a_page_notices(lab):
    seen = lab.admin.ask(messages.WatchChanges(), messages.Changes).revisions
    lab.admin.submit("true")

    def samples():
        return lab.admin.ask(messages.AskPoolUse(), messages.PoolUse).samples

    until(lambda: any(sample.waiting_jobs for sample in samples()), "the waiting job to be counted")
    began_at = samples()[0].at
    lab.admin.daemon.stop()
    lab.restart_coordinator()
    assert samples()[0].at == began_at
    assert lab.admin.ask(messages.WatchChanges(), messages.Changes).revisions.jobs != seen.jobs
