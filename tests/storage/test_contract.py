"""What the coordinator may expect of its database. Every test runs on SQLite and on PostgreSQL."""

import contextlib
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.databases import SITE_RECORD
from harvester.errors import HarvesterError
from harvester.model import Call, ItemResult
from harvester_checkpoint.store.blobs import Blob
from harvester_coordinator.core.state.records import Usage
from harvester_coordinator.storage import migrations
from harvester_coordinator.storage.copying import copy_tables
from harvester_coordinator.storage.database import TABLES
from harvester_coordinator.storage.errors import CommitRefused, StorageError
from harvester_coordinator.storage.item_table import ItemTable, ItemTableReader
from harvester_coordinator.storage.series import Series
from harvester_coordinator.storage.sqlite import SqliteDatabase
from harvester_coordinator.storage.tables import CALLS

ODD_TEXTS = [
    "",
    "\0",
    "a\0b",
    "a\1",
    "a\1\1",
    "a\2",
    "A",
    "'; DROP TABLE calls --",
    "%s ? $1 \\",
    "é\n\uffff😀",
]
MANIFEST = Blob(1, (bytes(32),))


def test_records_are_stored_replaced_and_erased_only_by_a_commit(site):
    database = site.database
    database.store(Usage("ann", cpu_s=1))
    database.store(Usage("bob"))
    assert database.has_changes and site.open().load() == [SITE_RECORD]
    database.commit()
    assert not database.has_changes and len(site.open().load()) == 3

    database.store(Usage("ann", cpu_s=2))
    database.erase(Usage("bob"))
    database.commit()
    assert site.open().load() == [SITE_RECORD, Usage("ann", cpu_s=2)]


def test_a_series_is_read_on_demand_and_a_damaged_one_is_missing(site):
    series = Series("job:1", 1.0, 1)
    series.add(5.0, [2.0])
    site.database.store(series)
    assert site.database.read_series("job:1") == series
    site.database.commit()
    assert site.open().read_series("job:1") == series and site.open().load() == [SITE_RECORD]

    site.execute("UPDATE series SET body = '{'")
    assert site.database.read_series("job:1") is None


def test_items_are_read_back_at_once_but_by_other_threads_only_once_committed(site):
    items = ItemTable(site.database)
    reader = ItemTableReader(site.database)
    calls = [Call(bytes([number])) for number in range(4)]
    results = [ItemResult(0, files=MANIFEST), ItemResult(1, exit_code=1), ItemResult(3)]

    def committed():
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(lambda: ([*reader.manifests()], [*reader.results_with_files("j")])).result()

    items.add_calls("j", 0, calls)
    assert items.calls("j", [3, 0]) == [calls[3], calls[0]]
    items.add_results("j", results)
    assert items.results("j", 0) == results and items.results("j", 1, limit=1) == [results[1]]
    assert items.results("j", 0, only_undone=True) == [results[1]] and items.undone("j") == [1]
    assert (items.result("j", 3), items.result("j", 2)) == (results[2], None)
    assert committed() == ([], [])
    site.database.commit()
    assert committed() == ([("j", MANIFEST)], [results[0]])
    assert site.database.read("SELECT item FROM calls") == [(2,)]

    items.forget_job("j")
    assert items.results("j", 0) == []


def test_many_items_are_replaced_and_forgotten_exactly(site):
    items = ItemTable(site.database)
    items.add_results("j", [ItemResult(item // 2, exit_code=item % 2) for item in range(80)])
    items.forget("j", [9, 3, 4, 4, 5, 7, 39])
    site.database.commit()
    assert items.undone("j") == sorted(set(range(40)) - {3, 4, 5, 7, 9, 39})


def test_a_page_of_items_is_bounded_in_bytes(site):
    items = ItemTable(site.database)
    items.add_calls("j", 0, [Call(bytes(60_000))] * 50)
    items.add_results("l", [ItemResult(item, inline={"stdout": bytes(15_000)}) for item in range(200)])
    items.add_calls("k", 0, small := [Call(str(item).encode()) for item in range(2000)])
    assert len(items.calls("j", list(range(50)))) == 35
    assert items.calls("k", list(range(2000))) == small
    assert [each.item for each in items.results("l", 0)] == list(range(140))


def test_a_snapshot_does_not_see_a_later_commit(site):
    with site.database.snapshot() as read:
        assert list(read("SELECT count(*) FROM usage")) == [(0,)]
        site.database.store(Usage("ann"))
        site.database.commit()
        assert list(read("SELECT count(*) FROM usage")) == [(0,)]
    assert list(site.database.read_committed("SELECT count(*) FROM usage")) == [(1,)]


@pytest.mark.filterwarnings("error")
def test_a_read_may_be_left_unfinished(site):
    site.database.write(CALLS.insert, [("j", item, False, b"") for item in range(1000)])
    site.database.commit()
    with site.database.snapshot() as read:
        rows = read("SELECT item FROM calls ORDER BY item")
        assert next(rows) == next(read("SELECT min(item) FROM calls")) == (0,)
    del rows


def test_odd_text_comes_back_as_it_was_and_in_the_same_order(site):
    site.database.write(CALLS.insert, [(text, 0, False, text.encode()) for text in ODD_TEXTS])
    for text in ODD_TEXTS:
        site.database.store(Usage(text))
    site.database.commit()

    again = site.open()
    assert again.read("SELECT job FROM calls ORDER BY job") == [(text,) for text in sorted(ODD_TEXTS)]
    assert {row.id for row in again.load()[1:]} == set(ODD_TEXTS)
    for text in ODD_TEXTS:
        assert again.read("SELECT '?', body FROM calls WHERE job = ?", text) == [("?", text.encode())]


def test_large_values_and_sums_come_back_whole(site):
    body = random.Random(0).randbytes(8 << 20)
    site.database.write(CALLS.insert, [("j", 2**62, True, body), ("j", 1, False, b"")])
    site.database.store(record := Usage("ann", latest_runs_s=[0.1] * 500_000))
    site.database.commit()

    assert site.open().load()[1] == record
    assert list(site.database.read_committed("SELECT body FROM calls WHERE has_files")) == [(body,)]
    ((total,),) = site.database.read("SELECT sum(item) FROM calls")
    assert type(total) is int and total == 2**62 + 1


def test_a_failed_commit_changes_nothing_and_stays_pending(site):
    database = site.database
    site.execute("INSERT INTO calls (job, item) VALUES ('j', 2)")
    database.write(CALLS.insert, [("j", 1, False, b"")])
    assert database.read("SELECT count(*) FROM calls") == [(2,)]
    database.write(CALLS.insert, [("j", 2, False, b"")])
    database.store(Usage("ann"))
    for _ in range(2):
        with pytest.raises(StorageError):
            database.commit()
    assert database.has_changes and database.has_changes_to("ann")
    assert site.open().load() == [SITE_RECORD] and site.open().read("SELECT item FROM calls") == [(2,)]

    site.execute("DELETE FROM calls")
    database.commit()
    assert site.open().read("SELECT item FROM calls ORDER BY item") == [(1,), (2,)]
    assert site.open().load() == [SITE_RECORD, Usage("ann")]


def test_a_failed_read_loses_no_change(site):
    site.database.write(CALLS.insert, [("j", 1, False, b"")])
    assert site.database.read("SELECT item FROM calls") == [(1,)]
    with pytest.raises(StorageError, match="nowhere"):
        site.database.read("SELECT * FROM nowhere")
    with pytest.raises(StorageError, match="nowhere"):
        list(site.database.read_committed("SELECT * FROM nowhere"))
    site.database.commit()
    assert site.open().read("SELECT item FROM calls") == [(1,)]


def test_a_guard_that_finds_nothing_refuses_the_commit(site):
    site.execute("INSERT INTO calls (job, item) VALUES ('lease', 1)")
    site.database.guard_commits("SELECT 1 FROM calls WHERE job = ? AND item = ?", "lease", 1)
    site.database.store(Usage("ann"))
    site.database.commit()

    site.execute("UPDATE calls SET item = 2")
    site.database.store(Usage("bob"))
    with pytest.raises(CommitRefused):
        site.database.commit()
    assert site.open().load() == [SITE_RECORD, Usage("ann")]


@pytest.mark.parametrize(
    ("version", "words"), [(migrations.FORMAT + 1, "newer Harvester .* upgrade"), (2, "no release")]
)
def test_an_unknown_format_is_refused(site, version, words):
    site.set_format(version)
    with pytest.raises(HarvesterError, match=words):
        site.open()


@pytest.mark.parametrize("damage", ["DELETE FROM site", "UPDATE site SET body = '[1'"])
def test_damaged_records_are_refused(site, damage):
    site.execute(damage)
    with pytest.raises(HarvesterError, match=r"is damaged .* will not start empty"):
        site.open().load()


def test_every_table_is_copied_to_the_back_end_and_checked(site, tmp_path):
    samples = {str: "a\0é", int: 2**40, float: 0.1, bool: True, bytes: b"\0\xff"}
    source = site.enter_context(contextlib.closing(SqliteDatabase(tmp_path / "source.db", create=True)))
    rows = {table.name: tuple(samples[kind] for kind in table.columns.values()) for table in TABLES}
    for table in TABLES:
        source.write(table.insert, [rows[table.name]])
    source.commit()
    with pytest.raises(HarvesterError, match="the table site differs"):
        copy_tables(source, site.database)  # It has a record of its own there.

    site.execute("".join(f"DELETE FROM {table.name};" for table in TABLES))
    copy_tables(source, site.database)
    assert {name: site.database.read(f"SELECT * FROM {name}")[0] for name in rows} == rows
