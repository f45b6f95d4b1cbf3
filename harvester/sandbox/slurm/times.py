"""Reads a time limit as `sbatch` and `srun` take it."""

import re
from math import prod


def limit_minutes(text: str) -> int | None:
    """Slurm rounds a limit up to whole minutes. 0 means no limit, and None that the text is no time."""
    if text.lower() in ("-1", "infinite", "unlimited"):
        return 0
    found = re.fullmatch("(?:([0-9]{1,9})-)?([0-9]{1,9}(?::[0-9]{1,9}){0,2})", text)
    if not found:
        return None
    parts = [int(part) for part in found[2].split(":")]
    units_s = (3600, 60, 1) if found[1] or len(parts) == 3 else (60, 1)
    seconds = int(found[1] or 0) * 86400 + sum(map(prod, zip(parts, units_s, strict=False)))
    return -(-seconds // 60)
