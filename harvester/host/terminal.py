"""Prints for all commands. Results go to stdout and notices to stderr, and neither can steer a terminal."""

import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from time import monotonic
from typing import TYPE_CHECKING

import msgspec

from harvester.formatting.text import printable

if TYPE_CHECKING:
    from rich.progress import Progress


STDOUT = 1
STDERR = 2
_BAR_AFTER_S = 0.2

bytes_written = {STDOUT: 0, STDERR: 0}
_is_mid_line = {STDOUT: False, STDERR: False}
_status_width = 0
"""This is the width of the status line that is on the screen."""

if sys.platform == "win32":
    import msvcrt

    for _descriptor in (STDOUT, STDERR):
        with suppress(OSError):  # A program with no console has neither.
            msvcrt.setmode(_descriptor, os.O_BINARY)


def write(descriptor: int, data: bytes) -> None:
    """Writes without a buffer, so that the streams keep their order and a signal handler may write too."""
    if data:
        show_status("")
        _is_mid_line[descriptor] = not data.endswith(b"\n")
        bytes_written[descriptor] += len(data)
    _write(descriptor, data)


def show_status(line: str) -> bool:
    """Shows a line that whatever is written next replaces. Returns False if there is no terminal."""
    global _status_width
    if not (line or _status_width) or not os.isatty(STDERR):
        return False
    if not any(is_mid_line and os.isatty(each) for each, is_mid_line in _is_mid_line.items()):
        with suppress(OSError):
            line = line[: (os.get_terminal_size(STDERR).columns or 80) - 1]
            _write(STDERR, f"\r{line:{_status_width}}\r".encode())
            _status_width = len(line)
    return True


def _write(descriptor: int, data: bytes) -> None:
    if sys.platform == "win32" and os.isatty(descriptor):
        # A console takes text, and Python's own stream is what decodes it.
        console = (sys.stdout if descriptor == STDOUT else sys.stderr).buffer
        console.write(data)
        console.flush()
        return
    while data:
        data = data[os.write(descriptor, data) :]


def print_line(line: str) -> None:
    write(STDOUT, f"{printable(line)}\n".encode())


def notice(line: str) -> None:
    with suppress(OSError):  # With the terminal gone, there may still be files to bring back.
        new_line = "\n" if _is_mid_line[STDERR] else ""
        write(STDERR, f"{new_line}harvester: {printable(line)}\n".encode())


def print_json(value: object) -> None:
    write(STDOUT, f"{json.dumps(msgspec.to_builtins(value), indent=2)}\n".encode())


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for line in table_lines(headers, rows):
        print_line(line)


def table_lines(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    cells = [
        [header.upper() for header in headers],
        *([printable(str(cell)) for cell in row] for row in rows),
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int, int], None]]:
    """Yields a function that advances a bar.

    The bar appears only on a terminal, and only for a slow transfer.
    """
    began = monotonic()
    bar: Progress | None = None

    def advance(done: int, total: int) -> None:
        nonlocal bar
        if bar is None and done < total and monotonic() - began > _BAR_AFTER_S and sys.stderr.isatty():
            bar = stack.enter_context(_new_bar(label))
        if bar is not None:
            bar.update(bar.task_ids[0], completed=done, total=total)

    with ExitStack() as stack:
        yield advance


def _new_bar(label: str) -> "Progress":
    from rich import progress
    from rich.console import Console

    columns = (
        progress.BarColumn(),
        progress.DownloadColumn(binary_units=True),
        progress.TimeRemainingColumn(),
    )
    bar = progress.Progress(label, *columns, console=Console(stderr=True), transient=True)
    bar.add_task(label)
    return bar
