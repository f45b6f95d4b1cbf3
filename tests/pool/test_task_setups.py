"""Tasks that have their own command, folder, stdin, logs and scratch folder, on real agents."""

import os
from pathlib import Path

import pytest
from msgspec.structs import replace

from harness import images
from harvester.batch_files.plan import JobPlan
from harvester.client.batch_jobs.submitting import prepare
from harvester.client.submission import submit
from harvester.jobs.arrays import parse_sweep
from harvester.jobs.request import JobRequest
from harvester.membership.connect import connect
from harvester.model import CheckpointMode
from harvester.model.task_setup import Scratch, TaskSetup


def shell(code, folder, **more):
    return TaskSetup(("sh", "-c", code), folder=str(folder), **more)


def send(lab, *tasks, whole=None, rewritten=None, **options):
    """Submits without a follower, so that all that comes back is from the job's result."""
    plan = JobPlan(request=JobRequest(**options), tasks=tasks, folder=whole, rewritten=rewritten or {})
    spec, selection, _ = prepare(plan, lab.admin.folder)
    with connect(lab.admin.folder.membership().endpoint) as channel:
        return submit(channel, spec, selection, None).job


def bring_back(lab, job, code=0):
    return lab.admin.harvester("wait", job, cwd=lab.job(job).folder).finish(code)


def names_in(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir())


@pytest.mark.parametrize(
    "saving", [CheckpointMode.AUTO, pytest.param(CheckpointMode.OFF, marks=pytest.mark.full)]
)
def test_a_task_has_its_folder_stdin_variables_and_one_log_for_both_streams(pool, saving):
    script = b"#!/bin/sh\npwd; echo $WORD >&2; cat; cat ../data/x > ../results/y; echo last >&2\n"
    pool.write(
        {"run/job.sh": script.replace(b"\n", b"\r\n"), "data/x": "x\n", "data/private": "", "in": "in\n"}
    )
    (pool.project / "results").mkdir()
    run = pool.project / "run"
    log = str(pool.project / "logs/all.txt")
    task = TaskSetup((str(run / "job.sh"),), {"WORD": "word"}, str(run), str(pool.project / "in"), log, log)
    job = send(pool, task, whole=run, rewritten={run / "job.sh": script}, saving=saving)
    bring_back(pool, job)
    assert pool.read("logs/all.txt") == pool.admin.do("logs", job) == f"{run}\nword\nin\nlast\n"
    assert pool.read("results/y") == "x\n"
    assert (run / "job.sh").read_bytes().endswith(b"\r\n")


@pytest.mark.full
def test_the_tasks_of_an_array_each_get_a_fresh_scratch_folder_and_their_own_logs(pool):
    here = pool.project
    code = (
        "ls -R . > /tmp/seen; cp /tmp/seen seen; cat; echo $N >&2; [ $AT = $PWD ] && echo $N >> kept; mkdir d"
    )
    pool.write({"tool": f"#!/bin/sh\n{code}\n", "whole/a": "", "parts/b": "", "kept": "", "unsent": ""})
    inputs = (("tool", "tool"), ("whole", "whole"), ("parts", ""), ("kept", "kept"))
    tasks = []
    for number in range(30):
        pool.write({f"run{number}/in": f"in {number}\n", f"run{number}/err": "earlier\n"})
        folder = here / f"run{number}"
        scratch = Scratch(
            tuple((str(here / path), name) for path, name in inputs),
            "tool",
            remaps=(("kept", str(here / f"results/{number}")),),
            variables=("AT",),
        )
        streams = (str(folder / name) for name in ("in", "out", "err"))
        tasks.append(TaskSetup(("./tool",), {"N": str(number)}, str(folder), *streams, True, scratch))
    bring_back(pool, send(pool, *tasks, sweep=parse_sweep("0-29")))
    for number in range(30):
        assert names_in(here / f"run{number}") == ["err", "in", "out", "seen"]
        assert pool.read(f"run{number}/seen").split() == [".:", "b", "kept", "tool", "whole", "./whole:", "a"]
        assert pool.read(f"run{number}/out") == f"in {number}\n"
        assert pool.read(f"run{number}/err") == f"earlier\n{number}\n"
        assert pool.read(f"results/{number}") == f"{number}\n"
    assert not os.access(here / "tool", os.X_OK)


@pytest.mark.full
def test_a_task_that_lacks_a_named_output_fails_and_keeps_the_rest(pool):
    scratch = Scratch(outputs=("made", "never", "out"))
    code = "echo said; touch made; ln -s /etc/passwd out"
    job = send(pool, shell(code, pool.project, stdout=str(pool.project / "log"), scratch=scratch))
    told = bring_back(pool, job, 1).err
    assert "outputs are missing: never, out (it leads out of the job's folder)" in told
    assert names_in(pool.project) == ["log", "made"]
    assert pool.read("log") == "said\n"


@pytest.mark.full
@pytest.mark.parametrize(("code", "kept"), [(0, "new\n"), (3, "good\n")])
def test_outputs_may_come_back_only_from_a_task_that_succeeds(pool, code, kept):
    pool.write({"result": "good\n"})
    scratch = Scratch(((str(pool.project / "result"), "result"),), only_on_success=True)
    log = str(pool.project / "log")
    task = shell(f"echo new | tee result; exit {code}", pool.project, stdout=log, scratch=scratch)
    bring_back(pool, send(pool, task), code)
    assert (pool.read("result"), pool.read("log")) == (kept, "new\n")


@pytest.mark.full
def test_an_images_entrypoint_may_be_given_the_command(pool):
    image = images.Image(images.programs("sh"), Entrypoint=["sh", "-c", 'READY=yes exec "$@"', "entry"])
    (archive := pool.root / "image.tar").write_bytes(image.oci_archive())
    task = shell("echo $READY > seen", pool.project, scratch=Scratch())
    bring_back(pool, send(pool, task, image=str(archive), runs_entrypoint=True))
    assert pool.read("seen") == "yes\n"


@pytest.mark.full
@pytest.mark.parametrize(("may_exceed", "code"), [(True, 0), (False, 137)])
def test_memory_may_be_set_aside_without_being_a_limit(pool, may_exceed, code):
    task = shell("x=$(head -c 60000000 /dev/zero | tr '\\0' x); sleep 3; true", pool.project)
    bring_back(pool, send(pool, task, memory_bytes=16 << 20, may_exceed_memory=may_exceed), code)


@pytest.mark.full
def test_a_moved_task_goes_on_with_its_scratch_folder_stdin_and_log(lab):
    first = lab.server("a")
    lab.write({"in": "one\ntwo\n", "same": "as given"})
    code = """
        read a; echo $a | tee mine >&2
        until [ -e /tmp/go ]; do sleep 0.05; done
        read b; echo $b | tee -a mine
    """
    log = str(lab.project / "log")
    scratch = Scratch(((str(lab.project / "same"), "copy"),))
    stdin = str(lab.project / "in")
    job = send(lab, shell(code, lab.project, stdin=stdin, stdout=log, stderr=log, scratch=scratch))
    lab.await_output(job, "one")
    second = lab.server("b")
    first.do("pause")
    lab.open_gate(second)
    bring_back(lab, job)
    assert [machine for machine, _ in lab.route(job)] == ["a", "b"]
    assert lab.read("log") == lab.read("mine") == lab.admin.do("logs", job) == "one\ntwo\n"
    assert names_in(lab.project) == ["in", "log", "mine", "same"]


@pytest.mark.full
def test_a_later_job_finds_its_parents_files_and_log_whichever_has_the_higher_root(pool):
    pool.write({"run/own": "", "data/x": "x\n"})
    run = pool.project / "run"
    low = send(pool, shell("echo said; echo made > a", run, stdout=str(run / "log")), whole=run)
    high = send(pool, shell("cat a log ../data/x > b; rm own", run), whole=run, after=(low,))
    last = send(pool, shell("cat b; ls", run), whole=run, after=(high,))
    bring_back(pool, last)
    assert Path(pool.job(high).folder) == pool.project
    assert pool.admin.do("logs", last).split() == ["made", "said", "x", "a", "b", "log"]


@pytest.mark.full
def test_a_task_whose_parent_has_not_made_its_input_fails_and_says_so(pool):
    parent = send(pool, shell("true", pool.project))
    scratch = Scratch(((str(pool.project / "awaited"), "awaited"),))
    child = send(pool, shell("true", pool.project, scratch=scratch), after=(parent,))
    assert "because of awaited: the job has no such file" in bring_back(pool, child, 1).err


@pytest.mark.full
@pytest.mark.parametrize(
    ("count", "saving"), [(1, CheckpointMode.AUTO), (1, CheckpointMode.OFF), (4, CheckpointMode.AUTO)]
)
def test_tasks_in_an_image_have_their_scratch_folders(pool, count, saving):
    (archive := pool.root / "image.tar").write_bytes(images.Image(images.programs("sh", "ls")).oci_archive())
    pool.write({"tool": "#!/bin/sh\nls > seen$1; echo $1 >&2\n"})
    scratch = Scratch(((str(pool.project / "tool"), "tool"),), "tool")
    tasks = (
        TaskSetup(
            ("./tool", str(n)), folder=str(pool.project), stderr=f"{pool.project}/err{n}", scratch=scratch
        )
        for n in range(count)
    )
    sweep = parse_sweep(f"1-{count}") if count > 1 else None
    bring_back(pool, send(pool, *tasks, image=str(archive), saving=saving, sweep=sweep))
    for n in range(count):
        assert (pool.read(f"seen{n}"), pool.read(f"err{n}")) == (f"seen{n}\ntool\n", f"{n}\n")


@pytest.mark.full
def test_paths_in_a_command_and_its_variables_follow_a_folder_that_lies_elsewhere(lab):
    lab.server("a", "--isolation", "none")
    far, wrap = lab.root.parent / "absent.sh", lab.project / ".wrap"
    task = TaskSetup(("sh", str(wrap)), {"AT": str(lab.project)}, str(lab.project))
    rewritten = {wrap: b'[ "$AT" = "$PWD" ] && echo "$AT" > "$AT/seen"', far: b""}
    bring_back(lab, send(lab, task, whole=lab.project, rewritten=rewritten))
    assert os.listdir(lab.project) == ["seen"]
    assert lab.read("seen").strip() != str(lab.project)


@pytest.mark.full
def test_each_rank_starts_in_the_tasks_folder_and_only_the_first_keeps_the_log(lab):
    for name in "ab":
        lab.server(name, "--allow-network")
    (inner := lab.project / "inner").mkdir()
    task = shell("echo $HARVESTER_RANK; touch rank$HARVESTER_RANK", inner, stdout=str(lab.project / "log"))
    bring_back(lab, send(lab, task, whole=lab.project, nodes=2))
    assert names_in(lab.project) == ["inner/rank0", "inner/rank1", "log"]
    assert lab.read("log") == "0\n"


@pytest.mark.full
def test_no_link_is_made_at_a_path_that_leads_up_or_through_another_link(pool):
    task = shell("find /opt/ /opt/../ /tmp/ -maxdepth 1 -name 'asked-*'", pool.project)
    spec, selection, _ = prepare(JobPlan(request=JobRequest(), tasks=(task,)), pool.admin.folder)
    links = {"/opt/asked-plain": "/tmp", "/opt/asked-plain/asked-behind": "", "/opt/../asked-above": ""}
    with connect(pool.admin.folder.membership().endpoint) as channel:
        job = submit(channel, replace(spec, links=links), selection, None).job
    bring_back(pool, job)
    assert pool.admin.do("logs", job) == "/opt/asked-plain\n"
