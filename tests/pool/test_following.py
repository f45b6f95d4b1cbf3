"""A batch job's logs grow in place and its results arrive, with no command after the submission."""

import os
import resource
import shutil
import signal

import pytest

from harness.waiting import until
from harvester.batch_files.htcondor.user_log import LISTENER, UserLogs
from harvester.batch_files.plan import JobPlan
from harvester.client import numbers
from harvester.client.batch_jobs.records import Records
from harvester.client.batch_jobs.submitting import submit_plan
from harvester.client.batch_jobs.waiting import Waiter, in_private_pool
from harvester.client.delivery.leftovers import DELETED
from harvester.client.upload import FileChanged
from harvester.jobs.request import JobRequest
from harvester.membership.connect import connect
from harvester.model import State, Sweep
from harvester.model.task_setup import Scratch, TaskSetup

full = pytest.mark.full


class Submitter:
    """Submits shell commands as batch jobs. In them, `gate NAME` waits until the test opens that gate."""

    def __init__(self, lab):
        self.lab = lab
        self.member = lab.admin.folder
        self.records = Records(self.member)
        self._gates = lab.shared_folder()

    def submit(self, script, tasks=None, out="{}.out", err=None, setup=None, **options):
        """`{}` in a log's name stands for the task's label."""
        gate = f"gate() {{ until [ -e {self._gates}/$1 ]; do sleep 0.05; done; }}; "
        project = self.lab.project
        setups = tuple(
            TaskSetup(
                ("sh", "-c", gate + script),
                {"TASK": str(label)},
                str(project),
                stdout=str(project / out.format(label)),
                stderr=str(project / (err or out).format(label)),
                **setup or {},
            )
            for label in range(1, (tasks or 1) + 1)
        )
        request = JobRequest(sweep=Sweep(((1, tasks, 1),)) if tasks else None, **options)
        folder = None if setups[0].scratch else project
        with connect(self.member.membership().endpoint) as channel:
            request = request.replace(number=numbers.reserve(channel, len(setups)))
            submit_plan(channel, JobPlan(request=request, tasks=setups, folder=folder), self.member)
        return request.number

    def open(self, *gates):
        for gate in gates:
            (self._gates / gate).touch()

    def await_text(self, name, text):
        path = self.lab.project / name
        until(lambda: path.exists() and path.read_text() == text, f"{name} to hold {text!r}")

    def await_delivery(self, *jobs):
        until(lambda: all(map(self.records.is_delivered, jobs)), f"jobs {jobs} to be delivered")
        return [self.records.delivery(job).outcome for job in jobs]


@pytest.fixture
def batch(lab, monkeypatch):
    lab.server("a", "--share", f"{lab.shared_folder()}:rw", "--cpus", "2")
    lab.env["XDG_CONFIG_HOME"] = str(lab.root / "settings")
    for name, value in (lab.env | {"LANGUAGE": str(lab.root)}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(lab.project)
    yield Submitter(lab)
    log = lab.admin.folder.path / "follower.log"
    assert "Traceback" not in (log.read_text() if log.exists() else "")


def entries_at_login(lab):
    return list((lab.root / "settings").rglob("harvester-follower-*"))


def test_logs_grow_in_place_and_results_arrive_with_no_command(batch, lab):
    lab.write({"1.out": "from an earlier run\n"})
    log = (lab.project / "1.out").stat().st_ino
    job = batch.submit("echo one; echo oops >&2; gate go; echo two; echo 42 > answer; exit 3", err="1.err")
    batch.await_text("1.out", "one\n")
    batch.await_text("1.err", "oops\n")
    assert not batch.records.is_delivered(job) and entries_at_login(lab)

    batch.open("go")
    (outcome,) = batch.await_delivery(job)
    assert (outcome.state, outcome.exit_code) == (State.FAILED, 3)
    assert sorted(os.listdir(lab.project)) == ["1.err", "1.out", "answer"]
    assert [lab.read(name) for name in ("1.out", "1.err", "answer")] == ["one\ntwo\n", "oops\n", "42\n"]
    assert (lab.project / "1.out").stat().st_ino == log
    until(lambda: not lab.followers(), "the follower to exit")
    assert not entries_at_login(lab) and not batch.member.following.exists()


@full
def test_each_task_of_an_array_arrives_when_it_ends(batch, lab):
    job = batch.submit("[ $TASK = 1 ] && gate go; echo $TASK | tee result-$TASK", tasks=3)
    until(lambda: batch.records.undelivered_labels(job) == {1}, "all but the first task")
    assert [lab.read(name) for name in ("result-2", "2.out", "result-3")] == ["2\n", "2\n", "3\n"]
    batch.open("go")
    batch.await_delivery(job)
    assert lab.read("result-1") == lab.read("1.out") == "1\n"


@full
def test_a_large_arrays_results_arrive_while_the_rest_of_it_stands_still(batch, lab):
    job = batch.submit("[ $TASK -le 10 ] || gate go; echo $TASK", tasks=300)
    until(lambda: batch.records.undelivered_labels(job) == set(range(11, 301)), "the first ten tasks")
    batch.open("go")
    batch.await_delivery(job)
    assert [lab.read(f"{task}.out") for task in range(1, 301)] == [f"{task}\n" for task in range(1, 301)]


@pytest.mark.full
def test_no_line_is_lost_or_doubled_although_the_follower_is_killed_again_and_again(batch, lab):
    lab.write({"table.csv": "task\n"})
    script = "echo $TASK; echo $TASK >> table.csv; NEW=new.txt; echo $TASK >> $NEW; echo $TASK > own-$TASK"
    script += "; false && echo > $TASK.txt; sleep 0.02"
    job = batch.submit(script, tasks=300, out="all.out")
    kills = 0
    while not batch.records.is_delivered(job):
        size = len(os.listdir(lab.project))
        until(lambda size=size: len(os.listdir(lab.project)) != size or batch.records.is_delivered(job))
        lab.kill_followers()
        kills += 1
        lab.admin.do("machines")
    labels = list(map(str, range(1, 301)))
    assert kills > 1
    assert sorted(lab.read("all.out").split()) == sorted(lab.read("new.txt").split()) == sorted(labels)
    assert sorted(lab.read("table.csv").split()) == sorted(["task", *labels])
    assert [lab.read(f"own-{label}") for label in labels] == [f"{label}\n" for label in labels]
    # A kill may catch a scratch folder half made or half removed. That one is cleared only minutes later.
    unfinished = [area for area in lab.project.glob(".harvester-*.part") if not (area / DELETED).exists()]
    assert len(os.listdir(lab.project)) == 303 + len(unfinished)


@full
def test_it_catches_up_after_a_reboot_and_a_restart_of_the_coordinator(batch, lab):
    job = batch.submit("echo one; gate first; echo two; gate second; echo three; touch made")
    batch.await_text("1.out", "one\n")
    lab.admin.daemon.stop(signal.SIGKILL)
    lab.restart_coordinator()
    batch.open("first")
    batch.await_text("1.out", "one\ntwo\n")

    lab.kill_followers()
    os.truncate(lab.project / "1.out", 5)  # A power cut loses what had not reached the disk.
    batch.open("second")
    lab.await_job(str(job), "done")
    assert not (lab.project / "made").exists()
    lab.admin.remote_run("true").finish()
    batch.await_delivery(job)
    assert lab.read("1.out") == "one\ntwo\nthree\n" and (lab.project / "made").exists()


@full
def test_lines_of_an_attempt_that_is_redone_are_taken_back(batch, lab):
    marker = lab.shared_folder() / "ran"
    script = (
        f"echo same; [ -e {marker} ] && echo second && exit; touch {marker}; echo first try; gate go; exit 1"
    )
    lab.write({"1.out": "kept\n"})
    job = batch.submit(script, retries=1, setup={"appends": True})
    batch.await_text("1.out", "kept\nsame\nfirst try\n")
    batch.open("go")
    batch.await_delivery(job)
    assert lab.read("1.out") == "kept\nsame\nsecond\n"
    assert os.listdir(lab.project) == ["1.out"]


@full
def test_jobs_that_write_one_file_each_keep_their_version_and_deliver_the_rest(batch, lab):
    lab.write({"both.out": "stale\n"})
    first = batch.submit("echo a; gate a; echo a > result; touch only-a", out="both.out")
    batch.await_text("both.out", "a\n")
    second = batch.submit("echo b; gate b; echo b > result; touch only-b", out="both.out")
    batch.await_text("both.out", "a\nb\n")
    batch.open("a")
    batch.await_delivery(first)
    batch.open("b")
    batch.await_delivery(second)

    copy = f"result.harvester-{second}"
    assert sorted(os.listdir(lab.project)) == ["both.out", "only-a", "only-b", "result", copy]
    assert (lab.read("result"), lab.read(copy)) == ("a\n", "b\n")
    assert lab.read("both.out").startswith("a\nb\nharvester: ") and copy in lab.read("both.out")
    assert copy in lab.admin.harvester("jobs").finish().err
    assert copy not in lab.admin.harvester("jobs").finish().err


@full
def test_a_chain_has_no_conflict_and_wait_delivers_nothing_twice(batch, lab):
    lab.write({"steps": "start\n", "state": "0"})
    first = batch.submit(
        "echo a; gate go; echo A; echo a >> steps; echo 1 > state; touch scratch", out="a.out"
    )
    batch.await_text("a.out", "a\n")
    second = batch.submit(
        "cat a.out; echo b >> steps; echo 2 > state; rm scratch; exit 4", out="b.out", after=(str(first),)
    )
    lab.kill_followers()
    batch.open("go")
    lab.await_job(str(second), "failed")
    for _ in range(2):
        assert "conflict" not in lab.admin.harvester("wait", second).finish(4).err
        files = {path.name: path.read_text() for path in lab.project.iterdir()}
        assert files == {"a.out": "a\nA\n", "b.out": "a\nA\n", "steps": "start\na\nb\n", "state": "2\n"}


@full
def test_a_retried_job_is_followed_again(batch, lab):
    ready = lab.shared_folder() / "ready"
    job = batch.submit(
        f"[ $TASK = 1 -o -e {ready} ]; code=$?; echo $code | tee code-$TASK; exit $code", tasks=2
    )
    batch.await_delivery(job)
    batch.open("ready")
    lab.admin.do("retry", job)
    assert batch.await_delivery(job)[0].state is State.DONE
    files = {path.name: path.read_text() for path in lab.project.iterdir()}
    assert files == {"code-1": "0\n", "code-2": "0\n", "1.out": "0\n", "2.out": "1\n0\n"}


@full
def test_an_output_replaces_that_of_an_earlier_run_which_did_not_travel(batch, lab):
    lab.write({"result": "old\n"})
    batch.await_delivery(batch.submit("echo new >> result", setup={"scratch": Scratch()}))
    assert {path.name: path.read_text() for path in lab.project.iterdir()} == {"result": "new\n", "1.out": ""}
    assert [path.read_text() for path in batch.member.path.glob("deleted/*/result")] == ["old\n"]


@full
def test_no_log_is_written_through_a_link_that_a_job_has_made(batch, lab):
    (outside := lab.root / "outside").mkdir()
    victim = batch.submit("echo text; touch made", out="logs/1.out", cpus=3)
    batch.await_delivery(batch.submit(f"ln -s {outside} logs"))
    assert (lab.project / "logs").is_symlink()
    lab.server("large", "--cpus", "3")
    batch.await_delivery(victim)
    assert os.listdir(outside) == [] and (lab.project / "made").exists()
    assert f"`harvester logs {victim}`" in lab.admin.harvester("jobs").finish().err


@full
def test_a_folder_that_is_gone_is_told_of_and_gets_the_files_once_it_is_back(batch, lab, monkeypatch):
    job = batch.submit("echo one; gate go; echo two; touch made")
    batch.await_text("1.out", "one\n")
    monkeypatch.chdir(lab.root)
    shutil.move(lab.project, lab.root / "away")
    batch.open("go")
    until(lambda: batch.records.delivery(job).trouble, "the delivery to fail")
    assert f"`harvester fetch {job} --to DIR`" in lab.admin.harvester("jobs", cwd=lab.root).finish().err
    assert not lab.project.exists()
    shutil.move(lab.root / "away", lab.project)
    assert Waiter(batch.member).wait_for(job).state is State.DONE
    assert lab.read("1.out") == "one\ntwo\n" and (lab.project / "made").exists()


@full
def test_many_jobs_share_one_process_and_one_connection(batch, lab):
    jobs = [
        batch.submit(f"gate go; echo {index} | tee made-{index}", out=f"{index}.out") for index in range(30)
    ]
    batch.await_text("1.out", "")
    (follower,) = until(lambda: len(found := lab.followers()) == 1 and found, "one follower")
    assert len(follower.net_connections()) == 1 and follower.num_threads() < 10
    batch.open("go")
    batch.await_delivery(*jobs)
    for index in range(30):
        assert lab.read(f"made-{index}") == lab.read(f"{index}.out") == f"{index}\n"
    assert len(os.listdir(lab.project)) == 60


@full
def test_the_log_says_why_the_pool_ended_a_job(batch, lab):
    batch.await_delivery(batch.submit("echo one; sleep 60", time_s=5))
    assert lab.read("1.out").startswith("one\nharvester: job ") and "time" in lab.read("1.out")


@full
def test_what_a_job_writes_to_its_log_by_name_is_kept(batch, lab):
    batch.await_delivery(batch.submit("echo printed; echo direct >> 1.out"))
    assert sorted(lab.read("1.out").split()) == ["direct", "printed"]
    assert os.listdir(lab.project) == ["1.out"]


@full
def test_a_job_is_told_if_its_parents_wrote_one_file(batch, lab):
    array = batch.submit("echo $TASK > results", tasks=2)
    batch.await_delivery(array, batch.submit("true", out="child.out", after=(str(array),)))
    assert "results.harvester-task-2" in lab.read("child.out")


@full
def test_a_job_finds_every_line_of_an_array_that_was_partly_delivered(batch, lab):
    script = "[ $TASK != 1 ] || gate go; echo $TASK | tee -a all.txt >> gone; echo said $TASK"
    array = batch.submit(script, tasks=3, out="all.out")
    until(lambda: batch.records.undelivered_labels(array) == {1}, "all but the first task")
    script = "cp all.txt seen; cp all.out log; echo end >> all.txt; rm gone"
    child = batch.submit(script, out="child.out", after=(str(array),))
    batch.open("go")
    batch.await_delivery(array, child)
    labels = ["1", "2", "3"]
    assert lab.read("seen").split() == labels
    assert lab.read("all.txt").split()[-2:] == ["1", "end"]
    assert sorted(lab.read("all.txt").split()) == sorted([*labels, "end"])
    said = [f"said {label}" for label in labels]
    assert lab.read("log").splitlines() == said and sorted(lab.read("all.out").splitlines()) == sorted(said)
    assert sorted(os.listdir(lab.project)) == ["all.out", "all.txt", "child.out", "log", "seen"]
    assert lab.read("child.out") == ""


@full
def test_a_job_finds_each_line_once_however_its_parents_are_related(batch, lab):
    lab.write({"all.txt": "old\n"})
    top = batch.submit("gate go; echo header > all.txt", out="top.out")
    array = batch.submit("echo same >> all.txt", tasks=2, out="array.out", after=(str(top),))
    sides = [batch.submit(f"echo {name} >> all.txt", out=name, after=(str(array),)) for name in "ab"]
    last = batch.submit("cp all.txt seen; sort -o all.txt all.txt", after=tuple(map(str, sides)))
    batch.open("go")
    batch.await_delivery(top, array, *sides, last)
    assert lab.read("seen").split() == ["header", "same", "same", "a", "b"]
    assert lab.read("all.txt").split() == ["a", "b", "header", "same", "same"]
    assert not list(lab.project.glob("*harvester*"))


@full
def test_a_job_does_not_run_on_a_part_of_what_its_parents_appended(batch, lab):
    array = batch.submit("gate go; [ -e all ] || echo header > all; echo $TASK >> all", tasks=2)
    child = batch.submit("cp all seen", out="child.out", after=(str(array),))
    batch.open("go")
    assert batch.await_delivery(array, child)[1].state is State.FAILED
    assert "wrote to all cannot be joined" in lab.read("child.out")
    assert not (lab.project / "seen").exists()


@full
def test_a_result_that_finds_no_room_is_told_of_in_the_log_and_comes_later(batch, lab):
    job = batch.submit("echo one; gate go; seq 100000 > large")
    batch.await_text("1.out", "one\n")
    (follower,) = until(lambda: len(found := lab.followers()) == 1 and found, "one follower")
    usual = follower.rlimit(resource.RLIMIT_FSIZE)
    follower.rlimit(resource.RLIMIT_FSIZE, (100_000, usual[1]))
    batch.open("go")
    until(lambda: "cannot be delivered" in lab.read("1.out"), "the notice")
    assert not batch.records.is_delivered(job) and not (lab.project / "large").exists()
    follower.rlimit(resource.RLIMIT_FSIZE, usual)
    assert lab.admin.harvester("wait", job).finish().err.count("cannot be delivered") == 1
    assert lab.read("large").endswith("\n100000\n") and lab.read("1.out").count("one\n") == 1


@full
def test_a_version_that_another_job_has_written_again_is_not_lost(batch, lab):
    lab.write({"result": "a\n"})
    first, second = (batch.submit(f"gate {name}; echo {name} > result", out=f"{name}.out") for name in "ab")
    for gate, job in (("a", first), ("b", second)):
        batch.open(gate)
        batch.await_delivery(job)
    assert lab.read("result") == "b\n"
    assert [path.read_text() for path in batch.member.path.glob("deleted/*/result")] == ["a\n"]


@full
def test_a_submission_that_is_tried_again_is_delivered_and_logged_once(batch, lab):
    batch.submit("echo started; gate go", out="first.out")
    batch.await_text("first.out", "started\n")
    tries = []

    def before_submitting():
        tries.append(batch.records.job(number).key)
        if len(tries) == 1:  # Two deliveries take the follower through a round in which it loads the record.
            batch.await_delivery(batch.submit("true"))
            batch.await_delivery(batch.submit("true"))
            raise FileChanged("a file has changed")

    task = TaskSetup(("sh", "-c", "echo 42 > answer"), folder=str(lab.project))
    with connect(batch.member.membership().endpoint) as channel:
        number = numbers.reserve(channel)
        plan = JobPlan(
            request=JobRequest(number=number),
            tasks=(task,),
            listener=LISTENER,
            listener_data=UserLogs(number, [0], [str(lab.project / "user.log")]).encode(),
        )
        submit_plan(channel, plan, batch.member, before_submitting)
    (outcome,) = batch.await_delivery(number)
    batch.open("go")
    assert len(set(tries)) == 2 and outcome.state is State.DONE and lab.read("answer") == "42\n"
    assert [event[:3] for event in lab.read("user.log").split("...\n") if event] == ["000", "001", "005"]


@full
def test_a_job_whose_root_is_the_home_folder_cannot_change_the_settings_there(batch, lab, monkeypatch):
    monkeypatch.setenv("HOME", str(lab.project))
    lab.write({".profile": "mine\n"})
    job = batch.submit("for name in .profile .new answer $HOME/kept; do echo theirs > $name; done")
    batch.await_delivery(job)
    assert [lab.read(name) for name in (".profile", "answer")] == ["mine\n", "theirs\n"]
    assert not (lab.project / ".new").exists() and list(lab.project.glob("*/kept"))
    assert ".profile" in lab.read("1.out")


@full
def test_a_result_and_its_log_are_flushed_before_they_count_as_delivered(batch, lab, monkeypatch):
    flushed = set()
    monkeypatch.setattr(os, "fsync", lambda descriptor: flushed.add(os.fstat(descriptor).st_ino))
    with in_private_pool(batch.member, batch.member) as waiter:  # This keeps the follower in this process.
        job = batch.submit("mkdir out; echo 42 > out/result; echo finished")
        until(lambda: waiter.wait_for_any([job], 0), "the job's delivery")
    for name in ("out", "out/result", "1.out"):
        assert (lab.project / name).stat().st_ino in flushed, name
