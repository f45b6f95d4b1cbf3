"""Works out what each item of an array runs.

Items are numbered from 0. Users know them by their *labels*: the numbers of `--array`, or the rows of
`--each` or `--grid` from 1. Rows travel in pages, as attachments of the job's inputs, so a home never reads
them.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, islice, pairwise

import msgspec

from harvester.errors import HarvesterError
from harvester.formatting.text import clip
from harvester.model import SPANS_MAX, Sweep

ITEMS_MAX = 10_000_000
LABEL_MAX = 10**18 - 1
ROWS = "rows"
ROWS_A_PAGE = 4096
PLACEHOLDER = re.compile(r"\{\{(?P<escaped>[^{}]*)\}\}|(?<!\$)\{(?P<name>[^{}]*)\}")
"""This leaves `${NAME}` alone, since that is meant for a shell."""


class Labels:
    def __init__(self, sweep: Sweep | None) -> None:
        self._spans = sweep.spans if sweep else ()
        self._starts = [0, *accumulate(count for _, count, _ in self._spans)]

    def of(self, item: int) -> int:
        if not self._spans:
            return item + 1
        first, _, step = self._spans[place := bisect_right(self._starts, item) - 1]
        return first + step * (item - self._starts[place])

    def item_with(self, label: int) -> int | None:
        for start, (first, count, step) in zip(self._starts, self._spans, strict=False):
            if label in (labels := range(first, first + count * step, step)):
                return start + labels.index(label)
        return None

    def items_among(self, labels: Sweep) -> set[int]:
        """Returns the items whose labels are among these, without a pass over all spans for each label."""
        wanted = sorted(
            {first + step * place for first, count, step in labels.spans for place in range(count)}
        )
        items: set[int] = set()
        for start, (first, count, step) in zip(self._starts, self._spans, strict=False):
            inside = wanted[bisect_left(wanted, first) : bisect_right(wanted, first + (count - 1) * step)]
            items.update(start + (label - first) // step for label in inside if (label - first) % step == 0)
        return items


def fill(command: Sequence[str], values: Mapping[str, str]) -> list[str]:
    """Replaces the placeholders in a command.

    A value is never searched again, so it can hold braces of its own.
    """

    def replacement(found: re.Match[str]) -> str:
        if (escaped := found["escaped"]) is not None:
            is_a_name = (
                escaped.partition(":")[0] in values
                or escaped in values
                or not escaped
                or escaped.isidentifier()
            )
            return f"{{{escaped}}}" if is_a_name else found[0]
        return values.get(found["name"], found[0])

    return [PLACEHOLDER.sub(replacement, word) for word in command]


def pages_of(values: Iterable[object], kind: str = ROWS, size: int = ROWS_A_PAGE) -> dict[str, bytes]:
    """Returns the attachments in which one value for each item travels, by their names."""
    remaining = iter(values)
    pages: dict[str, bytes] = {}
    while page := list(islice(remaining, size)):
        pages[f"{kind}/{len(pages)}"] = msgspec.msgpack.encode(page)
    return pages


_SPAN = re.compile(r"([0-9]{1,18})(?: *- *([0-9]{1,18})(?: *: *([0-9]{1,18}))?)?")
TOO_MANY = f"an array has at most {ITEMS_MAX:,} tasks"


def parse_sweep(text: str) -> Sweep:
    """Reads `--array`, such as `1-100`, `0-50:5` or `1,4,10-20`."""
    ranges = []
    for part in map(str.strip, text.split(",")):
        if not (found := _SPAN.fullmatch(part)):
            raise HarvesterError(
                f"{clip(part, 40)!r} is not a number or a range; write it like 1-100,200,300-400:10"
            )
        if re.search(r"\b0\d", part):
            raise HarvesterError(f"{part} has a leading zero; a comma parts numbers, and none is padded")
        first = int(found[1])
        last = int(found[2] or found[1])
        step = int(found[3] or 1)
        if last < first or not step:
            raise HarvesterError(f"{part} holds no number; a range goes upwards, in steps of at least 1")
        ranges.append(range(first, last + 1, step))
    if (size := sum(map(len, ranges))) > ITEMS_MAX:
        raise HarvesterError(f"{TOO_MANY}, and that is {size:,}")
    if len(ranges) > SPANS_MAX:
        raise HarvesterError(f"it has over {SPANS_MAX:,} parts; put them in a file for --each")
    if (twice := _named_twice(ranges)) is not None:
        raise HarvesterError(f"it names {twice} twice")
    return Sweep(tuple((each.start, len(each), each.step) for each in ranges))


def _named_twice(ranges: list[range]) -> int | None:
    ordered = sorted(ranges, key=lambda each: each.start)
    if all(one[-1] < other.start for one, other in pairwise(ordered)):
        return None
    seen: set[int] = set()
    for each in ordered:
        if not seen.isdisjoint(each):
            return next(label for label in each if label in seen)
        seen.update(each)
    return None
