"""What the submitter concludes from a command and its shell scripts, without running them."""

import os
import subprocess
import textwrap

import pytest

from harness.slurm_scripts import plan_of
from harvester.batch_files.slurm.context import Pool
from harvester.client.batch_jobs.submitting import prepare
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
        "bash -xeuo pipefail inner.sh",
        "bash <<EOF\nsource env/bin/activate\nEOF\n",
        "eval 'source env/bin/activate'",
        "PATH=$PWD/env/bin:$PATH python x.py",
        "env PATH=$PWD/env/bin${PATH:+:$PATH} python x.py",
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


def test_an_environment_that_does_not_exist_is_missing_in_the_job_too(desk, monkeypatch):
    monkeypatch.setenv("VIRTUAL_ENV", str(active := desk.venv("../active")))
    _, programs = desk.read_script("source gone/bin/activate\n. ~/venvs/fit/bin/activate\npython x.py")
    assert programs.virtual_environments == (str(active),)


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


def with_pyenv(desk, monkeypatch):
    """Makes a pyenv whose default is 3.11, and returns its Python 3.12."""
    for version in ("3.11", "3.12"):
        desk.write(f"../.pyenv/versions/{version}/lib/python{version}/os.py")
        for name in ("python", f"python{version}"):
            desk.write(f"../.pyenv/versions/{version}/bin/{name}")
            desk.write(f"../.pyenv/shims/{name}")
    pyenv = """\
        #!/bin/sh
        [ "$2" != python3.12 ] || PYENV_VERSION=3.12
        ls -d ~/.pyenv/versions/${PYENV_VERSION:-3.11}${2:+/bin/$2}
    """
    desk.write("../.pyenv/bin/pyenv", pyenv)
    monkeypatch.setenv("PATH", f"{desk.home}/.pyenv/shims:{desk.home}/.pyenv/bin:/usr/bin:/bin")
    monkeypatch.delenv("PYENV_VERSION", raising=False)
    return f"{desk.home}/.pyenv/versions/3.12/bin/python"


@pytest.mark.parametrize(
    "script",
    [
        "python3.12 x.py",
        "PYENV_VERSION=3.12 python x.py",
        "export PYENV_VERSION=3.12\npyenv exec python x.py",
        'eval "$(pyenv init -)"\npyenv shell 3.12\npython x.py',
    ],
)
def test_a_wrapper_gets_the_python_that_it_asks_pyenv_for(desk, monkeypatch, capfd, script):
    python = with_pyenv(desk, monkeypatch)
    usage, programs = desk.read_script(script)
    assert (usage.interpreter, programs.files, capfd.readouterr().err) == (python, {}, "")


def test_the_stand_in_for_pyenv_selects_only_what_the_job_has(desk, monkeypatch):
    with_pyenv(desk, monkeypatch)
    desk.read_script("pyenv shell 3.12\npyenv shell 2.7")
    with open(desk.selection.packages[".own/stand-ins/bin/pyenv"].source) as file:
        text = file.read()
    assert [run_stand_in(desk, "pyenv", text, "shell", each).returncode for each in ("3.12", "2.7")] == [0, 1]


def test_a_script_that_starts_itself_gets_the_python_on_its_first_line(desk, monkeypatch):
    monkeypatch.setenv("VIRTUAL_ENV", str(desk.venv("other")))
    python = f"{desk.venv('env')}/bin/python"
    desk.write("train.py", f"#!{python}\n")
    assert desk.read("./train.py", "x")[0].interpreter == python
    assert desk.selection.command == ("train.py", "x")
    assert desk.read("python", "./train.py")[0].interpreter != python


def activate(monkeypatch, variable, prefix):
    monkeypatch.setenv(variable, str(prefix))
    monkeypatch.setenv("PATH", f"{prefix}/bin:{os.environ['PATH']}")


def with_base(desk, monkeypatch):
    desk.write("../conda/condabin/conda")
    activate(monkeypatch, "CONDA_PREFIX", base := desk.conda("../conda"))
    return base


def test_a_conda_environment_that_a_wrapper_puts_on_path_wins_over_base(desk, monkeypatch):
    with_base(desk, monkeypatch)
    stats = desk.conda("../conda/envs/stats")
    assert desk.read_script(f"export PATH={stats}/bin:$PATH\nRscript x.R")[0].conda_environment == str(stats)


def test_a_program_of_a_conda_environment_that_stays_behind_is_named(desk, monkeypatch, capfd):
    base = with_base(desk, monkeypatch)
    tool = desk.write("../conda/bin/samtools")
    activate(monkeypatch, "CONDA_PREFIX", desk.conda(base / "envs/stats"))
    assert desk.read_script("samtools view")[0].conda_environment is None
    assert f"the job does not get {tool}" in capfd.readouterr().err


def test_a_wrapper_that_takes_only_a_tool_from_conda_keeps_the_active_venv(desk, monkeypatch):
    stats = desk.conda("../stats")
    desk.write("../stats/bin/python")
    activate(monkeypatch, "VIRTUAL_ENV", venv := desk.venv("env"))
    usage, _ = desk.read_script(f"conda run -p {stats} Rscript x.R\npython y.py")
    assert (usage.conda_environment, usage.interpreter) == (str(stats), f"{venv}/bin/python")
    assert desk.read_script(f"conda activate {stats}\npython y.py")[0].interpreter is None


def test_a_python_that_another_environment_displaces_is_named(desk, monkeypatch, capfd):
    activate(monkeypatch, "VIRTUAL_ENV", venv := desk.venv("env"))
    other = desk.venv("other")
    desk.read_script("source other/bin/activate\npython x.py")
    assert capfd.readouterr().err == ""
    desk.read_script("other/bin/tool\npython x.py")
    assert f"that of {other} runs in place of {venv}/bin/python" in capfd.readouterr().err


def test_syncing_a_project_goes_to_a_stand_in_unless_the_job_makes_its_own_environment(desk):
    uv = desk.write("../bin/uv")
    usage, programs = desk.read_script("uv sync --extra gpu\nsource .venv/bin/activate")
    assert (usage.extras, programs.files) == (("gpu",), {})
    assert str(uv) in desk.read_script("uv venv\nuv sync")[1].files


def test_windows_line_endings_in_a_wrapper_are_named(desk, capfd):
    (desk.root / "job.sh").write_bytes(b"set -e\r\necho hi\r\n")
    desk.read("bash", "job.sh")
    assert "save job.sh with LF" in capfd.readouterr().err


@pytest.mark.parametrize(("value", "is_told"), [("src", True), ("src${PYTHONPATH:+:$PYTHONPATH}", False)])
def test_a_wrapper_that_would_hide_editable_packages_is_told(desk, capfd, value, is_told):
    selection = InputSelection(desk.root, desk.member, ("sh", "-c", f"PYTHONPATH={value} python x.py"), ())
    JobCommand(JobRequest(), selection, desk.root).programs(Environment("3.11", paths=("lib",)), desk.member)
    assert ("replaces PYTHONPATH" in capfd.readouterr().err) == is_told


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


def test_the_root_is_no_environment_although_it_holds_the_systems_python(desk):
    _, programs = desk.read("/bin/sh", "-c", "/bin/ls")
    assert not programs.virtual_environments and "/bin/ls" in programs.system


@pytest.mark.parametrize("has_lmod", [True, False])
def test_no_machine_need_have_a_program_that_a_module_may_supply(desk, has_lmod):
    script = "#!/bin/bash\nsed q\nmodule load awk\nsrun awk 1\n"
    plan = plan_of(script, pool=Pool(has_lmod=has_lmod), folder=desk.root)
    required = set(prepare(plan, desk.member).spec.environment.programs.system)
    assert required & {"sed", "awk", "module", "srun"} == ({"sed"} if has_lmod else {"sed", "awk"})
