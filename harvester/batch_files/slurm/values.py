"""Parses the values of options, with Slurm's units. Each parser raises `HarvesterError` for bad text."""

import re
from collections.abc import Iterator
from itertools import islice, product
from typing import NamedTuple

from harvester.errors import HarvesterError
from harvester.model import SPANS_MAX, Signal, SignalTarget, Sweep, TimeWarning
from harvester.sandbox.slurm.times import limit_minutes

ARRAY_TASKS_MAX = 100_000
_ARRAY_INDEX_MAX = 2**32 - 3
_COUNT_MAX = 1_000_000
_MINUTES_MAX = 3650 * 24 * 60
_HOSTS_MAX = 65_536
_KIB_IN = {"k": 1, "m": 1 << 10, "g": 1 << 20, "t": 1 << 30}
_LINUX_SIGNALS = {
    1: "HUP",
    2: "INT",
    3: "QUIT",
    6: "ABRT",
    9: "KILL",
    10: "USR1",
    12: "USR2",
    13: "PIPE",
    14: "ALRM",
    15: "TERM",
    18: "CONT",
    23: "URG",
    24: "XCPU",
    28: "WINCH",
}


def whole_number(text: str) -> int:
    if not re.fullmatch("[-+]?[0-9]{1,10}", text):
        raise HarvesterError("this is not a whole number; write it like 4")
    return int(text)


def count(text: str) -> int:
    if not 1 <= whole_number(text) <= _COUNT_MAX:
        raise HarvesterError(f"write a number from 1 to {_COUNT_MAX:,}")
    return int(text)


def least_nodes(text: str) -> int:
    """Reads `2`, `2-4`, `2-8:2` or `1,2,4`."""
    return min(count(part.partition("-")[0]) for part in text.split(","))


def mebibytes(text: str) -> int:
    """Reads a size, which is in MiB if it has no unit, and rounds it up."""
    found = re.fullmatch("([0-9]{1,9})(?:([kmgt])b?)?", text.lower())
    if not found or (kibibytes := int(found[1]) * _KIB_IN[found[2] or "m"]) > 1 << 40:
        raise HarvesterError("this is not a size; write a whole number, like 500 (MiB), 1500M or 4G")
    return -(-kibibytes // 1024)


def time_limit_s(text: str) -> int | None:
    """Returns a limit, which Slurm rounds up to whole minutes, or None if the text means no limit."""
    minutes = limit_minutes(text)
    if minutes is None:
        raise HarvesterError(
            "this is not a time; write it like 90 (minutes), 1:30:00 or 2-12:00 (days first)"
        )
    if minutes > _MINUTES_MAX:
        raise HarvesterError("this is over ten years; write 0 for no limit")
    return minutes * 60 or None


def time_warning(text: str) -> TimeWarning:
    """Reads `--signal`, such as `B:USR1@90`."""
    found = re.fullmatch("(?:([RB]{1,2}):)?(?:SIG)?([A-Z0-9]{1,8})(?:@([0-9]{1,5}))?", text.upper())
    name = found and (_LINUX_SIGNALS.get(int(found[2])) if found[2].isdigit() else found[2])
    if not found or name not in _LINUX_SIGNALS.values():
        raise HarvesterError("this is not a signal and a time; write it like USR1@60 or B:TERM@120")
    target = SignalTarget.MAIN if "B" in (found[1] or "") else SignalTarget.STEPS
    return TimeWarning(Signal(f"SIG{name}", target), float(found[3] or 60))


def appends(text: str) -> bool:
    """Reads `--open-mode`, of which Slurm looks at only the first letter."""
    if text[:1].lower() not in ("a", "t"):
        raise HarvesterError("write append or truncate")
    return text[0].lower() == "a"


class ArrayIndices(NamedTuple):
    indices: tuple[int, ...]
    """These are in rising order."""
    step: int
    """Slurm takes this from the first range that has a step."""
    at_once: int
    sweep: Sweep


def array_indices(text: str) -> ArrayIndices:
    """Reads `--array`, such as `0-15:4%2` or `1,5,10-20`. An index that is named twice runs once."""
    listed, has_limit, limit = text.partition("%")
    ranges = []
    steps = []
    for part in listed.removeprefix("[").removesuffix("]").split(","):
        found = re.fullmatch(" *([0-9]{1,10})(?:-([0-9]{1,10})(?::([0-9]{1,10}))?)? *", part)
        if not found or (has_limit and not re.fullmatch("[0-9]{1,6}", limit)):
            raise HarvesterError("these are not indices; write them like 1-100, 0-20:5, 1,4,7 or 1-100%10")
        first, last, step = int(found[1]), int(found[2] or found[1]), int(found[3] or 1)
        if not (first <= last <= _ARRAY_INDEX_MAX and step):
            raise HarvesterError(
                f"a range goes upwards, to {_ARRAY_INDEX_MAX} at most, in steps of at least 1"
            )
        ranges.append(range(first, last + 1, step))
        if found[3]:
            steps.append(step)
    if sum(map(len, ranges)) > ARRAY_TASKS_MAX:
        raise HarvesterError(
            f"a script's array has at most {ARRAY_TASKS_MAX:,} tasks; split it, or use `remote-run --array`"
        )
    indices = tuple(sorted({index for each in ranges for index in each}))
    spans = tuple(_spans_of(indices))
    if len(spans) > SPANS_MAX:
        raise HarvesterError(f"the indices make over {SPANS_MAX:,} ranges; split the array")
    return ArrayIndices(indices, steps[0] if steps else 1, int(limit or 0), Sweep(spans))


def _spans_of(indices: tuple[int, ...]) -> Iterator[tuple[int, int, int]]:
    """Yields each run of evenly spaced indices, as its first index, its length and its step."""
    start = 0
    while start < len(indices):
        end = start + 1
        step = indices[end] - indices[start] if end < len(indices) else 1
        while end < len(indices) and indices[end] - indices[end - 1] == step:
            end += 1
        yield indices[start], end - start, step
        start = end


def host_names(text: str) -> list[str]:
    """Expands a list of hosts, such as `login,node[01-03,7]`."""
    host = r"(?:[^\[\],\s]|\[[^\[\]]*\])+"
    if re.sub(host, "", text).strip(", "):
        raise HarvesterError("a bracket has no partner; write the names like node[01-04],gpu1")
    names = (name for pattern in re.findall(host, text) for name in _expanded(pattern))
    return _at_most_all_hosts(names)


def _expanded(pattern: str) -> Iterator[str]:
    pieces = re.split(r"\[(.*?)\]", pattern)
    if len(pieces) > 9 or len(pattern) > 4096:
        raise HarvesterError("a name is too long, or has too many brackets; list the machines one by one")
    choices = [
        _at_most_all_hosts(_numbers_in(piece)) if place % 2 else [piece] for place, piece in enumerate(pieces)
    ]
    return map("".join, product(*choices))


def _numbers_in(ranges: str) -> Iterator[str]:
    for part in ranges.split(","):
        found = re.fullmatch("([0-9]{1,9})(?:-([0-9]{1,9}))?", part)
        if not found or int(found[2] or found[1]) < int(found[1]):
            raise HarvesterError("brackets hold numbers and rising ranges; write them like node[01-04,7]")
        numbers = range(int(found[1]), int(found[2] or found[1]) + 1)
        yield from (str(number).zfill(len(found[1])) for number in numbers)


def _at_most_all_hosts(names: Iterator[str]) -> list[str]:
    listed = list(islice(names, _HOSTS_MAX + 1))
    if len(listed) > _HOSTS_MAX:
        raise HarvesterError(f"this names over {_HOSTS_MAX:,} machines; name fewer")
    return listed
