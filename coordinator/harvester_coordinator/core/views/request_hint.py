"""Tells a user who has asked for far more than a job used, since a smaller request starts sooner."""

import math

from harvester.formatting.units import format_size
from harvester.model import JobSpec, RunUsage

_TRIVIAL_S = 1.0
"""Tasks that are shorter than this on average get no hint. They are trials, and cost nobody anything."""
_CPUS_TRIVIAL_S = 3.0
"""A program takes a while to start its threads, so a hint about cpus needs a longer run."""
_USED_SHARE_MAX = 0.3
_UNUSED_BYTES_MIN = 256 << 20
_SUGGESTED_BYTES_MIN = 64 << 20
_HEADROOM = 1.5


def request_hint(spec: JobSpec, usage: RunUsage, tasks: int) -> str:
    """Returns one sentence about a job that is done, or nothing if its request was reasonable."""
    mean_run_s = usage.run_s / max(1, tasks)
    if mean_run_s < _TRIVIAL_S:
        return ""
    findings = []
    flags = []

    peak_bytes = usage.peak_memory_bytes
    is_much_unused = spec.memory_bytes - peak_bytes >= _UNUSED_BYTES_MIN
    if is_much_unused and 0 < peak_bytes <= _USED_SHARE_MAX * spec.memory_bytes:
        findings.append(
            f"at most {format_size(peak_bytes)} of the {format_size(spec.memory_bytes)} of memory"
        )
        flags.append(f"--memory {_enough_memory(peak_bytes)}")

    busy_cpus = usage.cpu_s / usage.run_s
    if spec.cpus > 1 and mean_run_s >= _CPUS_TRIVIAL_S and busy_cpus <= _USED_SHARE_MAX * spec.cpus:
        findings.append(f"{busy_cpus:.1f} of the {spec.cpus} cpus")
        flags.append(f"--cpus {max(1, math.ceil(round(busy_cpus, 1)))}")

    if not findings:
        return ""
    return f"it used {' and '.join(findings)} that it asked for; with {' '.join(flags)} it may start sooner"


def _enough_memory(peak_bytes: int) -> str:
    """Returns a power of two with room to spare, as it is typed after `--memory`."""
    size = 1 << math.ceil(math.log2(max(_SUGGESTED_BYTES_MIN, _HEADROOM * peak_bytes)))
    return f"{size >> 30}G" if size >= 1 << 30 else f"{size >> 20}M"
