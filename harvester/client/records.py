"""Reads the records that outlast jobs, for the commands and for the REST API."""

import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import date, datetime, timedelta

import msgspec
from msgspec.structs import replace

from harvester.errors import HarvesterError
from harvester.formatting.spreadsheets import csv_text
from harvester.formatting.text import clip
from harvester.formatting.units import parse_duration
from harvester.protocol import messages
from harvester.protocol.messages import AuditEntry, Moment, PastJob, UsageRow, UsageView
from harvester.protocol.rpc import RpcClient

_EPOCH_SECONDS = re.compile(r"[0-9]{9,11}(\.[0-9]{1,9})?")


def parse_since(text: str) -> Moment:
    """Reads a duration before now, a date with or without a time, or seconds since the epoch."""
    word = text.strip()
    if _EPOCH_SECONDS.fullmatch(word):
        return Moment(float(word))
    try:
        if "-" in word:
            return Moment(max(0.0, datetime.fromisoformat(word).timestamp()))
        return Moment(0.0 if word.lower() == "now" else parse_duration(word), is_ago=True)
    except (ValueError, OverflowError, OSError, HarvesterError):
        raise HarvesterError(
            f"{clip(text, 80)!r} is not a time; write 2h, 30d, 2027-03-01 or '2027-03-01 09:00'"
        ) from None


def parse_until(text: str) -> Moment:
    """Reads the same forms. A date without a time includes that whole day."""
    with suppress(ValueError, OverflowError):
        text = str(date.fromisoformat(text.strip()) + timedelta(days=1))
    return parse_since(text)


def audit_pages(channel: RpcClient, request: messages.ListAudit) -> Iterator[list[AuditEntry]]:
    while True:
        page = channel.call(request, messages.Audit)
        yield page.entries
        if page.more_after is None:
            return
        request = replace(request, after=page.more_after)


def past_jobs(
    channel: RpcClient, request: messages.ListPastJobs, limit: int | None
) -> tuple[list[PastJob], bool]:
    """Returns the newest jobs that match, newest first, and says whether there are more."""
    jobs: list[PastJob] = []
    while True:
        wanted = min(limit - len(jobs), request.limit) if limit else request.limit
        page = channel.call(replace(request, limit=wanted), messages.PastJobs)
        jobs += page.jobs
        if page.more_before is None or len(jobs) == limit:
            return jobs, page.more_before is not None
        request = replace(request, before=page.more_before)


def usage_as_csv(view: UsageView) -> str:
    """Returns one table. Its first column says whether a row is a user's, a group's or a machine's."""
    rows = (
        (by, *msgspec.structs.astuple(row), "" if row.energy_basis == "measured" else view.energy_assumption)
        for by, rows in view.breakdowns.items()
        for row in rows
    )
    return csv_text([("by", *UsageRow.__struct_fields__, "energy_assumption"), *rows])
