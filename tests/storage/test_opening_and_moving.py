"""Founding, opening, moving and backing up a site, wherever it is stored. No daemon runs."""

import contextlib
import shutil

import pytest

from harvester.config.database_url import DatabaseUrl
from harvester.config.storage_location import StorageLocation
from harvester.errors import HarvesterError
from harvester.membership.member import MemberFolder
from harvester.protocol.address import Address
from harvester_coordinator import bootstrap
from harvester_coordinator.core.state.records import Usage
from harvester_coordinator.leadership.folder_fence import FolderFence
from harvester_coordinator.storage import backup, move, postgres

FILES = {"chunks/ann/" + "a" * 64: "chunk", "output/job.0.1.stdout": "printed"}


class Interrupted(BaseException):
    pass


def locate(home, url=None, data=None):
    return StorageLocation.remembered(home).changed(url and DatabaseUrl.parse(url), data)


def start(home, url=None, data=None, add=()):
    """Opens a site as a coordinator does, and returns the users of its records and the texts of its files."""
    (folder := MemberFolder(home)).make("coordinator")
    location = locate(home, url, data)
    _, database = bootstrap.open_pool(folder, location, None, Address("127.0.0.1", 0))
    with contextlib.closing(database):
        for user in add:
            database.store(Usage(user))
            database.commit()
            for name, text in FILES.items():
                (location.files / name).parent.mkdir(parents=True, exist_ok=True)
                (location.files / name).write_text(text)
        users = sorted(row.id for row in database.load() if isinstance(row, Usage))
    return users, {name: (location.files / name).read_text() for name in FILES if users}


def move_site(home, url=None, data=None):
    move.move_storage(MemberFolder(home), locate(home, url, data))


def interrupt(*_):
    raise Interrupted


@pytest.fixture
def home(tmp_path):
    return tmp_path / "home"


@pytest.fixture
def data(tmp_path):
    return tmp_path / "data"


@pytest.fixture
def url(postgres):
    return postgres.new_schema()


def test_a_pool_is_founded_in_postgres_and_found_again_without_the_flags(home, url, data):
    start(home, url, data, add=["ann"])
    assert start(home) == (["ann"], FILES)
    assert not list(home.glob("coordinator/pool.db*"))
    assert start(shutil.copytree(home, home.with_name("standby")), url, data) == (["ann"], FILES)


def test_a_founding_that_was_interrupted_is_finished_by_the_next_start(home, url, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(postgres.PostgresDatabase, "complete", interrupt)
        start(home, url)
    assert start(home, url, add=["ann"]) == (["ann"], FILES)


def test_the_storage_of_another_pool_or_an_empty_one_is_refused(home, url, data, postgres, tmp_path):
    start(home, url, data, add=["ann"])
    start(on_sqlite := tmp_path / "on-sqlite", add=["bob"])
    empty = postgres.new_schema()
    for arguments, words in {
        (tmp_path / "new", url): "holds another pool",
        (tmp_path / "new", empty, data): "files of another pool",
        (tmp_path / "new", None, on_sqlite / "coordinator"): "files of another pool",
        (on_sqlite, url): "holds another pool",
        (on_sqlite, empty): "is empty, and this pool is in .* move-storage",
        (on_sqlite, None, data): "files of another pool",
        (home, empty): "is empty, but .* has had a pool",
        (home, url, tmp_path / "unmounted"): "does not hold this site's files",
    }.items():
        with pytest.raises(HarvesterError, match=words):
            start(*arguments)
    assert not (tmp_path / "new/member.json").exists()
    assert (start(home), start(on_sqlite)) == ((["ann"], FILES), (["bob"], FILES))


def test_a_copy_of_a_member_folder_may_not_use_its_own_copy_of_the_files(home, url):
    start(home, url)
    with pytest.raises(HarvesterError, match=r"must share its files.* --data"):
        start(shutil.copytree(home, home.with_name("standby")), url)


@pytest.mark.parametrize("what", ["records", "files", "both"])
def test_a_site_is_moved_and_its_old_copy_set_aside(home, url, data, what):
    target = (None if what == "files" else url, None if what == "records" else data)
    start(home, add=["ann"])
    move_site(home, *target)
    start(home, *target, add=["bob"])
    move_site(home, *target)
    assert start(home) == (["ann", "bob"], FILES)
    assert (home / "coordinator/pool.db").exists() == (what == "files")
    assert (home / "coordinator/chunks").exists() == (what == "records")


@pytest.mark.parametrize("step", ["copy_tables", "_mirror", "_switch"])
def test_an_interrupted_move_leaves_at_most_one_copy_to_start(home, url, data, step, monkeypatch):
    start(home, add=["ann"])
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(move, step, interrupt)
        move_site(home, url, data)
    with pytest.raises(HarvesterError, match="has not finished"):
        start(home, url, data)
    if step == "_switch":
        with pytest.raises(HarvesterError, match="has not finished"):
            start(home)
    else:
        start(home, add=["bob"])

    move_site(home, url, data)
    assert start(home) == (["ann"] if step == "_switch" else ["ann", "bob"], FILES)


def test_the_files_of_a_site_in_postgres_are_moved_only_while_it_can_have_no_standby(home, url, data):
    start(home, url, add=["ann"])
    move_site(home, data=data)
    assert start(shutil.copytree(home, home.with_name("standby"))) == (["ann"], FILES)
    with pytest.raises(HarvesterError, match="move a backup"):
        move_site(home, data=data.with_name("elsewhere"))


def test_a_move_is_refused_while_the_coordinator_runs_or_if_it_would_replace_a_site(home, url, data):
    start(home, add=["ann"])
    old_copy = shutil.copytree(home, home.with_name("old"))
    with MemberFolder(home).exclusively("coordinator"), pytest.raises(HarvesterError, match="is running"):
        move_site(home, url, data)
    move_site(home, url, data)
    with pytest.raises(HarvesterError, match="holds this site already"):
        move_site(old_copy, url, data)
    with pytest.raises(HarvesterError, match=r"both .* hold this site"):
        start(old_copy, url, data)


def test_a_backup_of_postgres_is_a_site_of_its_own_without_the_password(home, url, data, postgres, tmp_path):
    start(home, url, data, add=["ann"])
    settings = f'\ufeffquota = "1G"\r\ndata = "{data}"\r\n[coordinator]\r\ndatabase = "{url}"\r\n'
    (home / "config.toml").write_bytes(settings.encode())
    backup.back_up(MemberFolder(home), copy := tmp_path / "copy")
    start(home, add=["bob"])

    assert start(copy) == (["ann"], FILES)
    assert (copy / "config.toml").read_text().split() == ["quota", "=", '"1G"', "[coordinator]"]
    files = [path for path in copy.rglob("*") if path.is_file()]
    assert not any(postgres.password.encode() in path.read_bytes() for path in files)


def test_a_restored_backup_leaves_the_files_of_its_original_alone(home, url, data, postgres, tmp_path):
    start(home, url, data, add=["ann"])
    FolderFence(data, epoch=1)
    backup.back_up(MemberFolder(home), copy := tmp_path / "copy")
    (newer := data / "output/newer.0.1.stdout").write_text("printed after the backup")

    with pytest.raises(HarvesterError, match=r"another copy of this site; leave out --data"):
        start(copy, data=data)
    with pytest.raises(HarvesterError, match="a move replaces nothing; name an empty folder"):
        move_site(copy, empty := postgres.new_schema(), data)
    assert newer.exists()
    move_site(copy, empty, tmp_path / "new-data")
    assert start(copy) == (["ann"], FILES)
