"""The rows about watching jobs and running a lab."""

from collections.abc import Iterator

from benchmarks import (
    databases,
    entering,
    listings,
    ours,
    reports,
    settings,
    streams,
    takeover,
    web,
)
from benchmarks.rows.base import Row, in_lab


def exec_rows() -> Iterator[Row]:
    yield Row("`harvester exec ID -- true`", "s", 0.3, in_lab(entering.exec_s), {})


def streams_rows() -> Iterator[Row]:
    for what, measure in (
        ("`remote-run true`", streams.submit_ratio),
        ("an eviction", streams.eviction_ratio),
    ):
        yield Row(f"{what} beside a stalled stream", "times", 1.1, in_lab(measure), {})


def listings_rows() -> Iterator[Row]:
    for what, took_ms in listings.answer_times_ms().items():
        yield Row(f"100,000 jobs, 1,000 machines: the coordinator lists {what}", "ms", 50, took_ms, {})


def web_rows() -> Iterator[Row]:
    yield Row("a change shows on the web page, at worst", "s", 1, in_lab(web.change_s), {})
    for address, seconds in in_lab(web.load_s).items():
        yield Row(
            f"loading `{address}` with {web.MACHINES:,} machines and {web.JOBS:,} jobs", "s", 1, seconds, {}
        )


def pages_rows() -> Iterator[Row]:
    for what, measure in (("`remote-run true`", ours.submit_s), ("an eviction's downtime", ours.move_s)):
        alone_s = in_lab(web.beside_pages, measure, 0)
        what += f" beside {web.OPEN_PAGES} open pages, against {alone_s:.2f} s with none"
        yield Row(what, "times", 1.1, in_lab(web.beside_pages, measure, web.OPEN_PAGES) / alone_s, {})


def settings_rows() -> Iterator[Row]:
    yield Row("a setting reaches 1,000 scripted agents", "s", 10, in_lab(settings.reach_s), {})


def report_rows() -> Iterator[Row]:
    for back_end in reports.BACK_ENDS:
        took_s, longest_wait_s = in_lab(reports.over_many_attempts, back_end)
        yield Row(f"`harvester report` over a million attempts, on {back_end}", "s", 2, took_s, {})
        yield Row("the longest wait for another request meanwhile", "ms", 100, 1000 * longest_wait_s, {})


def postgres_rows() -> Iterator[Row]:
    on_sqlite, on_postgres = (in_lab(databases.times_s, is_postgres) for is_postgres in (False, True))
    for kind, took_s in on_postgres.items():
        what = f"{databases.TASKS:,} empty {kind} on PostgreSQL, {took_s:.2f} s, against SQLite"
        yield Row(what, "times", 2, took_s / on_sqlite[kind], {})


def takeover_rows() -> Iterator[Row]:
    for how, number in takeover.ENDS.items():
        yield Row(f"a new job is done after the leader {how}", "s", 15, in_lab(takeover.back_s, number), {})


GROUPS = (
    exec_rows,
    streams_rows,
    listings_rows,
    web_rows,
    pages_rows,
    settings_rows,
    report_rows,
    postgres_rows,
    takeover_rows,
)
