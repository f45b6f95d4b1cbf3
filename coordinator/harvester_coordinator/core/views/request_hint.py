"""Tells a user who has asked for far more than a job used, since a smaller request starts sooner."""

import math

from harvester.formatting.units import format_size
from harvester.model import JobSpec, RunUsage

_TRIVIAL_S = 0.7
"""Tasks that are shorter than this on average get no hint. They are trials, and cost nobody anything."""
_CPUS_TRIVIAL_S = 3.0
"""A program takes a while to start its threads, so a hint about cpus needs a longer run."""
_WAIT_MARGIN = 2.0
"""The wait for a core is only sampled, and the samples miss processes that are just starting."""
_USED_SHARE_MAX = 0.3
_UNUSED_BYTES_MIN = 256 << 20
_SUGGESTED_BYTES_MIN = 64 << 20
_HEADROOM = 1.5
_NOISE_CPUS = 0.25
"""The sandbox and saving add a little, which should not make one thread look like two."""


def request_hint(spec: JobSpec, usage: RunUsage, tasks: int) -> str:
    """Returns one sentence about a job that is done, or nothing if its request was reasonable."""
    # On a busy machine a job takes longer and uses fewer cpus, and neither says what it needs.
    wanted_cpu_s = max(usage.cpu_s, usage.wanted_cpu_s)
    waited_s = _WAIT_MARGIN * (wanted_cpu_s - usage.cpu_s)
    unhindered_s = max(usage.run_s - waited_s, min(usage.run_s, usage.cpu_s))
    if unhindered_s < _TRIVIAL_S * max(1, tasks):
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

    wanted_cpus = wanted_cpu_s / usage.run_s
    is_long = usage.run_s >= _CPUS_TRIVIAL_S * max(1, tasks)
    if spec.cpus > 1 and is_long and wanted_cpus <= _USED_SHARE_MAX * spec.cpus:
        findings.append(f"{wanted_cpus:.1f} of the {spec.cpus} cpus")
        flags.append(f"--cpus {max(1, math.ceil(wanted_cpus - _NOISE_CPUS))}")

    if not findings:
        return ""
    return f"it used {' and '.join(findings)} that it asked for; with {' '.join(flags)} it may start sooner"


def _enough_memory(peak_bytes: int) -> str:
    """Returns a power of two with room to spare, as it is typed after `--memory`."""
    size = 1 << math.ceil(math.log2(max(_SUGGESTED_BYTES_MIN, _HEADROOM * peak_bytes)))
    return f"{size >> 30}G" if size >= 1 << 30 else f"{size >> 20}M"
