"""Writes a listing page by page, so that a very long one is never in memory."""

import json
from collections.abc import Iterable, Iterator, Sequence

import msgspec


def json_list(pages: Iterable[Sequence[object]]) -> Iterator[str]:
    """Yields one JSON list, with an element on each line."""
    separator = "[\n"
    for page in filter(None, pages):
        yield separator + ",\n".join(f"  {json.dumps(each)}" for each in msgspec.to_builtins(page))
        separator = ",\n"
    yield "[]\n" if separator == "[\n" else "\n]\n"


def aligned_lines(headers: Sequence[str], pages: Iterable[Iterable[Sequence[str]]]) -> Iterator[str]:
    """Yields a table of printable cells. A column grows when a later page needs more room."""
    rows = [headers]
    widths = [0] * len(headers)
    for page in pages:
        rows += page
        for place, column in enumerate(zip(*rows, strict=False)):
            widths[place] = max(widths[place], *map(len, column))
        yield "".join("  ".join(map(str.ljust, row, widths)).rstrip() + "\n" for row in rows)
        rows = []
