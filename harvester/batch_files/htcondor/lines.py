"""Reads the files that a submit file consists of, and joins their continued lines."""

from collections.abc import Iterator
from pathlib import Path

from harvester.batch_files.htcondor.macros import Reading
from harvester.batch_files.plan import Line
from harvester.batch_files.typed_files import read_typed
from harvester.errors import HarvesterError
from harvester.formatting.text import clip, split_lines

_LINE_WORK = 100


def read_text(reading: Reading, name: str | Path) -> str:
    """Reads a file that a user has typed."""
    text = read_typed(reading.submitter.files, reading.submitter.folder / name, str(name))
    reading.charge(len(text) + _LINE_WORK * (10 + text.count("\n") + text.count("\r")))
    return text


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
