"""Sends what a job has written as a download, which no browser shows as a page."""

from collections.abc import Iterator
from itertools import chain
from urllib.parse import quote

from litestar.response import Stream

BYTES = "application/octet-stream"


def download(pieces: Iterator[bytes], name: str, media_type: str = BYTES) -> Stream:
    """Reads the first piece at once, so that a refusal can still become an error's status."""
    first = next(pieces, b"")
    disposition = f"attachment; filename*=UTF-8''{quote(name, safe='', errors='replace')}"
    return Stream(chain([first], pieces), media_type=media_type, headers={"Content-Disposition": disposition})
