"""Whatever an agent cannot fetch travels through the pool, and is installed there like any other package."""

import hashlib
import os
import re
import shutil
import subprocess
import sys

import pytest

from harness.index import Index
from harness.lab import BIN
from harness.waiting import until
from harvester.protocol import messages

NOWHERE = "http://127.0.0.1:9"
WITH_EVERY_KIND_OF_FILE = {
    "alpha-1.0.dist-info/entry_points.txt": "[console_scripts]\nalpha = alpha:main\n",
    "alpha-1.0.data/scripts/alpha-tool": "#!python\nimport alpha; print('tool', alpha.VERSION)\n",
    "alpha-1.0.data/data/share/alpha/table.txt": "data",
    "alpha_hook.pth": "import os; os.environ['HOOKED'] = 'hook'\n",
}
USES_EVERY_KIND_OF_FILE = """
import os, subprocess, sys
subprocess.run("alpha && alpha-tool", shell=True, check=True)
print(open(f"{sys.prefix}/share/alpha/table.txt").read(), os.environ["HOOKED"])
"""
SHOWS_VERSIONS = """
import importlib.util
for name in ("alpha", "beta", "gamma", "near"):
    if importlib.util.find_spec(name):
        print(name, importlib.import_module(name).VERSION)
"""
PROJECT = """
[project]
name = "near"
version = "1"
dependencies = ["alpha"]
optional-dependencies = {plot = ["beta"]}
"""


@pytest.fixture
def index(lab):
    index = Index(lab)
    lab.env["UV_DEFAULT_INDEX"] = index.url
    index.wheel("alpha", "1.0", code="def main(): print('command')", more=WITH_EVERY_KIND_OF_FILE)
    return index


def install(lab, *words):
    """Makes a virtual environment with these packages, and returns the variables that activate it."""
    venv = lab.root / "venv"
    lab.admin.start(BIN / "uv", "--quiet", "venv", "--python", sys.executable, venv).finish()
    lab.admin.start(BIN / "uv", "--quiet", "pip", "install", "--python", venv, *words).finish()
    return {"VIRTUAL_ENV": str(venv)}


def system_python(lab):
    (lab.root / "bin").mkdir()
    (lab.root / "bin/python3").symlink_to(sys._base_executable)
    return {"PATH": str(lab.root / "bin")}


def as_notepad_saves(text):
    return text.replace("\n", "\r\n").encode("utf-8-sig")


def test_a_desktop_without_its_index_gets_the_wheels_through_the_pool_and_installs_them(lab, index):
    lab.write({"job.py": USES_EVERY_KIND_OF_FILE})
    active = install(lab, "alpha")
    lab.server("offline", "--package-index", NOWHERE)
    run = lab.admin.remote_run("job.py", env=active).finish()
    assert run.out == "command\ntool 1.0\ndata hook\n" and "sent with the job" in run.err


@pytest.mark.full
def test_doctor_and_the_pool_follow_whether_the_index_answers(lab, index):
    index.source("delta", "1.0", "open('delta.py', 'w').write('print(\"built\")')")
    lab.write(
        {"requirements.txt": "alpha==1.0\ndelta==1.0", "job.py": "import delta" + USES_EVERY_KIND_OF_FILE}
    )
    agent = lab.server("a")

    def unreachable():
        return lab.admin.ask(messages.AskSources(), messages.Sources).sources[0].unreachable

    assert "python" not in unreachable() and "package index" not in agent.do("doctor")
    index.denied.add("/pip/")
    doctor = agent.harvester("doctor").finish().out
    assert "warn  index" in doctor and "cannot reach its package index" in doctor and "403" in doctor
    until(lambda: "python" in unreachable(), "the pool to learn of it")

    agent.do("pause")
    job = lab.admin.submit("job.py")
    index.denied.update(("/alpha/", "/delta/", "/setuptools/"))
    agent.do("resume")
    lab.await_job(job, "done")
    assert set(lab.admin.do("logs", job).split()) == {"built", "command", "tool", "1.0", "data", "hook"}
    lab.admin.remote_run("job.py").finish()
    assert len(os.listdir(agent.folder.path / "agent/cache/environments")) == 1

    index.denied.clear()
    agent.harvester("doctor").finish()
    until(lambda: "python" not in unreachable(), "the pool to learn of it")


@pytest.mark.full
def test_a_lab_in_which_no_machine_reaches_an_index(lab, index):
    index.wheel("beta", "1.0", requires=["alpha", "colorama; os_name == 'nt'"])
    active = install(lab, "beta")
    lab.env["UV_DEFAULT_INDEX"] = NOWHERE
    lab.write({"requirements.txt": "beta", "job.py": USES_EVERY_KIND_OF_FILE})
    job = lab.admin.submit("job.py", env=active)
    lab.server("offline")
    lab.await_job(job, "done")


@pytest.mark.full
def test_a_lock_file_is_enough_when_only_the_submitter_cannot_reach_the_index(lab, index):
    sha256 = hashlib.sha256(next(index.folder.glob("alpha/*.whl")).read_bytes()).hexdigest()
    wheel = f'{{url = "{NOWHERE}/alpha-1.0-py3-none-any.whl", hashes = {{sha256 = "{sha256}"}}}}'
    lock = f'lock-version = "1.0"\n[[packages]]\nname = "alpha"\nversion = "1.0"\nwheels = [{wheel}]\n'
    lab.write({"pylock.toml": lock, "job.py": SHOWS_VERSIONS})
    job = lab.admin.submit("job.py", env={"UV_DEFAULT_INDEX": NOWHERE})
    lab.server("a")
    lab.await_job(job, "done")
    assert lab.admin.do("logs", job) == "alpha 1.0\n"


@pytest.mark.full
@pytest.mark.parametrize("how", ["declared", "locked", "installed", "installed and listed"])
def test_a_large_local_version_from_an_index_whose_files_lie_on_another_host(lab, index, how):
    index.wheel("torch", "2.0", requires=["nvidia-cublas"], code="VERSION = 'cuda'")
    pytorch, files = Index(lab, "pytorch"), Index(lab, "files")
    platform = f"cp3{sys.version_info.minor}-none-linux_{os.uname().machine}"
    weights = {"torch/weights": os.urandom(1 << 20) * 60}
    wheel = files.wheel("torch", "2.0+cpu", requires=["alpha"], tag=platform, more=weights)
    (pytorch.folder / "torch").mkdir()
    link = f"{files.url}/torch/{wheel.name.replace('+', '%2B')}"
    (pytorch.folder / "torch/index.html").write_text(f'<a href="{link}">{wheel.name}</a>')
    lab.write({"job.py": "import torch, alpha; print(torch.VERSION, torch.__file__.split('/')[-3])"})
    active = install(lab, "--extra-index-url", pytorch.url, "torch==2.0+cpu") if "installed" in how else {}
    if how == "declared":
        lab.write({"requirements.txt": f"--extra-index-url {pytorch.url}\ntorch==2.0+cpu"})
    elif how == "installed and listed":
        lab.write({"requirements.txt": "torch"})
    elif how == "locked":
        project = '[project]\nname = "trial"\nversion = "1"\ndependencies = ["torch"]\n'
        source = f'[[tool.uv.index]]\nname = "cpu"\nurl = "{pytorch.url}"\nexplicit = true\n'
        lab.write({"pyproject.toml": f'{project}[tool.uv.sources]\ntorch = {{index = "cpu"}}\n{source}'})
        lab.admin.start(BIN / "uv", "--quiet", "lock", "--python", sys.executable).finish()

    job = lab.admin.submit("job.py", env=active)
    files.requests.clear()
    lab.server("a")
    lab.await_job(job, "done")
    assert lab.admin.do("logs", job) == "2.0+cpu site-packages\n" and not files.requests


@pytest.mark.full
def test_an_agent_builds_a_source_package_from_an_index_that_needs_a_login(lab):
    index = Index(lab, login="desk:secret")
    index.source("delta", "1.0", "open('delta.py', 'w').write('print(\"built\")')")
    lab.env["UV_DEFAULT_INDEX"] = index.url_with_login
    lab.write({"requirements.txt": "delta", "job.py": "import delta"})
    lab.server("a")
    run = lab.admin.remote_run("job.py").finish()
    assert run.out == "built\n" and "sent with the job" not in run.err


@pytest.mark.full
def test_pips_index_and_certificate_serve_where_uvs_settings_name_none(lab):
    index = Index(lab, is_secure=True)
    index.wheel("alpha", "1.0")
    index.source("delta", "1.0", "open('delta.py', 'w').write('print(\"built\")')")
    del lab.env["UV_DEFAULT_INDEX"]
    settings = f"[global]\r\nindex-url = {index.url}\r\ncert = {index.certificate}\r\n".encode("utf-8-sig")
    lab.write({"../config/pip/pip.conf": settings, "../config/uv/uv.toml": 'link-mode = "copy"'})
    lab.env |= {"XDG_CONFIG_HOME": str(lab.root / "config"), "PIP_CERT": "", "PIP_EXTRA_INDEX_URL": ""}
    lab.write({"uv.toml": "compile-bytecode = false", "requirements.txt": "alpha\ndelta"})
    lab.write({"job.py": "import alpha, delta"})
    lab.server("a")
    run = lab.admin.remote_run("job.py").finish()
    assert run.out == "built\n" and "sent with the job" not in run.err


@pytest.mark.full
@pytest.mark.parametrize("is_installed", [False, True])
def test_an_editable_package_from_a_repository(lab, index, is_installed):
    setup = "from setuptools import setup; setup(name='tool', version='1', install_requires=['alpha'])"
    lab.write({"../repository/setup.py": setup, "../repository/tool.py": "print('committed')"})
    repository = lab.root / "repository"
    for words in ("init -q", "add .", "-c user.name=Ada -c user.email=ada@example.org commit -qm First"):
        subprocess.run(["git", *words.split()], cwd=repository, check=True)
    lab.write({"requirements.txt": "-r base/all.txt", "job.py": "import tool, alpha"})
    lab.write({"base/all.txt": f"-e git+{repository.as_uri()}#egg=tool\r\n".encode("utf-16")})
    if is_installed:
        venv = lab.project / ".venv"
        lab.admin.start(BIN / "uv", "--quiet", "venv", "--python", sys.executable, venv).finish()
        shutil.move(repository, clone := venv / "src/tool")
        lab.admin.start(BIN / "uv", "--quiet", "pip", "install", "--python", venv, "-e", clone).finish()
        (clone / "tool.py").write_text("print('edited')")
    lab.server("a")
    assert lab.admin.remote_run("echo", "hi").finish().out == "hi\n"
    assert lab.admin.remote_run("job.py").finish().out == ("edited\n" if is_installed else "committed\n")


@pytest.mark.full
def test_a_project_that_has_only_setup_py_and_an_extra(lab, index):
    index.wheel("beta", "1.0")
    needs = "install_requires=['alpha'], extras_require={'plot': ['beta']}"
    setup = f"from setuptools import setup\r\nsetup(name='near', package_dir={{'': 'src'}}, {needs})\r\n"
    lab.write({"setup.py": setup.encode("utf-8-sig"), "src/near/__init__.py": "import alpha"})
    lab.write({"job.py": "import near, importlib.util as u; print(bool(u.find_spec('beta')))"})
    lab.server("a")
    assert lab.admin.remote_run("job.py").finish().out == "False\n"
    assert lab.admin.remote_run("--extra", "plot", "job.py").finish().out == "True\n"
    assert "plto" in lab.admin.remote_run("--extra", "plto", "job.py").refusal()


@pytest.mark.full
def test_a_wheel_that_is_not_what_was_pinned_is_refused(lab, index):
    active = install(lab, shutil.move(index.wheel("beta", "1.0"), lab.root))
    lab.write({"job.py": "import beta"})
    lab.admin.submit("job.py", env=active)
    (description,) = lab.admin.folder.path.glob("packages/wheels/*/wheel.json")
    wheel = next(description.parent.glob("*.whl"))
    wheel.write_bytes(wheel.read_bytes().replace(b"VERSION = '1.0'", b"VERSION = '6.6'"))
    lab.admin.do("cancel", "last")
    lab.server("a")
    assert "is not the file that was pinned" in lab.admin.remote_run("job.py", env=active).finish(125).err


@pytest.mark.full
def test_a_project_is_compiled_whenever_its_c_source_has_changed(lab, index):
    module = """
        #include <Python.h>
        static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "fast", "%s"};
        PyMODINIT_FUNC PyInit_fast(void) { return PyModule_Create(&definition); }
    """
    setup = "from setuptools import *\nsetup(name='near', ext_modules=[Extension('fast', ['fast.c'])])"
    lab.write({"setup.py": setup, "job.py": "import fast; print(fast.__doc__)"})
    lab.server("a")
    for text in ("old", "new"):
        lab.write({"fast.c": module % text})
        for _ in range(2):  # The second answer is remembered.
            assert lab.admin.remote_run("job.py").finish().out == f"{text}\n"
    assert not list(lab.project.glob("*.egg-info"))


@pytest.mark.full
@pytest.mark.parametrize("is_locked", [False, True])
def test_an_extra_of_a_pyproject_that_notepad_saved(lab, index, is_locked):
    index.wheel("beta", "1.0")
    lab.write({"pyproject.toml": as_notepad_saves(PROJECT), "job.py": SHOWS_VERSIONS})
    if is_locked:
        lab.admin.start(BIN / "uv", "--quiet", "lock", "--python", sys.executable).finish()
        lab.write({"uv.lock": as_notepad_saves(lab.read("uv.lock"))})
    lab.server("a")
    assert lab.admin.remote_run("job.py").finish().out == "alpha 1.0\n"
    assert lab.admin.remote_run("--extra", "plot", "job.py").finish().out == "alpha 1.0\nbeta 1.0\n"
    assert lab.admin.remote_run("uv", "run", "--extra", "plot", "job.py").finish().out.count("1.0") == 2
    assert "it has only plot" in lab.admin.remote_run("--extra", "plto", "job.py").refusal()


@pytest.mark.full
def test_an_installed_extra_and_the_editable_project_travel_though_neither_is_declared(lab, index):
    index.wheel("beta", "1.0")
    lab.write({"pyproject.toml": PROJECT, "src/near/__init__.py": "VERSION = 'old'"})
    active = install(lab, "-e", ".[plot]")
    index.wheel("beta", "2.0")
    lab.write({"src/near/__init__.py": "VERSION = 'edited'", "job.py": SHOWS_VERSIONS})
    lab.server("a")
    assert lab.admin.remote_run("job.py", env=active).finish().out == "alpha 1.0\nbeta 1.0\nnear edited\n"


@pytest.mark.full
def test_uv_run_with_adds_packages_and_their_extras_and_replaces_a_version(lab, index):
    index.wheel("beta", "1.0", requires=["gamma; extra == 'all'"], extras=["all"])
    index.wheel("gamma", "1.0")
    lab.write({"job.py": SHOWS_VERSIONS})
    lab.server("a")
    run = lab.admin.remote_run("uv", "run", "--with", "alpha", "alpha", env=system_python(lab))
    assert run.finish().out == "command\n"

    lab.write({"requirements.txt": "beta"})
    assert "gamma" in lab.admin.remote_run("uv", "run", "--with", "beta[all]", "job.py").finish().out
    (lab.project / "requirements.txt").unlink()

    active = install(lab, "alpha", "beta")
    index.wheel("alpha", "2.0")
    index.wheel("beta", "2.0")
    run = lab.admin.remote_run("uv", "run", "--with", "alpha>1,<3,beta[all]", "job.py", env=active)
    assert run.finish().out == "alpha 2.0\nbeta 1.0\ngamma 1.0\n"
    assert "delta" in lab.admin.remote_run("uv", "run", "--with", "delta", "job.py", env=active).refusal()


@pytest.mark.full
def test_pdms_lock_file_gives_its_default_groups_and_the_extras_that_are_asked_for(lab, index):
    lock = 'lock-version = "1.0"\ncreated-by = "pdm"\nextras = ["plot"]\n'
    lock += 'dependency-groups = ["default", "dev"]\ndefault-groups = ["default"]\n'
    markers = {
        "alpha": "'default' in dependency_groups and os_name == 'posix'",
        "beta": "'plot' in extras",
        "gamma": "'dev' in dependency_groups",
    }
    for name, marker in markers.items():
        wheel = index.wheel(name, "1.0")
        sha256 = hashlib.sha256(wheel.read_bytes()).hexdigest()
        lock += f'[[packages]]\nname = "{name}"\nversion = "1.0"\nmarker = "{marker}"\n'
        lock += f'wheels = [{{url = "{index.url}/{name}/{wheel.name}", hashes = {{sha256 = "{sha256}"}}}}]\n'
    lab.write({"pylock.toml": as_notepad_saves(lock), "pyproject.toml": PROJECT, "job.py": SHOWS_VERSIONS})
    lab.server("a")
    assert lab.admin.remote_run("job.py").finish().out == "alpha 1.0\n"
    assert lab.admin.remote_run("--extra", "plot", "job.py").finish().out == "alpha 1.0\nbeta 1.0\n"


@pytest.mark.full
def test_a_venvs_own_pip_and_setuptools_are_left_out_unless_something_needs_them(lab, index):
    tools = [shutil.move(index.wheel(name, "0.1"), lab.root) for name in ("pip", "setuptools")]
    index.wheel("binding", "1.0", code="import setuptools")  # Harvester requires cffi, which does this.
    active = install(lab, "alpha", index.wheel("idle_harvester", "1.0", requires=["binding"]), *tools)
    lab.write({"job.py": SHOWS_VERSIONS.replace('"near"', '"pip", "setuptools"')})
    lab.server("a")
    assert lab.admin.remote_run("job.py", env=active).finish().out == "alpha 1.0\n"

    assert lab.admin.remote_run("python", "-c", "import binding", env=active).code == 0

    index.wheel("beta", "1.0", code="import setuptools")
    lab.admin.start(BIN / "uv", "--quiet", "pip", "install", "beta", env=active).finish()
    run = lab.admin.remote_run("job.py", env=active).finish()
    assert run.out == "alpha 1.0\nbeta 1.0\nsetuptools 0.1\n" and "setuptools" not in run.err


@pytest.mark.full
def test_an_unchanged_environment_is_not_pinned_again_but_an_edited_file_is_noticed(lab, index):
    def imported_by(*command, env):
        run = lab.admin.remote_run("-d", *command, env=env | {"PYTHONPROFILEIMPORTTIME": "1"}).finish()
        return set(re.findall(r"harvester\.client\.dependencies\.(\w+)", run.err))

    assert not imported_by("true", env={}) & {"python_packages", "remembered", "choosing", "pinning"}
    active = install(lab, "--link-mode", "copy", "alpha")
    lab.write({"job.py": SHOWS_VERSIONS})
    lab.server("a")
    assert "pinning" in imported_by("job.py", env=active)
    assert "pinning" not in imported_by("job.py", env=active)

    (module,) = lab.root.glob("venv/lib/*/site-packages/alpha/__init__.py")
    module.write_text(module.read_text().replace("1.0", "6.6"))
    assert lab.admin.remote_run("job.py", env=active).finish().out == "alpha 6.6\n"
