"""The product works away from its checkout, with only its base dependencies."""

import shutil
import subprocess
import sys

import pytest

from harness.lab import BIN
from harness.screen import Screen
from harness.systems import CHECKOUT, OFFLINE

SOURCES = ("harvester", "agent", "checkpoint", "coordinator", "simulator", "tray")


def call(*argv, cwd=None):
    subprocess.run(argv, cwd=cwd, check=True)


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.full)])
def test_an_installed_copy_runs_a_job(bare_lab, source):
    copy, venv = bare_lab.root / "copy", bare_lab.root / "venv"
    for folder in SOURCES:
        shutil.copytree(CHECKOUT / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(CHECKOUT / file, copy)
    if source == "wheel":
        call(BIN / "uv", "build", *OFFLINE, "--python", sys.executable, cwd=copy)
        (specifier,) = copy.glob("dist/*.whl")
    else:
        identity = ("-c", "user.name=test", "-c", "user.email=test@localhost")
        for words in (("init", "-q"), ("add", "."), (*identity, "commit", "-qm", "All")):
            call("git", *words, cwd=copy)
        specifier = f"idle-harvester @ git+{copy.as_uri()}"
    call(BIN / "uv", "venv", "--quiet", "--python", sys.executable, venv)
    call(BIN / "uv", "pip", "install", *OFFLINE, "--python", venv / "bin/python", specifier)
    shutil.rmtree(copy)
    shutil.copy(CHECKOUT / "examples/primes.py", bare_lab.project)

    run = bare_lab.admin.start(
        venv / "bin/remote-run", "primes.py", "1000000", env={"VIRTUAL_ENV": str(venv)}
    )

    assert run.finish().out.split() == ["78,498", "primes", "below", "1,000,000"]
    assert bare_lab.read("primes.csv") == "below,primes\n1000000,78498\n"


def test_a_job_that_imports_harvester_loads_no_library():
    script = "import sys; before = set(sys.modules); import harvester; print(*set(sys.modules) - before)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    packages = {name.partition(".")[0] for name in loaded.split()}
    assert packages - sys.stdlib_module_names == {"harvester", "harvester_checkpoint"}


@pytest.mark.full
@pytest.mark.parametrize("with_display", [False, True])
def test_the_demo(bare_lab, with_display):
    env = {}
    if with_display:
        bare_lab.cleanup.callback((screen := Screen()).close)
        env["DISPLAY"] = screen.name
    demo = bare_lab.admin.start(sys.executable, CHECKOUT / "scripts/demo.py", env=env)
    assert demo.process.wait(200) == 0, demo.err
    assert ("presses Shift" in demo.out) is with_display and "agrees with the published counts" in demo.out
