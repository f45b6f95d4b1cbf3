"""Finds the platform that a job's compiled code ties it to."""

import platform
import sys
from collections.abc import Iterable, Iterator

from harvester.model import Environment
from harvester_checkpoint.store.trees import ScannedFile

_ELF_MACHINES = {
    3: "i686",
    21: "ppc64le",
    22: "s390x",
    40: "armv7l",
    62: "x86_64",
    183: "aarch64",
    243: "riscv64",
}
_MACH_O_CPUS = {7: "x86_64", 12: "arm64"}


def platform_of(
    program: ScannedFile | None, others: Iterable[ScannedFile], environment: Environment | None = None
) -> str | None:
    """Returns the platform of the program or its conda packages, or else this machine's if need be.

    That is needed if any other file was compiled for this machine.
    Files that were compiled for other platforms may be mere data, so they do not count.
    """
    if program and (needed := compiled_for(program)):
        return needed
    if environment and environment.conda:
        return environment.conda.platform
    if environment and environment.has_compiled_wheels:
        return _this_platform()
    return _this_platform() if any(compiled_for_this_machine(others)) else None


def compiled_for_this_machine(files: Iterable[ScannedFile]) -> Iterator[ScannedFile]:
    here = _this_platform()
    for found in files:
        may_be_code = found.status.st_mode & 0o100 or ".so" in found.name or found.name.endswith(".pyd")
        if may_be_code and compiled_for(found) == here:
            yield found


def _this_platform() -> str:
    return f"{sys.platform}-{platform.machine()}"


def compiled_for(found: ScannedFile) -> str | None:
    if not found.is_file:
        return None
    with open(found.source, "rb") as file:
        head = file.read(20).ljust(20, b"\0")
    if head.startswith(b"\x7fELF"):
        machine = int.from_bytes(head[18:], "little" if head[5] == 1 else "big")
        return f"linux-{_ELF_MACHINES.get(machine, machine)}"
    if head.startswith(b"\xcf\xfa\xed\xfe"):
        return f"darwin-{_MACH_O_CPUS.get(head[4], head[4])}"
    return "win32-AMD64" if head.startswith(b"MZ") and found.name.endswith((".exe", ".pyd")) else None
