"""Reads the files that a submit file consists of, and joins their continued lines."""

from collections.abc import Iterator
from pathlib import Path

from harvester.batch_files.htcondor.macros import Reading
from harvester.batch_files.htcondor.submitter import FILE_BYTES_MAX
from harvester.batch_files.plan import Line
from harvester.errors import HarvesterError
from harvester.formatting.text import clip, decode_typed, split_lines

_LINE_WORK = 100


def read_text(reading: Reading, name: str | Path) -> str:
    """Reads a file that a user has typed."""
    shown = clip(str(name), 200)
    try:
        data = reading.submitter.files.read(reading.submitter.folder / name, FILE_BYTES_MAX + 1)
    except OSError as error:
        raise HarvesterError(f"cannot read {shown!r}: {error.strerror}; check the path") from None
    if len(data) > FILE_BYTES_MAX:
        raise HarvesterError(f"{shown!r} is over {FILE_BYTES_MAX >> 20} MiB; split it")
    reading.charge(len(data) + _LINE_WORK * (10 + data.count(b"\n") + data.count(b"\r")))
    try:
        return decode_typed(data)
    except HarvesterError as error:
        raise HarvesterError(f"in {shown!r}, {error}") from None


def refuse_command(text: str) -> HarvesterError:
    return HarvesterError(
        f"Harvester runs no command while it reads a submit file; run {clip(text.strip(' |'), 80)!r} "
        "yourself, save what it prints in a file, and name that file here"
    )


def logical_lines(text: str, file: str) -> Iterator[tuple[Line, str]]:
    """Yields each line without the spaces around it. Comments and blank lines are yielded too."""
    parts: list[str] = []
    first = 0
    for number, physical in enumerate(split_lines(text.removesuffix("\n")), 1):
        stripped = physical.strip()
        if stripped.startswith("#"):
            if not parts:
                yield Line(file, number), stripped
            continue
        first = first if parts else number
        parts.append(stripped.removesuffix("\\"))
        if not stripped.endswith("\\"):
            yield Line(file, first), "".join(parts).strip()
            parts = []
    if parts:
        yield Line(file, first), "".join(parts).strip()
