"""Jobs bring their packages. Every install here is real, from an index on loopback."""

import os
import shutil
import subprocess
import sys

import psutil
import pytest

from harness import programs
from harness.index import Index
from harness.lab import BIN
from harness.waiting import until

REPORT = """
import importlib
for name in ("alpha", "beta", "gamma"):
    try:
        print(name, importlib.import_module(name).VERSION)
    except ImportError:
        pass
"""
PROJECT = '[project]\nname = "trial"\nversion = "1"\ndependencies = [{}]\n'


@pytest.fixture
def index(lab):
    index = Index(lab)
    lab.env["UV_DEFAULT_INDEX"] = index.url
    for version in ("1.0", "2.0", "3.0"):
        index.wheel("alpha", version)
    index.wheel("beta", "1.0", requires=["gamma"])
    index.wheel("gamma", "1.0")
    lab.write({"job.py": REPORT})
    return index


def uv(lab, *words):
    lab.admin.start(BIN / "uv", "--quiet", *words).finish()


def virtual_environment(lab, *packages):
    uv(lab, "venv", "--python", sys.executable, venv := lab.root / "venv")
    uv(lab, "pip", "install", "--python", venv, *packages)
    return {"VIRTUAL_ENV": str(venv)}


def built(agent):
    return os.listdir(agent.folder.path / "agent/cache/environments")


@pytest.mark.full
def test_scikit_learn_runs_with_no_flag_where_it_is_not_installed_and_resumes_elsewhere(lab, index):
    script = """
        import numpy, harvester
        from sklearn.linear_model import SGDRegressor
        from gate import gate
        from model.data import load
        x, y = load("data/points.csv")
        state = harvester.state(epoch=0, model=SGDRegressor(random_state=0))
        while state.epoch < 20:
            if state.epoch == 10:
                gate(harvester.safepoint)
            print("epoch", state.epoch, state.model.partial_fit(x, y).coef_)
            state.epoch += 1
        numpy.save("weights.npy", state.model.coef_)
    """
    loader = (
        "import numpy\ndef load(path):\n    rows = numpy.loadtxt(path)\n    return rows[:, :1], rows[:, 1]"
    )
    programs.install(lab, script)
    lab.write({"model/__init__.py": "", "model/data.py": loader, "data/points.csv": "1 2\n2 4.1\n3 5.9\n"})
    active = virtual_environment(lab, "numpy", "scikit-learn")
    first = lab.server("first")
    assert lab.admin.remote_run("--python", sys.executable, "python", "-c", "import sklearn").code == 1
    job = lab.admin.submit("--env", "HOLD_ON=first", "job.py", env=active)
    lab.await_output(job, "epoch 9")
    lab.server("second")
    first.do("pause")

    _, output, files = programs.outcome(lab, job)
    runtime = {"PYTHONPATH": str(first.folder.path / "agent/runtime/importable")}
    plain = lab.admin.start(lab.root / "venv/bin/python", "-B", "job.py", env=runtime).finish()
    assert (output, files) == (plain.out, programs.files_in(lab.project))
    assert lab.route(job) == [("first", "owner"), ("second", "exit")]


@pytest.mark.full
def test_the_sources_are_taken_in_order(lab, index):
    lab.server("a")
    active = virtual_environment(lab, "alpha==1.0", "gamma")

    def versions(*command):
        return lab.admin.remote_run(*command or ["job.py"], env=active).finish().out.split()

    assert versions() == versions("sh", "-c", "python job.py") == ["alpha", "1.0", "gamma", "1.0"]
    lab.write({"pyproject.toml": "[tool.ruff]\n", "requirements.txt": "alpha\n"})
    assert versions() == versions("sh", "-c", "python job.py") == ["alpha", "1.0", "gamma", "1.0"]
    lab.write({"pyproject.toml": PROJECT.format('"alpha>1,<3"')})
    assert versions() == ["alpha", "2.0", "gamma", "1.0"]
    uv(lab, "lock", "--python", sys.executable)
    index.wheel("alpha", "2.5")
    assert versions() == ["alpha", "2.0", "gamma", "1.0"]
    lab.write({"job.py": '# /// script\n# dependencies = ["beta"]\n# ///\n' + REPORT})
    assert versions() == ["beta", "1.0", "gamma", "1.0"]
    assert versions("--python", sys.executable, "job.py") == []


@pytest.mark.parametrize(
    "files",
    [
        {
            "poetry.lock": '[[package]]\nname = "alpha"\nversion = "2.0"\n',
            "pyproject.toml": PROJECT.format('"alpha"'),
        },
        pytest.param(
            {"Pipfile.lock": '{"default": {"alpha": {"version": "==2.0"}}}'}, marks=pytest.mark.full
        ),
        {"requirements.txt": b"\xef\xbb\xbf# caf\xc3\xa9\r\nalpha==2.0\r\nbeta; os_name == 'nt'\r\n"},
        pytest.param({"requirements.txt": "alpha==2.0\r\n".encode("utf-16")}, marks=pytest.mark.full),
        {
            "job.py": b"\xef\xbb\xbf# /// script\r\n# dependencies = ['alpha==2.0']\r\n# ///\r\n"
            + REPORT.encode()
        },
    ],
    ids=["poetry", "pipenv", "notepad", "powershell", "inline"],
)
def test_declarations_work_as_they_are_saved_in_a_folder_with_spaces_and_accents(lab, index, files):
    lab.project = lab.project.rename(lab.root / "thèse de Zoë")
    lab.write(files)
    lab.server("a")
    assert lab.admin.remote_run("job.py").finish().out == "alpha 2.0\n"


@pytest.mark.full
def test_the_project_is_found_from_a_subfolder_and_an_interpreter_may_be_named(lab, index):
    lab.server("a")
    virtual_environment(lab, "gamma")
    named = lab.admin.remote_run("../venv/bin/python", "-u", "job.py").finish()
    assert named.out == "gamma 1.0\n" and "with 1 package, as in ../venv/bin/python" in named.err
    lab.write({".git/HEAD": "", "requirements.txt": "alpha==2.0", "scripts/job.py": REPORT})
    assert lab.admin.remote_run("job.py", cwd=lab.project / "scripts").finish().out == "alpha 2.0\n"


def test_of_a_system_python_only_what_the_code_imports_travels(lab, index):
    system = {"PYTHONUSERBASE": str(lab.root / "user"), "PATH": str(lab.root / "bin")}
    site = lab.root / f"user/lib/python3.{sys.version_info.minor}/site-packages"
    uv(lab, "pip", "install", "--python", sys.executable, "--target", site, "alpha", "beta")
    (lab.root / "bin").mkdir()
    (lab.root / "bin/python3").symlink_to(sys._base_executable)
    lab.write(
        {"job.py": "import helper\nexec(open('report').read())", "helper.py": "import beta", "report": REPORT}
    )
    lab.server("a")
    assert lab.admin.remote_run("job.py", env=system).finish().out == "beta 1.0\ngamma 1.0\n"


@pytest.mark.full
@pytest.mark.parametrize("declared", [False, pytest.param(True, marks=pytest.mark.full)])
def test_editable_and_local_packages_travel_as_files(lab, index, declared):
    wheel = shutil.move(index.wheel("gamma", "9.0"), lab.root)
    scripts = '[project.scripts]\nfar = "far:main"\n'
    lab.write({"../far/pyproject.toml": PROJECT.format('"alpha"').replace("trial", "far") + scripts})
    lab.write({"../far/far/__init__.py": "def main(): print('old')", "src/near/__init__.py": ""})
    lab.write({"setup.py": "from setuptools import setup; setup(name='near', package_dir={'': 'src'})"})
    wanted = ("-e", "../far", "-e", ".", wheel)
    active = {} if declared else virtual_environment(lab, *wanted)
    if declared:
        lab.write({"requirements.txt": f"-e ../far\n-e .\n{wheel}\n"})
    lab.write({"../far/far/__init__.py": "def main(): print('new')"})
    lab.write({"job.py": REPORT + "import near, os; print(os.path.relpath(near.__file__)); os.system('far')"})
    job = lab.admin.submit("job.py", env=active)
    shutil.rmtree(lab.root / "far")
    lab.server("a")
    assert programs.outcome(lab, job)[:2] == (0, "alpha 3.0\ngamma 9.0\nsrc/near/__init__.py\nnew\n")


def test_a_projects_own_index_and_pythonpath_are_honoured(lab, index):
    (lab.project / "vendor").mkdir()
    shutil.move(index.wheel("gamma", "9.0"), lab.project / "vendor")
    lab.write({"requirements.txt": "--find-links vendor\ngamma\n", "../lib/beta.py": "VERSION = 'loose'"})
    lab.write({"job.py": "import beta\n" + REPORT})
    lab.server("a")
    run = lab.admin.remote_run("job.py", env={"PYTHONPATH": str(lab.root / "lib")})
    assert run.finish().out == "beta loose\ngamma 9.0\n"


def test_a_lock_file_that_is_stale_or_that_cannot_be_followed_is_refused(lab, index):
    lab.write({"pyproject.toml": PROJECT.format('"alpha"')})
    uv(lab, "lock", "--python", sys.executable)
    lab.write({"pyproject.toml": PROJECT.format('"alpha", "beta"')})
    assert "does not have beta" in lab.admin.remote_run("job.py").refusal()
    (lab.project / "uv.lock").unlink()
    lab.write({"Pipfile.lock": '{"default": {"alpha": {"git": "file:///nowhere"}}}'})
    assert "takes alpha from a source of its own" in lab.admin.remote_run("job.py").refusal()


def test_a_machine_that_its_index_shuts_out_does_not_fail_the_job(lab, index):
    lab.write({"requirements.txt": "alpha"})
    job = lab.admin.submit("job.py")
    lab.server("a", "--package-index", f"{index.url}/forbidden")
    lab.await_refusal(job, "a", "403 Forbidden")


def test_versions_are_pinned_at_submission_and_built_once(lab, index):
    lab.write({"requirements.txt": "alpha"})
    jobs = [lab.admin.submit("job.py") for _ in range(3)]
    index.wheel("alpha", "4.0")
    index.requests.clear()
    lab.env["UV_DEFAULT_INDEX"] = "http://127.0.0.1:9"
    agent = lab.enrol("a", "agent")
    (agent.folder.path / "config.toml").write_bytes(
        b'\xef\xbb\xbfpackage-index = "%s"\r\n' % index.url.encode()
    )
    lab.run_agent(agent, "--dedicated", "--cpus", "3")
    assert [programs.outcome(lab, job)[1] for job in jobs] == ["alpha 3.0\n"] * 3
    assert len(built(agent)) == 1 == index.requests.count("/alpha/")


def test_the_sites_pip_settings_choose_the_index(lab, index):
    del lab.env["UV_DEFAULT_INDEX"]
    lab.env |= {"PIP_INDEX_URL": index.url, "PIP_EXTRA_INDEX_URL": "", "XDG_CONFIG_HOME": str(lab.root)}
    lab.write({"requirements.txt": "alpha"})
    lab.server("a")
    assert lab.admin.remote_run("job.py").finish().out == "alpha 3.0\n"


@pytest.mark.full
def test_the_cache_keeps_to_its_size_and_spares_what_is_in_use(lab, index):
    agent = lab.server("a", "--cpus", "2", "--cache-size", "1K")
    programs.install(
        lab, "from gate import gate\nprint('ready')\ngate()\n" + REPORT, **{"requirements.txt": "gamma"}
    )
    held = lab.admin.submit("--env", "HOLD_ON=a", "job.py")
    lab.await_output(held, "ready")
    for version in ("1.0", "2.0", "3.0"):
        lab.write({"requirements.txt": f"alpha=={version}"})
        lab.admin.remote_run("job.py").finish()
    assert len(built(agent)) == 2
    lab.open_gate(agent)
    assert programs.outcome(lab, held)[:2] == (0, "ready\ngamma 1.0\n")


def test_a_build_runs_at_idle_priority_and_is_frozen_with_the_guests(lab, index):
    lab.write({"requirements.txt": "alpha"})
    job = lab.admin.submit("job.py")
    index.requests.clear()
    index.is_open.clear()
    agent = lab.server("a", "--save-after", "1h")
    until(lambda: "/alpha/" in index.requests)
    family = psutil.Process(agent.daemon.process.pid).children(recursive=True)
    (installer,) = (process for process in family if process.name() == "uv")

    agent.do("pause")
    until(lambda: installer.status() == psutil.STATUS_STOPPED)
    assert os.sched_getscheduler(installer.pid) == os.SCHED_IDLE
    index.is_open.set()
    agent.do("resume")

    assert programs.outcome(lab, job)[:2] == (0, "alpha 3.0\n") and index.requests.count("/alpha/") == 1


@pytest.mark.parametrize("has_relay", [True, pytest.param(False, marks=pytest.mark.full)])
def test_a_source_package_is_built_behind_a_guests_walls(lab, index, has_relay):
    secret = lab.root / "secret"
    secret.write_text("the owner's")
    setup = f"""
import os, socket
with socket.socket() as probe:
    reached = probe.connect_ex(("127.0.0.1", {index.url.rpartition(":")[2]})) == 0
seen = os.path.exists({str(secret)!r}), reached, len(socket.if_nameindex()) > 1
open("delta.py", "w").write(f"print({{seen}})")
"""
    index.source("delta", "1.0", setup)
    index.wheel("delta", "1.0", tag="py3-none-win_amd64")
    lab.write({"requirements.txt": "delta\nalpha", "job.py": "import delta, alpha"})
    lab.server("a", **({} if has_relay else {"program": lab.without_programs("slirp4netns")}))
    assert lab.admin.remote_run("job.py").finish().out == f"(False, False, {has_relay})\n"


@pytest.mark.full
def test_a_package_that_cannot_be_installed_fails_the_job_once_with_the_reason(lab, index):
    index.source("delta", "1.0", "raise SystemExit('it needs libfrobnicate')")
    for name in ("a", "b"):
        lab.server(name)
    lab.write({"requirements.txt": "delta"})
    run = lab.admin.remote_run("--retries", "3", "job.py").finish(125)
    assert "it needs libfrobnicate" in run.err and lab.job().state == "failed"
    assert sum("has ended" in agent.daemon.err for agent in lab.agents.values()) <= 1

    lab.write({"requirements.txt": "alpha==7"})
    assert "no version of alpha==7" in lab.admin.remote_run("job.py").refusal()


@pytest.mark.full
def test_a_machine_without_the_index_or_the_python_says_so_and_the_job_waits(lab, index):
    lab.write({"requirements.txt": "alpha"})
    job = lab.admin.submit("job.py")
    lab.server("offline", "--package-index", "http://127.0.0.1:9")
    lab.await_refusal(job, "offline", "127.0.0.1:9")
    lab.await_refusal(job, "offline", "submit the job again")
    lab.server("online", "--python-mirror", f"{index.url}/pythons")
    lab.await_job(job, "done")

    lab.write({"job.py": '# /// script\n# requires-python = "==3.19.*"\n# ///\n'})
    job = lab.admin.submit("--on", "online", "job.py")
    lab.await_refusal(job, "online", "has no Python 3.19")


@pytest.mark.full
def test_a_jobs_own_cloudpickle_and_dill_are_left_alone(lab, index):
    for name in ("cloudpickle", "dill"):
        index.wheel(name, "0.0.1")
    script = """
        import threading, cloudpickle, dill, harvester
        from gate import gate
        state = harvester.state(lock=threading.Lock(), moved=lambda: "no")
        print("ready")
        state.moved = state.moved if state.lock.locked() else (lambda word="yes": word)
        state.lock.acquire(False)
        gate(harvester.safepoint)
        import cloudpickle, dill
        print(cloudpickle.VERSION, dill.VERSION, state.moved())
    """
    programs.install(lab, script, **{"requirements.txt": "cloudpickle<1\ndill<0.1"})
    first = lab.server("first")
    job = lab.admin.submit(*programs.BY_FRAMES_OR_STATE, "--env", "HOLD_ON=first", "job.py")
    lab.await_output(job, "ready")
    lab.server("second")
    first.do("pause")
    assert programs.outcome(lab, job)[:2] == (0, "ready\nready\n0.0.1 0.0.1 yes\n")


def test_a_compiled_program_runs_only_on_its_own_platform(pool):
    subprocess.run(
        ["cc", "-xc", "-o", pool.project / "sim", "-"], input=b"int main() { return 4; }", check=True
    )
    assert pool.admin.remote_run("./sim").code == 4
    assert "write it as ./sim" in pool.admin.remote_run("sim").refusal()
    with open(pool.project / "sim", "r+b") as program:
        program.seek(18)
        program.write((243).to_bytes(2, "little"))
    assert "compiled for linux-riscv64" in pool.admin.remote_run("-d", "./sim").finish().err
    assert pool.job().state == "queued"


def test_a_private_pool_builds_an_environment_too(bare_lab):
    index = Index(bare_lab)
    index.wheel("alpha", "1.0")
    bare_lab.env["UV_DEFAULT_INDEX"] = index.url
    bare_lab.write({"requirements.txt": "alpha", "job.py": REPORT})
    assert bare_lab.admin.remote_run("job.py").finish().out == "alpha 1.0\n"
