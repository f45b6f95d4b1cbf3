"""Decides how a task's executable gets to its machine, and how it is started there."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from harvester.batch_files.htcondor.macros import Reading
from harvester.batch_files.plan import Line
from harvester.errors import HarvesterError
from harvester.formatting.text import clip

_SCRIPT_BYTES_MAX = 1 << 20
_SYSTEM_FOLDERS = ("/bin/", "/sbin/", "/usr/bin/", "/usr/sbin/")
_SOFTWARE_FOLDERS = ("/usr/", "/opt/")
"""On a shared file system, a program in one of these runs among the files that were installed with it."""
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"
_NEEDS_HTCONDOR = re.compile(rb"_CONDOR_(?:JOB|MACHINE)_AD|condor_chirp")


class Executable(NamedTuple):
    word: str
    """This is the first word of the task's command."""
    path: str = ""
    """This file travels, unless the machine or the image is to have the program."""
    script: bytes | None = None
    """The job finds these contents in that file."""


def find_executable(
    name: str, folder: str, reading: Reading, line: Line, *, in_scratch: bool, is_transferred: bool | None
) -> Executable:
    """`folder` is the task's own. As in HTCondor, a relative name does not start from there."""
    files = reading.submitter.files
    path = os.path.normpath(os.path.join(reading.submitter.folder, name))
    if name.startswith(_SYSTEM_FOLDERS) and not (is_transferred and in_scratch):
        return Executable(name)
    if is_transferred is False and (in_scratch or os.path.isabs(name) or not files.exists(Path(path))):
        return Executable(name)
    is_own = Path(path).is_relative_to(reading.submitter.folder)
    if not in_scratch and not is_own and name.startswith(_SOFTWARE_FOLDERS):
        return Executable(name)
    prefix = Path(path).parent.parent
    if not in_scratch and any(files.exists(prefix / mark) for mark in ("pyvenv.cfg", "conda-meta")):
        reading.notice(line, f"{name} is part of an environment, which the machine must have at that path")
        return Executable(path)
    try:
        content = files.read(Path(path), _SCRIPT_BYTES_MAX + 1)
    except OSError as error:
        raise HarvesterError(
            f"cannot read the executable {clip(name, 200)!r}: {error.strerror}; correct its path, or add "
            "transfer_executable = false if the machine has it"
        ) from None
    reading.charge(len(content) // 100 + 1000)
    script = _as_runnable(content, name)
    if script and (found := _NEEDS_HTCONDOR.search(script)):
        reading.notice(line, f"{name} mentions {found[0].decode()}, which a job does not have here")
    if in_scratch:
        return Executable(f"./{os.path.basename(path)}", path, None if script == content else script)
    if script:
        return Executable(path, path, script)
    return Executable(os.path.join(".", os.path.relpath(path, folder)), path)


def _as_runnable(content: bytes, name: str) -> bytes | None:
    """Returns a script without the marks that Windows leaves, or None for a program that is no script."""
    if b"\0" in content or len(content) > _SCRIPT_BYTES_MAX or name.lower().endswith((".bat", ".cmd")):
        return None
    script = content.removeprefix(_BYTE_ORDER_MARK)
    if not script.startswith(b"#!"):
        raise HarvesterError(
            f"{clip(name, 200)!r} does not say what runs it; give it a first line such as #!/bin/bash"
        )
    has_windows_line_ends = script.partition(b"\n")[0].endswith(b"\r")
    return script.replace(b"\r\n", b"\n") if has_windows_line_ends else script
