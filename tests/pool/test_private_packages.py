"""A job runs the submitter's very package, although the site's index has another of the same name.

The password of the submitter's private index stays on the submitter's machine.
"""

import hashlib
import sys

import pytest

from harness import programs
from harness.index import Index
from harness.lab import BIN

PASSWORD = "hunter2-for-the-index"
PROJECT = '[project]\nname = "trial"\nversion = "1"\ndependencies = ["alpha"]\n'
INLINE = '# /// script\n# dependencies = ["alpha"]\n# [[tool.uv.index]]\n# url = "URL"\n# ///'
SCRIPT = """
import pathlib
import alpha
print(alpha.VERSION)
for path in pathlib.Path().glob("*.*"):
    print(path.read_bytes().replace(b"\\0", b"").decode(errors="replace"))
"""


@pytest.fixture
def site(lab):
    site = Index(lab)
    site.wheel("alpha", "3.0", code="VERSION = 'namesake'")
    site.wheel("gamma", "1.0")
    lab.env["UV_DEFAULT_INDEX"] = site.url
    lab.write({"job.py": SCRIPT})
    return site


@pytest.fixture
def private(lab, site):
    private = Index(lab, "private", login=f"ada:{PASSWORD}")
    private.wheel("alpha", "3.0", requires=["gamma"], code="import gamma\nVERSION = 'private'")
    return private


def uv(lab, *words):
    lab.admin.start(BIN / "uv", "--quiet", *words).finish()


def install(lab, *words):
    """Makes a virtual environment with these packages, and returns the variables that activate it."""
    venv = lab.root / "venv"
    uv(lab, "venv", "--python", sys.executable, venv)
    uv(lab, "pip", "install", "--python", venv, *words)
    return {"VIRTUAL_ENV": str(venv)}


def assert_runs_the_private_package(lab, variables=None):
    lab.server("a")
    before = programs.files_in(lab.project)
    run = lab.enrol("ada").remote_run("job.py", env=variables or {}).finish()
    assert run.out.startswith("private\n"), run.err
    assert programs.files_in(lab.project) == before
    # The script prints its folder, so the logs show what has travelled, however chunks are stored.
    stored = (path for folder in ("homes", "logs") for path in (lab.root / folder).rglob("*"))
    assert not [path for path in stored if path.is_file() and PASSWORD.encode() in path.read_bytes()]


def full(*values, name):
    return pytest.param(*values, id=name, marks=pytest.mark.full)


@pytest.mark.parametrize(
    "files",
    [
        pytest.param(
            {"requirements.txt": "-r base.txt\n", "base.txt": "--extra-index-url URL\nalpha\n"}, id="extra"
        ),
        full(
            {"requirements.txt": "-i URL\n--extra-index-url URL\nalpha @ URL/alpha/WHEEL\ngamma @ SITE"},
            name="url",
        ),
        full(
            {"pyproject.toml": PROJECT + '[[tool.uv.index]]\nname = "own"\nurl = "URL"\n'}, name="pyproject"
        ),
        full({"pyproject.toml": PROJECT, "uv.toml": 'extra-index-url = ["URL"]\n'}, name="uv.toml"),
        full({"job.py": INLINE + SCRIPT}, name="inline"),
    ],
)
def test_an_index_that_the_project_names(lab, site, private, files):
    words = {
        "URL": private.url_with_login,
        "WHEEL": "alpha-3.0-py3-none-any.whl",
        "SITE": f"{site.url}/gamma/gamma-1.0-py3-none-any.whl",
    }
    for name, text in files.items():
        for word, value in words.items():
            text = text.replace(word, value)
        lab.write({name: text})
    assert_runs_the_private_package(lab)


@pytest.mark.full
def test_an_index_that_a_lock_file_was_made_from(lab, private):
    lab.write({"pyproject.toml": PROJECT + f'[[tool.uv.index]]\nurl = "{private.url_with_login}"\n'})
    uv(lab, "lock", "--python", sys.executable)
    assert_runs_the_private_package(lab)


@pytest.mark.full
@pytest.mark.parametrize("variable", ["PIP_EXTRA_INDEX_URL", "UV_EXTRA_INDEX_URL", "UV_DEFAULT_INDEX"])
def test_an_index_that_the_submitters_settings_name(lab, private, variable):
    private.wheel("gamma", "1.0")
    lab.write({"requirements.txt": "alpha\n"})
    assert_runs_the_private_package(lab, {variable: private.url_with_login})


@pytest.mark.parametrize(
    ("version", "files"),
    [
        pytest.param("3.0", {}, id="undeclared"),
        full("3.0", {"requirements.txt": "alpha"}, name="declared"),
        pytest.param("2.0", {"requirements.txt": "alpha"}, id="older"),
    ],
)
def test_an_index_that_only_a_command_named(lab, private, version, files):
    private.wheel("alpha", "2.0", requires=["gamma"], code="import gamma\nVERSION = 'private'")
    lab.write(files)
    active = install(lab, "--extra-index-url", private.url_with_login, f"alpha=={version}")
    assert_runs_the_private_package(lab, active)


@pytest.mark.full
def test_an_installed_package_gives_way_to_a_declaration_that_rules_it_out(lab, private):
    private.wheel("alpha", "2.0", code="VERSION = 'private'")
    active = install(lab, "--extra-index-url", private.url_with_login, "alpha==2.0")
    lab.write({"requirements.txt": "alpha>2"})
    lab.server("a")
    assert lab.admin.remote_run("job.py", env=active).finish().out.startswith("namesake\n")


@pytest.mark.full
def test_an_agent_whose_own_index_has_a_namesake_never_runs_that(lab, site):
    other = Index(lab, "other")
    other.wheel("alpha", "3.0", code="VERSION = 'another'")
    variables = install(lab, "alpha")
    before_it_is_known = lab.admin.submit("job.py", env=variables)
    lab.server("a", "--package-index", other.url)
    reason = lab.await_job(before_it_is_known, "failed").reason
    assert "alpha==3.0 on this machine's package index is not the package that you have" in reason
    assert lab.admin.remote_run("job.py", env=variables).finish().out.startswith("namesake\n")


def test_a_refusal_does_not_show_the_password(lab, private):
    wrong = private.url_with_login.replace("ada", "eve")
    for lines in (
        f"-i {wrong}\nbeta",
        f"alpha @ {wrong}/alpha/alpha-3.0-py3-none-any.whl",
        f"--nonsense {wrong}",
    ):
        lab.write({"requirements.txt": lines})
        refusal = lab.admin.remote_run("job.py").finish(125).err
        assert "cannot be had" in refusal and PASSWORD not in refusal


def test_a_namesake_of_a_package_that_was_locked_by_hash_is_refused(lab, site, private):
    digest = hashlib.sha256(next(private.folder.glob("alpha/*.whl")).read_bytes()).hexdigest()
    requirement = f"alpha==3.0 \\\n    --hash=sha256:{digest}\n"
    lab.write({"requirements.txt": requirement})
    assert "is not the package that was locked" in lab.admin.remote_run("job.py").refusal()
    lab.write(
        {"requirements.txt": f"--extra-index-url {private.url_with_login}\r\n{requirement}".encode("utf-16")}
    )
    assert_runs_the_private_package(lab)
