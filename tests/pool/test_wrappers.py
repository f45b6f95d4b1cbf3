"""Shell wrappers, the user's own programs and notebooks run in a pool as they do at the user's desk."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from harness.index import Index
from harness.lab import BIN, WITH_OWN_MOUNTS
from harness.systems import SYSTEMS

pytestmark = pytest.mark.full

WAIT = 'while [ "$(cat "$HARVESTER_MACHINE_FILE")" = first ]; do sleep 0.1; done'


@pytest.fixture
def home(lab):
    (home := lab.root / "home/ada").mkdir(parents=True)
    return home


def make_venv(lab, place):
    index = Index(lab)
    lab.env["UV_DEFAULT_INDEX"] = index.url
    index.wheel("alpha", "2.0")
    lab.admin.start(BIN / "uv", "venv", "--quiet", "--python", sys.executable, place).finish()
    lab.admin.start(BIN / "uv", "pip", "install", "--quiet", "--python", place, "alpha", "wheel").finish()
    lab.write({"job.py": "import alpha; print(alpha.VERSION)"})
    return index


def move(lab, job):
    lab.await_output(job, "waiting")
    lab.server("second")
    lab.agents["first"].do("pause")
    lab.admin.do("wait", job)
    assert lab.route(job) == [("first", "owner"), ("second", "exit")]
    return lab.admin.do("logs", job)


def test_a_wrapper_around_a_venv_moves_and_leaves_the_venv_alone(lab):
    make_venv(lab, venv := lab.project / ".venv")
    script = f"""
        set -eu
        source .venv/bin/activate
        python job.py
        echo waiting
        {WAIT}
        .venv/bin/python job.py > result
        wheel version | cut -c1-5
        deactivate
    """
    lab.write({"job.sh": script})
    lab.server("first")
    assert move(lab, lab.admin.submit("bash", "job.sh")) == "2.0\nwaiting\nwheel\n"
    assert sorted(os.listdir(lab.project)) == [".venv", "job.py", "job.sh", "result"]
    assert lab.read("result") == "2.0\n" and not venv.is_symlink()
    lab.write({"job.sh": "set -e; . .venv/bin/activate; sleep 1; .venv/bin/python job.py"})
    assert "identical" in lab.admin.harvester("verify", "--moves", "2", "sh", "job.sh").finish().out


@pytest.mark.full
def test_a_slurm_script_gets_a_venv_from_above_its_folder(pool):
    make_venv(pool, pool.project / "venv")
    pool.write({"run/job.sh": "#!/bin/sh\n#SBATCH -o log\n. ../venv/bin/activate\npython ../job.py\n"})
    pool.admin.do("submit", "job.sh", cwd=pool.project / "run")
    assert pool.read("run/log") == "2.0\n"


@pytest.mark.parametrize("isolation", ["bubblewrap", "none"])
def test_every_form_of_command_gets_the_venv(lab, home, isolation):
    make_venv(lab, venv := home / "venvs/fit")
    lab.server("only", "--isolation", isolation)
    user = {"HOME": str(home)}
    active = user | {"VIRTUAL_ENV": str(venv), "PATH": f"{venv}/bin:{lab.env['PATH']}"}
    in_home = "set -e; . ~/venvs/fit/bin/activate; python job.py"

    def run(*command, env):
        return lab.admin.remote_run(*command, env=env).finish().out

    assert run("sh", "-c", "python job.py", env=active) == "2.0\n"
    assert run("uv", "run", "--no-sync", "job.py", env=active) == "2.0\n"
    assert run("wheel", "version", env=active).startswith("wheel")
    assert run(venv / "bin/wheel", "version", env=user).startswith("wheel")
    assert run("sh", "-c", in_home, env=user) == "2.0\n"
    leaving = f"{in_home}; deactivate; which wheel >/dev/null || echo ${{VIRTUAL_ENV-left}}; {in_home}"
    assert run("sh", "-c", leaving, env=user) == "2.0\nleft\n2.0\n"
    assert run("sh", "-c", leaving, env=active) == "2.0\n2.0\n"
    assert run("sh", "-c", f"PATH=/usr/bin:/bin; {in_home}", env=user) == "2.0\n"
    assert run("bash", "-lc", "python job.py", env=active) == "2.0\n"
    assert os.listdir(lab.project) == ["job.py"]
    assert run("--array", "1-40", "sh", "-c", f"{in_home}; touch ~/{{}}", env=user) == "2.0\n" * 40


def test_a_wrapper_that_makes_its_venv_anew_returns_its_results_and_leaves_the_users_alone(lab):
    make_venv(lab, venv := lab.project / ".venv")
    before = (sorted(venv.glob("*/*")), (venv / "pyvenv.cfg").read_text())
    lab.server("only")
    lab.admin.remote_run(
        "sh", "-ec", "python -m venv --without-pip .venv; echo 1 | tee result .venv/log"
    ).finish()
    assert lab.read("result") == lab.read(".venv/log") == "1\n"
    assert (sorted(venv.glob("*/*")), (venv / "pyvenv.cfg").read_text()) == before


def test_a_venv_is_found_at_its_full_path_even_among_the_machines_software(lab):
    with tempfile.TemporaryDirectory(dir="/opt") as folder:
        os.chmod(folder, 0o755)
        Path(folder, "beside").write_text("still here\n")
        make_venv(lab, venv := Path(folder, "venv"))
        lab.server("only")
        script = f". {venv}/bin/activate; echo $VIRTUAL_ENV; {venv}/bin/python job.py; cat {folder}/beside"
        run = lab.admin.remote_run("sh", "-ec", f"{script}; ! touch {folder}/new").finish()
    assert run.out == "/harvester/environment\n2.0\nstill here\n"


def compile_c(source, output, *flags):
    output.parent.mkdir(exist_ok=True)
    subprocess.run(
        ["cc", "-x", "c", "-", "-x", "none", "-o", output, *flags], input=source.encode(), check=True
    )


def without(lab, path):
    """A `harvester` on a machine where this file is of no use."""
    (empty := lab.root / "empty").touch(0o644)
    hide = 'mount --bind "$0" "$1" && shift && exec "$@"'
    return (*WITH_OWN_MOUNTS, "sh", "-c", hide, empty, os.path.realpath(path), BIN / "harvester")


def test_a_program_from_the_users_bin_moves_with_its_own_library_and_one_of_the_systems(lab, home):
    system_library = subprocess.check_output(["cc", "-print-file-name=libgomp.so.1"], text=True).strip()
    compile_c("int answer(void) { return 42; }", home / "lib/libanswer.so", "-shared", "-fPIC")
    source = """
        #include <omp.h>
        #include <stdio.h>
        #include <stdlib.h>
        int answer(void);
        int main(int count, char **words) {
            puts("waiting");
            fflush(stdout);
            if (count > 1 && system(words[1])) return 1;
            printf("%d %d\\n", answer(), omp_get_max_threads());
        }
    """
    flags = ("-fopenmp", f"-L{home}/lib", "-lanswer", f"-Wl,-rpath,{home}/lib")
    compile_c(source, home / "bin/solver", *flags)
    user = {"HOME": str(home), "PATH": f"{home}/bin:{lab.env['PATH']}"}
    lab.server("first", program=without(lab, system_library))

    for command in (["solver"], ["sh", "-c", "~/bin/solver"], ["sh", "-c", f"{home}/bin/solver"]):
        assert lab.admin.remote_run(*command, env=user).finish().out == "waiting\n42 1\n"
    assert move(lab, lab.admin.submit(home / "bin/solver", WAIT, env=user)) == "waiting\n42 1\n"
    assert os.listdir(lab.project) == []


def test_a_library_that_a_wrapper_puts_on_the_library_path_travels(lab, home):
    compile_c("int answer(void) { return 42; }", home / "lib/libanswer.so", "-shared", "-fPIC")
    compile_c(
        "int answer(void); int main() { return answer(); }", home / "bin/solver", f"-L{home}/lib", "-lanswer"
    )
    lab.server("only")
    for script in ("export LD_LIBRARY_PATH=~/lib; ~/bin/solver", "LD_LIBRARY_PATH=$HOME/lib ~/bin/solver"):
        lab.admin.remote_run("bash", "-euc", script, env={"HOME": str(home)}).finish(42)


def test_a_machine_that_lacks_a_system_program_leaves_the_job_to_another(lab):
    lab.write({"job.sh": "perl -e 'print 6 * 7'"})
    lab.server("bare", program=without(lab, shutil.which("perl")))
    submitted = lab.admin.remote_run("-d", "sh", "job.sh").finish()
    assert "takes perl from the desktop" in submitted.err
    lab.await_refusal(job := submitted.out.strip(), "bare", "it has no perl")
    lab.server("equipped")
    lab.await_job(job, "done")
    assert (lab.admin.do("logs", job), lab.route(job)) == ("42", [("equipped", "exit")])


def notebook(*cells):
    old = {"output_type": "stream", "name": "stdout", "text": "old"}
    common = {"cell_type": "code", "metadata": {}, "execution_count": 9, "outputs": [old]}
    kernel = {"name": "someone-elses", "display_name": "Theirs", "language": "python"}
    listed = [common | {"source": cell} for cell in cells]
    return json.dumps(
        {"cells": listed, "metadata": {"kernelspec": kernel}, "nbformat": 4, "nbformat_minor": 4}
    )


def outputs(lab):
    cells = json.loads(lab.read("work/analysis.ipynb"))["cells"]
    return [[each["output_type"] for each in cell["outputs"]] for cell in cells]


def test_a_notebook_comes_back_executed_after_a_move_and_after_a_failing_cell(lab):
    make_venv(lab, venv := lab.root / "venv").offer(SYSTEMS / "notebook-wheels")
    active = {"VIRTUAL_ENV": str(venv)}
    waiting = f"import os\nprint('waiting', flush=True)\nos.system({WAIT!r});"
    cells = ("%env A=1\nimport alpha\nx = open('data').read()", waiting, "alpha.VERSION + x")
    lab.write({"work/data": "é", "work/analysis.ipynb": notebook(*cells).encode("utf-8-sig")})
    lab.server("first")
    assert move(lab, lab.admin.submit("work/analysis.ipynb", env=active)) == "env: A=1\nwaiting\n"
    assert outputs(lab) == [["stream"], ["stream"], ["execute_result"]]
    assert "2.0é" in lab.read("work/analysis.ipynb")

    lab.write({"work/analysis.ipynb": notebook("print(1)", "1 / 0", "print(3)")})
    assert "ZeroDivisionError" in lab.admin.remote_run("work/analysis.ipynb", env=active).finish(1).err
    assert outputs(lab) == [["stream"], ["error"], []]

    lab.write({"work/analysis.ipynb": notebook("# half an emoji: \ud83d", "1")})
    lab.admin.remote_run("work/analysis.ipynb", env=active).finish(1)
    assert outputs(lab) == [[], []] and sorted(os.listdir(lab.project / "work")) == ["analysis.ipynb", "data"]

    lab.write({"work/analysis.ipynb": "{"})
    assert "is not a notebook" in lab.admin.remote_run("work/analysis.ipynb", env=active).refusal()
