"""Keeps a Python job from losing the end of a long `print` when it is frozen.

A job's stdout and stderr are unbuffered. Stopping a process cuts short a write that waits for room in a pipe,
and Python's unbuffered text streams take no notice of a short count.
"""

import _io
import sys


def finish_short_writes() -> None:
    for stream in (sys.__stdout__, sys.__stderr__):
        if isinstance(raw := getattr(stream, "buffer", None), _io.FileIO):
            vars(raw)["write"] = _write_whole.__get__(raw)


def _write_whole(raw: _io.FileIO, data: bytes) -> int | None:
    written: int | None = _io.FileIO.write(raw, data)
    if type(data) is bytes:  # This is what a text stream passes.
        while written and written < len(data) and (more := _io.FileIO.write(raw, data[written:])):
            written += more
    return written
