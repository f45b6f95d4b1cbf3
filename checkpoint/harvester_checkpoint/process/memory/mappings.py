"""Describes a process's mappings and the layout of its address space, and refuses those of unknown kinds."""

import mmap
import sys
from collections.abc import Callable, Sequence
from itertools import count, takewhile

assert sys.platform == "linux"

from harvester_checkpoint.process.errors import Refused
from harvester_checkpoint.process.image.records import Mapping, Memory
from harvester_checkpoint.process.kernel import procfs
from harvester_checkpoint.process.kernel.calls import PAGE_BYTES, Call
from harvester_checkpoint.process.kernel.procfs import Region
from harvester_checkpoint.process.tasks.remote import READ_WRITE, Remote

KERNELS = ("[vvar]", "[vvar_vclock]", "[vdso]")
FIXED = ("[vsyscall]", "[uprobes]")
KEYS = range(1, 16)

MAP_FLAGS = {"gd": 0x100, "nr": 0x4000}
ADVICE = {"rr": 1, "sr": 2, "dc": 10, "mg": 12, "hg": 14, "nh": 15, "dd": 16, "wf": 18}
LOCKED = "lo"
LOCKED_ON_FAULT = "lf"
MAY_WRITE = "mw"
_RESTORED = {*MAP_FLAGS, *ADVICE, LOCKED, LOCKED_ON_FAULT, MAY_WRITE}
_WITHOUT_EFFECT = {"rd", "wr", "ex", "sh", "mr", "me", "ms", "ac", "sd", "uw", "dp", "gu", "dw", "mm", "sl"}
"""These follow from the protection and the file, or tell only how the kernel manages the mapping."""


def save(remote: Remote, regions: Sequence[Region], file_of: Callable[[Region], int]) -> Memory:
    """Returns the process's memory without its pages."""
    stat = procfs.Stat(remote.pid)
    has_key = (
        remote.succeeds(Call.PKEY_MPROTECT, remote.scratch, PAGE_BYTES, READ_WRITE, key) for key in count(1)
    )
    keys = tuple(key for key, _ in zip(KEYS, takewhile(bool, has_key), strict=False))
    remote.succeeds(Call.PKEY_MPROTECT, remote.scratch, PAGE_BYTES, READ_WRITE, 0)
    return Memory(
        tuple(_describe(region, keys, file_of) for region in regions),
        pages=(),
        guards=(),
        layout=(*stat.code_data_and_heap, remote.call(Call.BRK, 0), *stat.stack_arguments_and_variables),
        auxiliary_vector=procfs.read_bytes(f"/proc/{remote.pid}/auxv"),
        keys=keys,
    )


def _describe(region: Region, keys: Sequence[int], file_of: Callable[[Region], int]) -> Mapping:
    file = file_of(region) if region.inode or region.is_shared else None
    if not _WITHOUT_EFFECT.issuperset(flag for flag in region.flags if flag not in _RESTORED):
        raise Refused(f"maps {region.path or 'memory'} in an unusual way ({' '.join(region.flags)})")
    # The kernel itself gives a key to memory that can only be executed.
    key = 0 if region.protection == mmap.PROT_EXEC else region.key
    if key and key not in keys:
        raise Refused("uses memory protection keys in an unusual way")
    flags = tuple(
        flag for flag in region.flags if flag in _RESTORED and (flag != MAY_WRITE or region.is_shared)
    )
    offset = 0 if file is None else region.offset
    return Mapping(region.start, region.end, region.protection, flags, file, offset, region.is_shared, key)
