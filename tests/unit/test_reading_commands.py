"""What the submitter concludes from a command and its shell scripts, without running them."""

import os
import subprocess
import textwrap

import pytest

from harvester.client.commands import stand_ins
from harvester.client.commands.job_command import JobCommand
from harvester.client.commands.pixi_tasks import PixiTasks
from harvester.client.input_files import InputSelection
from harvester.errors import HarvesterError
from harvester.jobs.request import JobRequest
from harvester.membership.member import MemberFolder
from harvester.model import Environment


class Desk:
    def __init__(self, top):
        self.home = top / "home"
        self.root = self.home / "project"
        self.root.mkdir(parents=True)
        self.member = MemberFolder(top / "member")

    def write(self, name, text="#!/bin/sh\n"):
        (path := self.root / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        path.chmod(0o755)
        return path.resolve()

    def venv(self, name):
        for file in ("pyvenv.cfg", "bin/python", "bin/activate", "bin/tool"):
            self.write(f"{name}/{file}")
        return (self.root / name).resolve()

    def conda(self, name):
        for file in ("conda-meta/history", "bin/activate", "bin/Rscript", "etc/profile.d/conda.sh"):
            self.write(f"{name}/{file}")
        return (self.root / name).resolve()

    def read(self, *command):
        self.selection = InputSelection(self.root, self.member, command, ())
        job_command = JobCommand(JobRequest(), self.selection, self.root)
        return job_command.usage, job_command.programs(Environment("3.11"), self.member)

    def read_script(self, text, *arguments):
        self.write("job.sh", text)
        return self.read("bash", "job.sh", *arguments)


@pytest.fixture
def desk(tmp_path, monkeypatch):
    desk = Desk(tmp_path)
    monkeypatch.chdir(desk.root)
    monkeypatch.setenv("HOME", str(desk.home))
    monkeypatch.setenv("PATH", f"{desk.home}/bin:/usr/bin:/bin")
    for name in ("VIRTUAL_ENV", "CONDA_PREFIX", "LD_LIBRARY_PATH"):
        monkeypatch.delenv(name, raising=False)
    return desk


@pytest.mark.parametrize(
    "script",
    [
        "source env/bin/activate",
        ". ./env/bin/activate  # source other/bin/activate",
        'source "$(dirname "$0")/env/bin/activate"',
        'HERE="$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)"\n. "$HERE/env/bin/activate"',
        "V=${VENV:-$HOME/project/env}\nsource $V/bin/activate",
        "source ~/project/env/bin/activate",
        'source "$1"/bin/activate',
        "cd env && source bin/activate",
        "if [ -d gone ]; then source gone/bin/activate; else source env/bin/activate; fi",
        "[ -d env ] || python3 -m venv env\nsource env/bin/activate",
        "time nice -n 5 env A=1 env/bin/python -u x.py",
        "PY='env/bin/python -u'\n$PY x.py",
        "export PATH=$PWD/env/bin:$PATH\npython x.py",
        "run() { env/bin/tool; }\nrun",
        "./inner.sh",
        "source inner.sh",
        "cat <<EOF\nsource other/bin/activate\nEOF\nbash -ec 'env/bin/tool'",
    ],
)
def test_the_environment_that_a_wrapper_uses_wins_over_the_active_one(desk, monkeypatch, script):
    venv = desk.venv("env")
    monkeypatch.setenv("VIRTUAL_ENV", str(desk.venv("other")))
    desk.write("inner.sh", "#!/usr/bin/env bash\nsource env/bin/activate\n./inner.sh")
    usage, programs = desk.read_script(script, "env")
    assert usage.interpreter == f"{venv}/bin/python"
    assert str(venv) in programs.virtual_environments


def test_any_command_gets_the_active_environment(desk, monkeypatch):
    monkeypatch.setenv("VIRTUAL_ENV", str(venv := desk.venv("../venv")))
    assert desk.read("echo", "hi")[0].interpreter == f"{venv}/bin/python"


def test_a_wrapper_that_makes_its_own_environment_finds_the_place_free(desk, monkeypatch):
    monkeypatch.setenv("VIRTUAL_ENV", str(desk.venv(".venv")))
    _, programs = desk.read_script("python3 -m venv .venv\nsource .venv/bin/activate")
    assert programs.virtual_environments == ()


def test_a_command_behind_a_shim_brings_its_python_and_its_package(desk, monkeypatch):
    python = desk.write("../.pyenv/versions/3.12/bin/python")
    desk.write("../.pyenv/versions/3.12/lib/python3.12/os.py")
    command = desk.write("../.pyenv/versions/3.12/bin/mill", f"#!{python}\nfrom mill.cli import main\n")
    desk.write("../.pyenv/bin/pyenv", f"#!/bin/sh\necho {command.parent}/$2\n")
    desk.write("../.pyenv/shims/mill")
    desk.write("../.pyenv/shims/deactivate")
    monkeypatch.setenv("PATH", f"{desk.home}/.pyenv/shims:/usr/bin:/bin")
    usage, programs = desk.read_script("mill; deactivate")
    assert (usage.interpreter, usage.modules) == (str(python), ("mill",))
    assert not programs.files


def test_two_environments_are_refused(desk):
    desk.venv("a")
    desk.venv("b")
    with pytest.raises(HarvesterError, match="several virtual environments"):
        desk.read_script("a/bin/tool\nb/bin/tool")
    with pytest.raises(HarvesterError, match=r"several conda environments \(one, two\)"):
        desk.read_script("conda activate one\nconda run -n two R")


@pytest.mark.parametrize(
    "script",
    [
        "source ~/conda/etc/profile.d/conda.sh\nconda activate stats",
        'eval "$(conda shell.bash hook)"\nconda activate base\nconda activate stats',
        "source ~/conda/bin/activate stats",
        "source activate stats",
        "micromamba run -n stats Rscript x.R",
    ],
)
def test_the_conda_environment_is_found(desk, script):
    desk.conda("../conda")
    assert desk.read_script(script)[0].conda_environment == "stats"
    assert ".own/stand-ins/bin/conda" in desk.selection.packages


def test_only_programs_that_the_job_cannot_do_without_are_required(desk):
    script = """
        sort data | timeout -s KILL 5m perl -e 1
        if command -v awk >/dev/null; then awk 1; fi
        sed 1d || true
        no-such-program
        echo done
    """
    assert desk.read_script(script)[1].system == ("bash", "perl", "sort", "timeout")


def test_a_users_programs_travel_and_the_files_that_it_sources_do_not(desk, capfd):
    solver = desk.write("../bin/solver", "#!/bin/sh\nhelper\n")
    helper = desk.write("../bin/helper")
    startup = desk.write("../.bashrc", "export TOKEN=secret")
    _, programs = desk.read_script("source ~/.bashrc\nmpirun -np 2 solver")
    assert programs.files.keys() == {str(solver), str(helper), str(startup)}
    assert str(startup) not in {found.source for found in desk.selection.packages.values()}
    assert f"the job cannot read {startup}" in capfd.readouterr().err


def test_the_imports_of_every_script_and_the_options_of_uv_count(desk):
    desk.write("one.py", "import alpha")
    desk.write("two.py", "import beta")
    usage, _ = desk.read_script(
        "uv run --extra gpu --with rich one.py\npython two.py\npython - <<E\nimport gamma\nE\n"
    )
    assert (usage.script.name, usage.modules) == ("one.py", ("beta", "gamma"))
    assert (usage.extras, usage.requirements) == (("gpu",), ("rich",))


def run_stand_in(desk, name, text, *arguments):
    variables = os.environ | {"HARVESTER_FOLDER": str(desk.root), "CONDA_PREFIX": "/nowhere"}
    command = [desk.write(f"../stand-ins/{name}", text), *arguments]
    return subprocess.run(command, env=variables, capture_output=True, text=True)


def test_the_stand_in_for_conda_refuses_what_the_job_does_not_have(desk):
    text = stand_ins.for_conda(["it's"], "it's")
    assert run_stand_in(desk, "conda", text, "run", "-n", "it's", "echo", "-n", "a b").stdout == "a b"
    assert "cannot activate other" in run_stand_in(desk, "conda", text, "activate", "other").stderr
    assert run_stand_in(desk, "conda", text, "install", "numpy").returncode == 1


def test_pixi_tasks_run_once_each_in_their_folders(desk):
    manifest = """
        [tasks]
        fetch = "echo fetch"
        fit = { cmd = "echo 'fit it'", depends-on = ["fetch", "build"] }
        greet = { cmd = "echo {{ name }}", args = ["name"] }
        [tasks.build]
        cmd = ["echo", "$WHAT", "in", "${PWD##*/}"]
        depends-on = "fetch"
        cwd = "src"
        env = { WHAT = "it" }
    """
    desk.write("pixi.toml", manifest)
    desk.write("src/a")
    tasks = PixiTasks(desk.root, "default")
    text = stand_ins.for_runner(tasks.functions(), tasks.cases())
    assert run_stand_in(desk, "pixi", text, "run", "fit", "x").stdout == "fetch\nit in src\nfit it x\n"
    assert run_stand_in(desk, "pixi", text, "run", "-e", "default", "echo", "a").stdout == "a\n"
    with pytest.raises(HarvesterError, match="task greet has templates"):
        desk.read("pixi", "run", "greet", "you")
