"""What only a database on another machine can do: fall silent, restart, and have a second writer."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.databases import SITE_RECORD
from harness.relay import Relay
from harness.waiting import until
from harvester.config.database_url import DatabaseUrl
from harvester.errors import HarvesterError
from harvester_coordinator.core.state.records import Usage
from harvester_coordinator.storage.errors import CommitRefused, Unreachable
from harvester_coordinator.storage.postgres import PostgresDatabase
from harvester_coordinator.storage.tables import CALLS

SECRET = "s3cr3t"


def succeeds(call):
    with contextlib.suppress(Unreachable):
        call()
        return True


def add_item(database, item):
    """Repeating this statement would fail."""
    database.write(CALLS.insert, [("j", item, False, b"")])


def items(site):
    return [item for (item,) in site.execute("SELECT item FROM calls ORDER BY item")]


@pytest.fixture
def relay(postgres):
    with contextlib.closing(Relay(postgres.port)) as relay:
        yield relay


@pytest.mark.parametrize("reads_first", [False, True])
def test_a_commit_whose_answer_was_lost_is_not_made_twice(postgres, postgres_site, relay, reads_first):
    database = postgres_site.open(postgres.through(relay, postgres_site.url))
    add_item(database, 1)
    database.store(Usage("ann", cpu_s=1))
    relay.deaf_after_bytes_up = 0
    with ThreadPoolExecutor(1) as thread:
        cutting = thread.submit(lambda: (until(lambda: items(postgres_site) == [1]), relay.cut()))
        with pytest.raises(Unreachable):
            database.commit()
        cutting.result()

    relay.mend()
    add_item(database, 2)
    database.store(Usage("ann", cpu_s=2))
    if reads_first:
        until(lambda: succeeds(lambda: database.read("SELECT 1")))
        assert database.read("SELECT count(*) FROM calls") == [(2,)]
    until(lambda: succeeds(database.commit), "the commit")
    assert items(postgres_site) == [1, 2]
    assert postgres_site.open().load() == [SITE_RECORD, Usage("ann", cpu_s=2)]


@pytest.mark.full
def test_a_silent_server_is_given_up_and_used_again_when_it_wakes(postgres, postgres_site):
    database = postgres_site.open(patience_s=1)
    add_item(database, 1)
    postgres.pause()
    try:
        for _ in range(3):
            with pytest.raises(Unreachable, match="has not answered for 1 s"):
                database.commit()
    finally:
        postgres.resume()
    until(lambda: succeeds(database.commit), "the commit")
    assert items(postgres_site) == [1]


@pytest.mark.full
def test_a_statement_that_takes_longer_than_the_patience_is_made_in_the_end(postgres_site):
    database = postgres_site.open(patience_s=1)
    database.write("INSERT INTO calls (job, item) SELECT 'j', ? FROM pg_sleep(1.5)", [(1,)])
    assert not succeeds(database.commit)
    until(lambda: succeeds(database.commit), "the commit")
    assert items(postgres_site) == [1]


@pytest.mark.full
def test_an_open_transaction_is_made_again_after_a_restart_of_the_server(postgres, postgres_site):
    database = postgres_site.database
    add_item(database, 1)
    database.commit()
    add_item(database, 2)
    assert database.read("SELECT count(*) FROM calls") == [(2,)]
    postgres.restart()

    assert not succeeds(database.commit)
    until(lambda: succeeds(database.commit), "the commit")
    assert items(postgres_site) == [1, 2]


def test_a_coordinator_with_stale_records_can_write_nothing(postgres_site):
    stale = postgres_site.database
    other = postgres_site.open()
    other.load()
    other.store(Usage("ann", cpu_s=2))
    other.commit()

    stale.store(Usage("ann", cpu_s=1))
    for _ in range(2):
        with pytest.raises(CommitRefused, match="another coordinator"):
            stale.commit()
    assert other.load() == [SITE_RECORD, Usage("ann", cpu_s=2)]


def test_the_locks_of_a_coordinator_that_froze_in_a_transaction_can_be_taken(postgres_site):
    frozen = postgres_site.database
    add_item(frozen, 1)
    frozen.read("SELECT set_config('idle_in_transaction_session_timeout', '0', false)")
    other = postgres_site.open()
    other.end_other_transactions()
    with pytest.raises(Unreachable):
        until(lambda: not frozen.read("SELECT 1"), "the disconnection")

    add_item(other, 1)
    other.commit()
    assert items(postgres_site) == [1]


def test_a_database_that_cannot_hold_every_name_is_refused(postgres):
    url = postgres.new_database("ENCODING 'LATIN1' TEMPLATE template0")
    with pytest.raises(HarvesterError, match="encoding LATIN1"):
        PostgresDatabase(DatabaseUrl.parse(url))


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://harvester:SECRET@HOST/postgres",
        "postgresql://harvester@HOST/postgres?password=SECRET",
        "postgresql://harvester@HOST/postgres?sslpassword=SECRET&password=x",
        "postgresql://harvester@HOST/postgres?pasword=SECRET",
        "postgresql://harvester@HOST/postgres?password=a&SECRET",
        "postgresql://harvester:a@SECRET@HOST/postgres",
        "postgresql://harvester:12/SECRET@HOST/postgres",
        "postgresql://harvester:a?SECRET@HOST/postgres",
        "postgresql://harvester:SECRET%zz@HOST/postgres",
        "postgresql://harvester:SECRET%ff@HOST/postgres",
        "postgresql://harvester:SECRET/postgres",
        "mysql://harvester:SECRET@HOST/postgres",
        "password=SECRET",
    ],
)
def test_no_error_shows_a_password(postgres, url):
    url = url.replace("SECRET", SECRET).replace("HOST", f"127.0.0.1:{postgres.port}")
    with pytest.raises(HarvesterError) as refusal:
        parsed = DatabaseUrl.parse(url)
        assert SECRET not in f"{parsed} {parsed!r}"
        PostgresDatabase(parsed)
    assert SECRET not in str(refusal.value)


def test_a_leader_that_was_deposed_as_it_took_over_cannot_shut_out_its_successor(postgres_site):
    successor, deposed = postgres_site.database, postgres_site.open()
    deposed.guard_commits("SELECT 1 WHERE 7 = ?", 6)
    add_item(successor, 1)
    successor.read("SELECT 1")
    with pytest.raises(CommitRefused):
        deposed.shut_out_other_writers()
    successor.commit()
    assert items(postgres_site) == [1]
