"""What running has taken: time, cpu and memory."""

from collections.abc import Iterable
from typing import Annotated

from msgspec import Meta, Struct

from harvester.model.fields import SECONDS_MAX, Amount, Seconds


class RunUsage(Struct, frozen=True, array_like=True):
    """What one attempt has used so far, or what several have used together."""

    run_s: Seconds = 0.0
    """This leaves out the time for which it was frozen, or was getting its files and packages ready."""
    cpu_s: Seconds = 0.0
    peak_memory_bytes: Amount = 0
    """This is 0 if it is not known."""
    wanted_cpu_s: Seconds = 0.0
    """This estimates `cpu_s` plus the time for which threads had to wait for a core."""
    joules: Annotated[float, Meta(ge=0, le=1e15)] | None = None
    """This is one attempt's share of its machine's energy, or None if the machine cannot measure that."""


def total_usage(parts: Iterable[RunUsage | None]) -> RunUsage | None:
    """Adds up the times, and keeps the highest peak. Returns None if no part was measured."""
    known = [part for part in parts if part]
    if not known:
        return None
    return RunUsage(
        min(SECONDS_MAX, sum(part.run_s for part in known)),
        min(SECONDS_MAX, sum(part.cpu_s for part in known)),
        max(part.peak_memory_bytes for part in known),
        min(SECONDS_MAX, sum(part.wanted_cpu_s for part in known)),
    )
