"""Which conda environment a job gets, and what is read from each kind of file."""

import contextlib
import os
import site
import textwrap

import pytest

from harness.conda import SUBDIR, Server, pretend_installed
from harvester.client.commands.places import conda_prefix_named
from harvester.client.credentials import without_logins
from harvester.client.dependencies import conda, discover, pool_sources
from harvester.client.dependencies.conda import pip_packages
from harvester.client.dependencies.conda.contents import LockedWheel
from harvester.client.dependencies.declared import read
from harvester.client.input_files import InputSelection
from harvester.errors import HarvesterError
from harvester.host.package_sources import index_digest
from harvester.jobs.request import JobRequest
from harvester.membership.member import MemberFolder
from harvester.model import CONDA_CHANNELS, PackageSources
from harvester_agent.environments.conda import probe


class Desk:
    """A submitter with a project, and a mirror that has two versions of `tool`."""

    def __init__(self, root, cleanup):
        self.home = root
        self.project = root / "project"
        self.project.mkdir()
        self.mirror = Server(root / "mirror", cleanup)
        self.forge = f"{self.mirror.url}/conda-forge"
        channel = self.mirror.channel("conda-forge")
        self.old, self.new = (channel.package("tool", version) for version in ("1.10", "2.0"))
        self.url = f"{self.forge}/{SUBDIR}/{self.old['fn']}"

    def packages(self, *command):
        member = MemberFolder(self.home / "member")
        self.selection = InputSelection(self.project, member, command or ("true",), ())
        return discover.find(JobRequest(), self.selection, member).conda.packages

    def files(self, *command):
        return [package.file for package in self.packages(*command)]


@pytest.fixture
def desk(tmp_path, monkeypatch):
    with contextlib.ExitStack() as cleanup:
        desk = Desk(tmp_path, cleanup)
        for name in [name for name in os.environ if name.startswith(("CONDA", "MAMBA", "VIRTUAL_ENV"))]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("HOME", str(tmp_path))
        monkeypatch.setenv("CONDA_CHANNEL_ALIAS", desk.mirror.url)
        monkeypatch.setattr(pool_sources, "of_machines", tuple)
        monkeypatch.chdir(desk.project)
        yield desk


FILES = {
    "environment.yml": "name: trial  # größer\ndependencies:\n  - conda-forge::tool=1.10\n",
    "spec-file.txt": "# platform: {subdir}\n@EXPLICIT\n{url}#{md5}\n",
    "requirements.txt": "# $ conda create --name <env> --file <this file>\ntool=1.10=0\n",
    "conda-lock.yml": """\
        version: 1
        package:
        - name: tool
          version: 1.10
          manager: conda
          platform: {subdir}
          url: {url}
          hash:
            sha256: {sha256}
    """,
    "pixi.toml": """\
        [workspace]
        channels = ["conda-forge"]
        platforms = ["{subdir}"]
        [dependencies]
        tool = "1.10.*"
    """,
    "pixi.lock": """\
        version: 6
        environments:
          default:
            packages:
              {subdir}:
              - conda: {url}
        packages:
        - conda: {url}
          sha256: {sha256}
    """,
}


@pytest.mark.parametrize("name", FILES)
def test_each_file_is_read_as_windows_saves_it(desk, name):
    text = textwrap.dedent(FILES[name]).format_map(desk.old | {"url": desk.url})
    for encoding in ("utf-8-sig", "utf-16"):
        (desk.project / name).write_bytes(text.replace("\n", "\r\n").encode(encoding))
        assert [(each.file, each.sha256) for each in desk.packages()] == [
            (desk.old["fn"], desk.old["sha256"])
        ]


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("dependencies: [tool=3]", "environment.yml cannot be had: .*tool"),
        ("channels: [absent]\ndependencies: [tool]", "environment.yml cannot be had: .*absent"),
        ("dependencies:\n\t- tool", "environment.yml, line 2"),
        ("channels: [conda-forge]\ndependancies: [tool]", "lists no packages"),
        ("dependencies: tool", "environment.yml: Expected `array`"),
    ],
)
def test_a_file_that_cannot_be_met_is_refused_with_the_reason(desk, text, reason):
    (desk.project / "environment.yml").write_text(text)
    with pytest.raises(HarvesterError, match=reason):
        desk.packages()


def test_a_programs_own_environment_file_is_left_alone(desk):
    (desk.project / "environment.yml").write_text("- gravity: 9.81")
    assert conda.project_files(desk.project) == []


def test_an_active_environment_goes_before_a_file_unless_it_is_base(desk, monkeypatch, capfd):
    (desk.project / "environment.yml").write_text("dependencies: [tool]")
    for name, value in pretend_installed(desk.home / "work", desk.old).items():
        monkeypatch.setenv(name, value)
    assert desk.files() == [desk.old["fn"]]
    assert "not used for this job: environment.yml" in capfd.readouterr().err
    monkeypatch.setenv("CONDA_DEFAULT_ENV", "base")
    assert desk.files() == [desk.new["fn"]]


def test_a_change_to_the_active_environment_is_noticed(desk, monkeypatch):
    monkeypatch.setenv("CONDA_PREFIX", pretend_installed(desk.home / "work", desk.old)["CONDA_PREFIX"])
    assert desk.files() == [desk.old["fn"]]
    (desk.home / "work/conda-meta/tool-1.10-0.json").unlink()
    pretend_installed(desk.home / "work", desk.new)
    assert desk.files() == [desk.new["fn"]]


def test_uv_run_takes_its_projects_python_and_not_the_active_environments(desk, monkeypatch):
    python = desk.mirror.channel("conda-forge").package("python", "3.12.1")
    monkeypatch.setenv("CONDA_PREFIX", pretend_installed(desk.home / "work", python)["CONDA_PREFIX"])
    (desk.project / "pyproject.toml").write_text("[project]\nname = 'trial'\nversion = '1'\n")
    member = MemberFolder(desk.home / "member")
    for command, is_condas in ((("python", "-V"), True), (("uv", "run", "python", "-V"), False)):
        selection = InputSelection(desk.project, member, command, ())
        assert discover.find(JobRequest(), selection, member).conda.provides_python == is_condas


def test_packages_that_condas_python_takes_from_the_users_home_are_named(desk, monkeypatch, capfd):
    python = desk.mirror.channel("conda-forge").package("python", "3.12.1")
    monkeypatch.setenv("CONDA_PREFIX", pretend_installed(desk.home / "work", python)["CONDA_PREFIX"])
    monkeypatch.delenv("PYTHONNOUSERSITE", raising=False)
    monkeypatch.setattr(site, "USER_BASE", str(desk.home / ".local"))
    (desk.home / ".local/lib/python3.12/site-packages/numpy-1.26.4.dist-info").mkdir(parents=True)
    desk.packages()
    assert f"has put in {desk.home}/.local (numpy-1.26.4)" in capfd.readouterr().err


def test_names_and_base_are_found_without_conda(desk):
    pretend_installed(base := desk.home / "miniforge3", desk.new)
    pretend_installed(stats := base / "envs/stats", desk.old)
    assert [conda_prefix_named(name) for name in ("base", "stats", "other")] == [base, stats, None]
    assert desk.files("conda", "run", "-n", "stats", "tool") == [desk.old["fn"]]


def test_a_package_travels_unless_every_machine_has_its_channel(desk, monkeypatch):
    (desk.project / "environment.yml").write_text("dependencies: [tool]")
    same = PackageSources(conda_mirrors=(index_digest(desk.forge),))
    cut_off = PackageSources((CONDA_CHANNELS,), conda_mirrors=same.conda_mirrors)

    def folder_for(*machines):
        monkeypatch.setattr(pool_sources, "of_machines", lambda: machines)
        return desk.packages()[0].folder

    assert folder_for(same) == f"conda-forge/{SUBDIR}" and not desk.mirror.downloads
    assert folder_for(same, cut_off) == folder_for(same, PackageSources()) == ""
    assert desk.mirror.downloads == [desk.new["fn"]]


def test_a_channels_token_is_removed_and_a_forums_address_is_not():
    assert without_logins("https://host.test/t/s3cret/lab") == "https://host.test/lab"
    assert without_logins(topic := "https://host.test/t/some-title/123") == topic


def test_an_agent_checks_its_mirror_with_its_login(tmp_path):
    with contextlib.ExitStack() as cleanup:
        mirror = Server(tmp_path, cleanup, login="desk:s3cret")
        mirror.channel("conda-forge")
        address = f"{mirror.url}/conda-forge"
        assert probe.why_it_fails(address.replace("//", "//desk:s3cret@"), 30) == ""
        assert probe.why_it_fails(address, 30) == "Unauthorized"


def test_locked_python_packages_keep_their_sources(tmp_path):
    wheel = "https://index.test/a-1.0-py3-none-any.whl"
    wheels = (
        LockedWheel("a", "", wheel, "11"),
        LockedWheel("b", "2", "git+ssh://git@host.test/b.git?subdirectory=in&rev=main#abc123"),
        LockedWheel("c", "3", "git+https://host.test/c.git@def456"),
        LockedWheel("d", "4", "./"),
    )
    a, b, c, d = read(pip_packages.as_pylock(wheels, tmp_path, tmp_path))["packages"]
    assert a == {"name": "a", "version": "1.0", "wheels": [{"url": wheel, "hashes": {"sha256": "11"}}]}
    assert list(b["vcs"].values()) == ["git", "ssh://git@host.test/b.git", "abc123", "in"]
    assert list(c["vcs"].values()) == ["git", "https://host.test/c.git", "def456"]
    assert d["directory"] == {"path": str(tmp_path)}
