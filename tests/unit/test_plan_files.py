"""The root that a plan's job gets, and the files that travel with it."""

from pathlib import Path

import pytest

from harvester.batch_files.kinds import Kind, kind_of
from harvester.batch_files.plan import JobPlan, Refused
from harvester.client.batch_jobs.submitting import prepare
from harvester.errors import HarvesterError
from harvester.jobs.request import JobRequest
from harvester.membership.member import MemberFolder
from harvester.model.task_setup import Scratch, TaskSetup


class Desk:
    """A home folder, from which plans are prepared."""

    def __init__(self, root):
        self.root = root
        self.home = root / "home"
        self.run = self.home / "project/run"
        self.run.mkdir(parents=True)

    def write(self, *names):
        for name in names:
            (self.home / name).parent.mkdir(parents=True, exist_ok=True)
            (self.home / name).write_text(name)

    def prepare(self, *tasks, folder=None, rewritten=None, **options):
        plan = JobPlan(request=JobRequest(**options), tasks=tasks, folder=folder, rewritten=rewritten or {})
        return prepare(plan, MemberFolder(self.root / "member"))

    def script(self, text, folder=None, **more):
        folder = folder or self.run
        task = TaskSetup(("/bin/sh", str(folder / "job.sh")), folder=str(folder), **more)
        return self.prepare(task, folder=folder, rewritten={folder / "job.sh": text.encode()})


@pytest.fixture
def desk(tmp_path, monkeypatch):
    desk = Desk(tmp_path)
    monkeypatch.setenv("HOME", str(desk.home))
    monkeypatch.delenv("VIRTUAL_ENV", raising=False)
    monkeypatch.chdir(desk.run)
    return desk


def files_of(prepared):
    return sorted(path for path, found in prepared.selection.found.items() if found.is_file)


def test_only_what_a_script_names_travels_from_outside_its_folder(desk):
    desk.write("project/run/own", "project/data/x", "project/data/unnamed", "project/other/y", "project/.env")
    desk.write("project/parts/in_1", "project/parts/in_2", "project/parts/z", "project/results/old")
    script = """
        # cat ../other/y
        . ../.env
        cat "$SLURM_SUBMIT_DIR/../data/x" ../parts/in_$N ../$ANY > ../results/new
    """
    prepared = desk.script(script)
    assert (prepared.selection.root, prepared.spec.subfolder) == (desk.home / "project", "run")
    assert files_of(prepared) == ["data/x", "parts/in_1", "parts/in_2", "run/job.sh", "run/own"]
    assert prepared.selection.found["results"].is_folder


def test_a_script_that_goes_up_gets_that_folder_unless_it_is_home(desk):
    desk.write("project/beside", "private", ".config/token")
    assert files_of(desk.script("cd ..")) == ["beside", "run/job.sh"]
    assert files_of(desk.script("cd ../..; cat ../../.config/token")) == ["job.sh"]


def test_from_a_home_folder_only_what_the_script_names_travels(desk, capfd):
    desk.write("in.txt", "private.txt", "Documents/a", "work/b", ".bashrc")
    prepared = desk.script("echo Documents priv[0]; . .bashrc; cat in.txt; cd ~/work", desk.home)
    assert files_of(prepared) == ["in.txt", "job.sh", "work/b"]
    assert ("work", "work") in prepared.spec.at_home
    assert "the folder is not sent whole" in capfd.readouterr().err


def test_a_near_log_is_a_file_of_the_job_even_if_shared_and_a_far_one_is_not(desk):
    near, far = str(desk.run / "../logs/x"), str(desk.home / "logs/x")
    prepared = desk.script("true", stdout=near, stderr=far)
    assert (prepared.tasks[0].stdout, prepared.tasks[0].stderr) == ("logs/x", far)
    assert prepared.selection.root == desk.home / "project"
    task = TaskSetup(("true",), folder=str(desk.run), stdout=str(desk.run / "all"), stderr="/dev/null")
    assert desk.prepare(task, task).tasks[0] == TaskSetup(("true",), stdout="all")


def test_a_far_input_does_not_move_the_root(desk):
    desk.write("data/x", "project/run/unnamed")
    scratch = Scratch(((str(desk.home / "data/x"), "x"),))
    prepared = desk.prepare(TaskSetup(("true",), folder=str(desk.run), scratch=scratch))
    assert prepared.selection.root == desk.run
    assert files_of(prepared) == [prepared.tasks[0].scratch.inputs[0][0]]


@pytest.mark.parametrize(
    ("scratch", "complaint"),
    [
        (lambda desk: Scratch(((str(desk.run / "absent"), "x"),)), "absent does not exist"),
        (lambda desk: Scratch(((str(desk.home), "x"),)), "whole home folder"),
        (lambda desk: Scratch(remaps=(("x", "/elsewhere/x"),)), "have only / in common"),
    ],
)
def test_what_cannot_travel_is_refused(desk, scratch, complaint):
    with pytest.raises(HarvesterError, match=complaint):
        desk.prepare(TaskSetup(("true",), folder=str(desk.run), scratch=scratch(desk)))


def test_the_programs_of_every_distinct_task_travel(desk, monkeypatch):
    desk.write("bin/first", "bin/second")
    for name in ("first", "second"):
        (desk.home / "bin" / name).chmod(0o755)
        (desk.run / f"{name}.sh").write_text(f"#!/bin/sh\n{name}\n")
    monkeypatch.setenv("PATH", f"{desk.home}/bin:/usr/bin:/bin")

    def task(name, number):
        scratch = Scratch(((str(desk.run / f"{name}.sh"), "tool"),), "tool")
        return TaskSetup(("./tool", str(number)), folder=str(desk.run), scratch=scratch)

    prepared = desk.prepare(*(task("first", number) for number in range(300)), task("second", 300))
    assert {Path(path).name for path in prepared.spec.environment.programs.files} == {"first", "second"}


def test_python_after_deactivate_gets_a_notice(desk, capfd):
    desk.script("conda deactivate")
    assert "deactivate" not in capfd.readouterr().err
    desk.script("conda deactivate; python3 -V")
    assert "runs Python after `deactivate`" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("content", "kind"),
    [
        (b"\xef\xbb\xbf#!/bin/bash\r\nqueue 5\r\n", Kind.SLURM),
        (b"echo no first line\n", Kind.SLURM),
        (b"#SBATCH -t 5\nexecutable=x\n", Kind.SLURM),
        (b"# a comment\r\n\tExecutable = x\r\njob = a b\r\nQueue\r\n", Kind.HTCONDOR),
        (b"include : other\nqueue\n", Kind.HTCONDOR),
        (b"#!/usr/bin/env condor_submit\nqueue\n", Kind.HTCONDOR),
        (b"Job A {\nexecutable = x\nqueue\n}\n", Kind.DAG),
        (b"INCLUDE other.dag\r\n", Kind.DAG),
    ],
)
def test_the_kind_of_a_file_is_told_from_its_content(content, kind):
    assert kind_of(content, "file") is kind


@pytest.mark.parametrize(
    ("content", "complaint"),
    [("queue".encode("utf-16"), "UTF-16"), (b" \n", "empty"), (b"\x7fELF\0", "remote-run")],
)
def test_a_file_of_no_kind_is_refused(content, complaint):
    with pytest.raises(Refused, match=complaint):
        kind_of(content, "file")


def test_a_far_side_folder_travels_and_is_linked_under_both_of_its_names(desk):
    desk.write("scratch/logs/1.pkl", "scratch/other")
    logs = desk.home / "scratch/logs"
    (desk.home / "shortcut").symlink_to(logs)
    task = TaskSetup(("true",), folder=str(desk.run), stdout=str(logs / "1.out"))
    plan = JobPlan(
        request=JobRequest(), tasks=(task,), folder=desk.run, side_folders=(desk.home / "shortcut",)
    )
    prepared = prepare(plan, MemberFolder(desk.root / "member"))
    place = prepared.selection.far_folders[str(logs)]
    assert prepared.selection.root == desk.run
    assert prepared.spec.links == {str(logs): place, str(desk.home / "shortcut"): place}
    assert (files_of(prepared), prepared.tasks[0].stdout) == ([f"{place}/1.pkl"], f"{place}/1.out")
