"""Gives a new process the saved mappings, and fills them.

A process that was a fork of its parent is made as one again, and keeps the pages that are the same in both.
Otherwise a pool of workers would take many times the memory after a move.
"""

import bisect
import mmap
import os
import struct
import sys
from collections.abc import Iterable, Iterator, Sequence

assert sys.platform == "linux"

from harvester_checkpoint.process.descriptors.passing import DescriptorChannel
from harvester_checkpoint.process.errors import Unloadable
from harvester_checkpoint.process.files.provider import FileProvider
from harvester_checkpoint.process.image.parts import ImageReader
from harvester_checkpoint.process.image.records import (
    Mapping,
    Memory,
    Pages,
    Process,
    Program,
    SystemVSegment,
)
from harvester_checkpoint.process.kernel import procfs
from harvester_checkpoint.process.kernel.calls import PAGE_BYTES, Call, call
from harvester_checkpoint.process.memory import mappings, windows
from harvester_checkpoint.process.memory.page_buffer import PageBuffer
from harvester_checkpoint.process.tasks.remote import MAP_FIXED_NOREPLACE, SCRATCH_BYTES, Remote, transfer

Range = tuple[int, int]

_TOP = 0x7FFFFFFFF000
_SPARE_BYTES = 1 << 20
_SPARE_ADDRESSES = range(0x6F0000000000, 0x100000000000, -(1 << 32))
_MREMAP_TO_FIXED_ADDRESS = 3
_SHM_RDONLY = 0o10000
_MADV_GUARD_INSTALL = 102
_MLOCK_ONFAULT = 1
_PR_SET_MM = 35
_PR_SET_MM_MAP = 14
_NOT_INHERITED = {"dc", "wf", mappings.LOCKED}


class AddressSpaceBuilder:
    def __init__(
        self, spare: int, image: ImageReader, files: FileProvider, channel: DescriptorChannel
    ) -> None:
        """The scratch memory and this kernel's vDSO go at `spare`."""
        self._spare = spare
        self._image = image
        self._files = files
        self._channel = channel
        self._buffer = PageBuffer()

    def fill(
        self, remote: Remote, program: Program, parent: Program | None, *, is_a_fork: bool = True
    ) -> None:
        """The process has the memory of `parent`, which unless it is a fork is its own earlier state."""
        memory = program.memory
        if parent is None:
            self._move_vdso_aside(remote)
        kept = _in_common(memory.mappings, parent.memory.mappings) if parent else []
        for start, end in _gaps(0, _TOP, sorted([*kept, (self._spare, self._spare + _SPARE_BYTES)])):
            remote.call(Call.MUNMAP, start, end - start)
        self._map_all(remote, memory.mappings, kept)
        inherited = _pages_inside(parent.memory.pages, kept) if parent else {}
        _discard_pages(remote, inherited, memory.pages)
        writable = _pages_inside(
            memory.pages,
            [(each.start, each.end) for each in memory.mappings if each.protection & mmap.PROT_WRITE],
        )
        held = {pages.serial: pages.current for pages in (parent.memory.pages if parent else ())}
        for pages in memory.pages:
            present = inherited.get(pages.address, 0)
            if missing := pages.current & ~(present & held.get(pages.serial, 0)):
                self._fill_pages(
                    remote,
                    pages._replace(current=missing),
                    writable[pages.address],
                    present if is_a_fork else 0,
                )

    def _move_vdso_aside(self, remote: Remote) -> None:
        remote.map_scratch(self._spare)
        regions = [region for region in procfs.regions(remote.pid) if region.path in mappings.KERNELS]
        shift = self._spare + SCRATCH_BYTES - regions[0].start
        for start, end, *_ in regions:
            remote.call(Call.MREMAP, start, end - start, end - start, _MREMAP_TO_FIXED_ADDRESS, start + shift)
            if start <= remote.instruction < end:
                remote.instruction += shift

    def _map_all(self, remote: Remote, wanted: Sequence[Mapping], kept: Sequence[Range]) -> None:
        by_file: dict[tuple[int, bool], list[Mapping]] = {}
        whole = set(kept)
        for mapping in wanted:
            if (mapping.start, mapping.end) in whole:
                continue
            if mapping.file is None:
                for start, end in _gaps(mapping.start, mapping.end, kept):
                    _map(remote, mapping._replace(start=start, end=end), -1)
            elif isinstance(segment := self._files.source(mapping.file), SystemVSegment):
                flags = 0 if mappings.MAY_WRITE in mapping.flags else _SHM_RDONLY
                remote.call(Call.SHMAT, segment.id, mapping.start, flags)
                remote.call(Call.MPROTECT, mapping.start, mapping.end - mapping.start, mapping.protection)
            else:
                by_file.setdefault((mapping.file, mappings.MAY_WRITE in mapping.flags), []).append(mapping)
        for (file, may_write), of_file in by_file.items():
            descriptor = self._files.open(file, os.O_RDWR if may_write else os.O_RDONLY)
            with open(descriptor, "rb", buffering=0), self._channel.lend(remote, descriptor) as number:
                for mapping in of_file:
                    _map(remote, mapping, number)

    def _fill_pages(self, remote: Remote, pages: Pages, writable: int, inherited: int) -> None:
        size = pages.stored.bit_count() * PAGE_BYTES
        with open(self._image.open(pages.part), "rb", buffering=0) as part:
            if os.fstat(part.fileno()).st_size != size or pages.current & ~pages.stored:
                raise Unloadable("its image is malformed: a part has the wrong size")
            needed = pages.current
            if inherited & needed:
                needed &= ~self._same_pages(remote.pid, pages, inherited & needed, part.fileno())
            for offset, address, run_bytes in _pieces(pages, needed & ~writable):
                remote.write(address, os.pread(part.fileno(), run_bytes, offset))
            flags = mmap.MAP_PRIVATE | (mmap.MAP_POPULATE if needed == pages.stored else 0)
            source = call(Call.MMAP, 0, size, mmap.PROT_READ, flags, part.fileno(), 0)
        pieces = _pieces(pages, needed & writable)
        is_whole = transfer(
            Call.PROCESS_VM_WRITEV,
            remote.pid,
            ((source + offset, address, count) for offset, address, count in pieces),
        )
        call(Call.MUNMAP, source, size)
        if not is_whole:
            raise Unloadable(f"its memory at {pages.address:#x} could not be filled")

    def _same_pages(self, pid: int, pages: Pages, among: int, part: int) -> int:
        present = windows.each_page(among, among, self._buffer.read(pid, pages.address, among))
        saved = memoryview(
            b"".join(os.pread(part, size, offset) for offset, _, size in _pieces(pages, among))
        )
        pairs = zip(present, windows.each_page(among, among, saved), strict=True)
        return sum(1 << page for (page, one), (_, other) in pairs if bytes(one).startswith(other))


def spare_address(processes: Iterable[Process]) -> int:
    """Returns an address at which no process has a mapping."""
    programs = (state for _, state in processes if isinstance(state, Program))
    taken = [(each.start, each.end) for program in programs for each in program.memory.mappings]
    return next(
        address
        for address in _SPARE_ADDRESSES
        if not any(start < address + _SPARE_BYTES and address < end for start, end in taken)
    )


def restricted(memory: Memory, files: dict[int, int]) -> Memory:
    """Returns only the anonymous memory and the private mappings of these files, which get new positions."""
    chosen = tuple(
        each if each.file is None else each._replace(file=files[each.file])
        for each in memory.mappings
        if each.file is None or (each.file in files and not each.is_shared)
    )
    inside = _pages_inside(memory.pages, [(mapping.start, mapping.end) for mapping in chosen])
    pages = tuple(each._replace(current=each.current & inside[each.address]) for each in memory.pages)
    return memory._replace(mappings=chosen, pages=pages)


def finish(remote: Remote, memory: Memory) -> None:
    """Sets what a fork must not inherit, or what would have hindered the filling."""
    for _ in memory.keys:
        remote.call(Call.PKEY_ALLOC, 0, 0)
    for start, end, protection, flags, *_, key in memory.mappings:
        if key:
            remote.call(Call.PKEY_MPROTECT, start, end - start, protection, key)
        if mappings.LOCKED in flags:
            remote.call(
                Call.MLOCK2, start, end - start, _MLOCK_ONFAULT if mappings.LOCKED_ON_FAULT in flags else 0
            )
    for address, size in memory.guards:
        remote.call(Call.MADVISE, address, size, _MADV_GUARD_INSTALL)
    vector = memory.auxiliary_vector
    layout = struct.pack("12QIi", *memory.layout, remote.put(vector), len(vector), -1)
    remote.call(Call.PRCTL, _PR_SET_MM, _PR_SET_MM_MAP, layout, len(layout))


def _map(remote: Remote, mapping: Mapping, descriptor: int) -> None:
    size = mapping.end - mapping.start
    flags = MAP_FIXED_NOREPLACE | (mmap.MAP_SHARED if mapping.is_shared else mmap.MAP_PRIVATE)
    flags |= mmap.MAP_ANONYMOUS if descriptor < 0 else 0
    flags |= sum(mappings.MAP_FLAGS.get(flag, 0) for flag in mapping.flags)
    remote.call(Call.MMAP, mapping.start, size, mapping.protection, flags, descriptor, mapping.offset)
    for flag in mappings.ADVICE.keys() & mapping.flags:
        is_taken = remote.succeeds(Call.MADVISE, mapping.start, size, mappings.ADVICE[flag])
        if not is_taken and flag in _NOT_INHERITED:  # The other kinds of advice affect only speed.
            raise Unloadable(f"this kernel does not take the advice {mappings.ADVICE[flag]} on memory")


def _in_common(own: Sequence[Mapping], parents: Sequence[Mapping]) -> list[Range]:
    """Returns the ranges of private memory that a fork of the parent can keep."""
    common = []
    same = set(parents)
    starts = [mapping.start for mapping in parents]
    for mapping in own:
        if mapping.is_shared or not _NOT_INHERITED.isdisjoint(mapping.flags) or "gd" in mapping.flags:
            continue
        if mapping in same:
            common.append((mapping.start, mapping.end))
        elif mapping.file is None:
            first = max(0, bisect.bisect_right(starts, mapping.start) - 1)
            for other in parents[first : bisect.bisect_left(starts, mapping.end)]:
                is_alike = other._replace(start=mapping.start, end=mapping.end) == mapping
                if is_alike and other.end > mapping.start:
                    common.append((max(mapping.start, other.start), min(mapping.end, other.end)))
    return common


def _gaps(start: int, end: int, ranges: Sequence[Range]) -> Iterator[Range]:
    """Yields what these ranges, which are in order, leave uncovered between `start` and `end`."""
    for covered_start, covered_end in ranges:
        if covered_start < end and start < covered_end:
            if start < covered_start:
                yield start, covered_start
            start = covered_end
    if start < end:
        yield start, end


def _pages_inside(layers: Sequence[Pages], ranges: Sequence[Range]) -> dict[int, int]:
    """Returns, for each window, these layers' current pages that lie in the ranges, which are in order."""
    current = _by_window(layers)
    ends = [end for _, end in ranges]
    for window in current:
        inside = 0
        for start, end in ranges[bisect.bisect_right(ends, window) :]:
            if start >= window + windows.WINDOW_BYTES:
                break
            inside |= windows.pages_between(window, start, end)
        current[window] &= inside
    return current


def _by_window(layers: Sequence[Pages]) -> dict[int, int]:
    current: dict[int, int] = {}
    for layer in layers:
        current[layer.address] = current.get(layer.address, 0) | layer.current
    return current


def _discard_pages(remote: Remote, inherited: dict[int, int], layers: Sequence[Pages]) -> None:
    """Empties the pages that a fork has from its parent, and that it did not have when it was saved."""
    current = _by_window(layers)
    for window, pages in inherited.items():
        for address, size in windows.byte_runs(window, pages & ~current.get(window, 0)):
            remote.call(Call.MADVISE, address, size, mmap.MADV_DONTNEED)


def _pieces(layer: Pages, pages: int) -> Iterator[tuple[int, int, int]]:
    """Yields the offset in the layer's part, the address and the size of each run of some of its pages."""
    for offset, in_window, size in windows.offsets_among(layer.stored, pages):
        yield offset, layer.address + in_window, size
