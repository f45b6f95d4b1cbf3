"""Any program is saved with all of its processes, by the engine in `harvester_checkpoint.process`."""

import functools
import platform
import signal
from pathlib import Path

from harvester.model import SAVES_PROCESSES, AttemptEnd, Capabilities, EndReason, JobSpec, Snapshot
from harvester_agent.checkpointing.methods.base import CheckpointMethod, JobExit
from harvester_agent.checkpointing.methods.state import python_requirement
from harvester_agent.processes.tree import exit_code
from harvester_checkpoint import control

_OS_RELEASE = "OS release"
_CRASHES = {"SIGSEGV", "SIGABRT", "SIGILL", "SIGBUS"}
_KILLED_BY_SIGNAL = 128
_VECTOR_FAMILIES = ("avx", "amx")
_INSTRUCTION_SETS = {
    *(
        "pni",
        "ssse3",
        "sse4_1",
        "sse4_2",
        "popcnt",
        "fma",
        "fma4",
        "f16c",
        "bmi1",
        "bmi2",
        "abm",
        "movbe",
        "adx",
    ),
    *("aes", "vaes", "pclmulqdq", "vpclmulqdq", "gfni", "sha_ni", "rdrand", "rdseed", "rdtscp", "rtm"),
    *("xsave", "xsavec", "fsgsbase", "clflushopt", "clwb", "serialize", "waitpkg", "ospke", "apx"),
}
"""Libraries look for these once, under the names that Linux gives them, and use them from then on."""


class ProcessMethod(CheckpointMethod):
    name = "process"
    saves_memory = True
    is_transparent = True
    is_run_by_init = True
    starts_among_inputs = False

    def signal_for(self, spec: JobSpec) -> str:
        return control.SIGNAL

    def requirements(self, spec: JobSpec, snapshot: Snapshot) -> Capabilities:
        # An image brings all of the job's libraries, so the machine's release does not matter.
        needed = (each for each in capabilities() if not (spec.image and each[0] == _OS_RELEASE))
        return (*needed, *python_requirement(spec, snapshot))

    def may_start_early(self, *, is_contained: bool) -> bool:
        return True  # Until it gets the job's files, the engine only waits.

    def explain_exit(self, spec: JobSpec, job_exit: JobExit) -> AttemptEnd:
        code, how = exit_code(job_exit.status)
        if job_exit.was_loading:
            return AttemptEnd(EndReason.UNLOADABLE, detail=how or f"the engine exited with {code}")
        number = code - _KILLED_BY_SIGNAL
        has_crashed = any(signal.Signals[name] == number for name in _CRASHES)
        return AttemptEnd(EndReason.EXIT, code, how, raised=f"signal {number}" if has_crashed else "")


@functools.cache
def capabilities() -> Capabilities:
    """Returns what this machine offers to such snapshots, which is also what those made here require.

    A job may load more of the system's libraries after a move, and those must suit the ones that it has.
    """
    try:
        release = platform.freedesktop_os_release()
    except OSError:
        release = {}
    system = f"{release.get('ID', 'linux')} {release.get('VERSION_ID', '')}".strip()
    with Path("/proc/cpuinfo").open() as processors:
        flags = next(line for line in processors if line.startswith("flags")).split()
    usable = (
        flag for flag in sorted(flags) if flag in _INSTRUCTION_SETS or flag.startswith(_VECTOR_FAMILIES)
    )
    return (SAVES_PROCESSES, (_OS_RELEASE, system), *(("instruction set", flag) for flag in usable))
