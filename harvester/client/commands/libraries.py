"""Asks the dynamic linker which shared libraries the user's compiled programs load."""

import os
import re
import shutil
import subprocess
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

_OF_THE_MACHINE = re.compile(
    r"(ld-linux.*|ld64|lib(c|m|mvec|dl|rt|pthread|resolv|util|anl|nss_\w+|cuda|nvidia-.*))\.so[.\d]*"
)
"""The C library must match the machine's linker, and a GPU's driver its kernel."""
_FOUND = re.compile(r"\t([^\s/]+) => (/.*) \(0x\w+\)")
_USER = re.compile(r"\t(/.*):")
_VERSION = re.compile(r"\t\t(\S+) \((\S+)\) (?!\[WEAK\]).*")
_SEARCH = re.compile(r"find library=([^\s/]+) .*\n(?:.+\S\n)*?.*trying file=(.*)\n[ \d]*:\t\n")
"""The linker logs the files that it tries for a name, and an empty line after the one that it takes."""
_GLIBC = re.compile(r"GLIBC_2\.(\d+)(\.\d+)?")


class Linkage(NamedTuple):
    libraries: dict[str, Path]
    """These are all that get loaded, directly or not, but for those that only the machine can give."""
    versions: dict[str, set[str]]
    """Each library must define these versions of its symbols."""
    glibc: dict[Path, int]
    """Each program and library needs at least glibc 2 with this minor version."""
    aliases: dict[str, Path]
    """One of the libraries is loaded under each of these names too, as conda's OpenBLAS is as `libcblas`."""


def of(programs: Collection[Path], folders: Sequence[Path]) -> Linkage:
    """Finds what the programs load when these folders come first on LD_LIBRARY_PATH."""
    linkage = Linkage({}, {}, {}, {})
    if not (programs and (ldd := shutil.which("ldd"))):
        return linkage
    command = [ldd, "-v", *map(str, programs)]
    variables = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    variables |= {"LC_ALL": "C", "LD_DEBUG": "libs"}
    if folders and shutil.which("bash"):
        # ldd is a script. Its shell starts before the folders are added, so that it runs none of their code.
        searched = (*map(str, dict.fromkeys(folders)), variables.get("LD_LIBRARY_PATH"))
        library_path = os.pathsep.join(filter(None, searched))
        command = ["bash", "-c", 'export LD_LIBRARY_PATH=$0; source "$@"', library_path, *command]
    done = subprocess.run(command, env=variables, stdin=subprocess.DEVNULL, capture_output=True)
    user = Path()
    for line in os.fsdecode(done.stdout).splitlines():
        if (found := _FOUND.fullmatch(line)) and not _OF_THE_MACHINE.fullmatch(found[1]):
            linkage.libraries.setdefault(found[1], Path(os.path.realpath(found[2])))
        elif found := _USER.fullmatch(line):
            user = Path(os.path.realpath(found[1]))
        elif found := _VERSION.fullmatch(line):
            linkage.versions.setdefault(found[1], set()).add(found[2])
            if glibc := _GLIBC.fullmatch(found[2]):
                linkage.glibc[user] = max(linkage.glibc.get(user, 0), int(glibc[1]))
    # ldd lists each file once, under the first name that it was asked for.
    for name, file in _SEARCH.findall(os.fsdecode(done.stdout + done.stderr)):
        if name not in linkage.libraries and (path := Path(file).resolve()) in linkage.libraries.values():
            linkage.aliases[name] = path
    return linkage
