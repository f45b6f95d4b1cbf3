"""Installs the shims of resumed processes, and remembers them for the next save.

Shims are mapped from files in memory whose names hold a number. So the engine recognises them in any later
fork of the process, and knows that they are gone once it has run another program.
"""

import mmap
import os
import re
import struct
import sys
from collections.abc import Iterator, Mapping, Sequence

assert sys.platform == "linux"

from harvester_checkpoint.process.descriptors.passing import DescriptorChannel
from harvester_checkpoint.process.files.provider import FileProvider
from harvester_checkpoint.process.image import records
from harvester_checkpoint.process.image.records import (
    Generation,
    Job,
    KnownFile,
    Program,
    Shims,
    SystemVSegment,
)
from harvester_checkpoint.process.kernel import procfs, xstate
from harvester_checkpoint.process.kernel.calls import PAGE_BYTES, Call, file_in_memory
from harvester_checkpoint.process.kernel.procfs import Region
from harvester_checkpoint.process.shims import glibc, machine_code, translation, vdso
from harvester_checkpoint.process.shims.translation import Translation
from harvester_checkpoint.process.tasks import threads
from harvester_checkpoint.process.tasks.remote import MAP_FIXED_NOREPLACE, Remote

_NAME = "harvester-shims-"
_PATH = re.compile(rf"/memfd:{_NAME}(\d+) \(deleted\)")
_READ_EXECUTE = mmap.PROT_READ | mmap.PROT_EXEC
_JUMP_RANGE_BYTES = 1 << 30
_AT_BASE = 7
_ROOM_BESIDE_XSAVE_AREA_BYTES = 256


def is_a_shim(region: Region) -> bool:
    return _PATH.fullmatch(region.path) is not None


class ShimRegistry:
    def __init__(self) -> None:
        self.moves = 0
        self._translations = {0: Translation()}
        self._installed: dict[int, Shims] = {}
        self._vdsos: list[bytes] = []

    def of_process(self, remote: Remote, regions: Sequence[Region]) -> Shims:
        for region in regions:
            if found := _PATH.fullmatch(region.path):
                return self._installed[int(found[1])]
        start, end = procfs.vdso_of(remote.pid)
        if (image := remote.read(start, end - start)) not in self._vdsos:
            self._vdsos.append(image)
        return Shims(start, self._vdsos.index(image), self.moves)

    @property
    def vdsos(self) -> tuple[bytes, ...]:
        return tuple(self._vdsos)

    def translation(self, generation: int) -> Translation:
        return self._translations[generation]

    def describe_generations(
        self, numbers: Sequence[int], paths: Sequence[str], deleted: Mapping[int, str]
    ) -> tuple[tuple[Generation, ...], tuple[KnownFile, ...]]:
        translations = [self._translations[number] for number in numbers]
        files = (
            KnownFile(place, tuple(each.file(true) for each in translations))
            for place, true in translation.identities_of(paths, deleted)
        )
        return tuple(Generation(number, self._translations[number].ticks()) for number in numbers), tuple(
            files
        )

    def resume(self, job: Job, files: FileProvider) -> None:
        """Works out the translations, once all of the job's files are in place."""
        self.moves = job.moves + 1
        self._vdsos = list(job.vdsos)
        now = translation.true_ticks()
        earlier = {number: Translation(self.moves, ticks - now) for number, ticks in job.generations}
        old = dict(job.known_files)
        paths = [place for place in old if isinstance(place, str)]
        deleted = {place: files.path(place) for place in old if isinstance(place, int)}
        for place, true in translation.identities_of(paths, deleted):
            for each, identity in zip(earlier.values(), old[place], strict=True):
                each.add_file(true, identity)
        for kin, state in job.processes:
            if isinstance(state, Program):
                cpu_times = earlier[state.shims.generation].cpu_times
                cpu_times[threads.PROCESS, kin.pid] = state.cpu_time
                cpu_times[threads.CHILDREN, kin.pid] = state.childrens_cpu_time
                cpu_times.update({(threads.THREAD, each.tid): each.cpu_time for each in state.threads})
        self._translations = earlier | {self.moves: Translation()}

    def installer(self, job: Job, files: FileProvider, channel: DescriptorChannel) -> "ShimInstaller":
        return ShimInstaller(job, files, channel, self._translations, self._installed)


class ShimInstaller:
    def __init__(
        self,
        job: Job,
        files: FileProvider,
        channel: DescriptorChannel,
        translations: Mapping[int, Translation],
        installed: dict[int, Shims],
    ) -> None:
        self._job = job
        self._files = files
        self._channel = channel
        self._tables = {number: translations[number].code_and_table() for number, _ in job.generations}
        self._installed = installed
        self._findings: dict[tuple[int | None, int, int], glibc.Findings] = {}

    def install(self, remote: Remote, program: Program) -> None:
        shims = program.shims
        for address, original in shims.patches:
            remote.write(address, original)
        table = self._tables[shims.generation]
        old_vdso = self._job.vdsos[shims.vdso]
        stand_in = self._map(remote, shims.vdso_address - PAGE_BYTES, bytes(PAGE_BYTES + len(old_vdso)))
        code = self._map(remote, 0, table)
        start, end = procfs.vdso_of(remote.pid)
        remote.write(stand_in, vdso.stand_in(old_vdso, remote.read(start, end - start), start, code))
        patches: list[tuple[int, bytes]] = []
        for library in self._libraries(remote, program):
            key = library.file, library.offset, library.end - library.start
            if key not in self._findings:
                self._findings[key] = glibc.search(remote.read(library.start, library.end - library.start))
            patches += self._divert(remote, library, self._findings[key].sites, code)
            if xstate.area_bytes() > self._job.xsave_bytes:
                for offset in self._findings[key].xsave_sizes:
                    _make_room_for_registers(remote, library.start + offset)
        self._installed[remote.pid] = shims._replace(patches=tuple(patches))

    def _libraries(self, remote: Remote, program: Program) -> Iterator[records.Mapping]:
        """Yields the mappings that hold code of the C library or of its dynamic linker."""
        mappings = program.memory.mappings
        is_static = not dict(struct.iter_unpack("QQ", program.memory.auxiliary_vector)).get(_AT_BASE)
        own = next((each for each in mappings if each.file == program.executable), None)
        has_it_linked_in = is_static and own and glibc.PROGRAMS_NOTE in remote.read(own.start, PAGE_BYTES)
        for mapping in mappings:
            if mapping.file is None or mapping.protection != _READ_EXECUTE or mapping.is_shared:
                continue
            source = self._files.source(mapping.file)
            is_the_library = not isinstance(source, SystemVSegment) and glibc.LIBRARY.search(source.path)
            if is_the_library or (has_it_linked_in and mapping.file == program.executable):
                yield mapping

    def _divert(
        self, remote: Remote, library: records.Mapping, sites: Sequence[glibc.Site], code: int
    ) -> Iterator[tuple[int, bytes]]:
        """Sends these sites through trampolines, and yields each one's address with the bytes that it had."""
        if not sites or (address := _free_page_near(remote.pid, library.start)) is None:
            return
        trampolines = b""
        for site in sites:
            source = library.start + site.offset
            target = address + len(trampolines)
            trampolines += glibc.trampoline(site, library.start, target, code)
            remote.write(source, machine_code.jump(source, target))
            yield source, machine_code.load_call_number(site.number)
        self._map(remote, address, trampolines)

    def _map(self, remote: Remote, address: int, content: bytes) -> int:
        """Maps some code at an address, or anywhere if that is 0."""
        flags = mmap.MAP_PRIVATE | (MAP_FIXED_NOREPLACE if address else 0)
        with open(file_in_memory(f"{_NAME}{remote.pid}"), "wb", buffering=0) as file:
            os.write(file.fileno(), content)
            with self._channel.lend(remote, file.fileno()) as number:
                return remote.call(Call.MMAP, address, len(content), _READ_EXECUTE, flags, number, 0)


def _free_page_near(pid: int, address: int) -> int | None:
    """Finds a page just below some mapping, where neither a stack nor the heap will grow."""
    regions = procfs.regions(pid)
    ends = {region.end for region in regions}
    free = (each.start - PAGE_BYTES for each in regions if each.start not in ends and each.path != "[stack]")
    nearest = min(free, key=lambda page: abs(page - address))
    return nearest if abs(nearest - address) < _JUMP_RANGE_BYTES else None


def _make_room_for_registers(remote: Remote, address: int) -> None:
    """Has the dynamic linker reserve enough stack for this processor's registers when it binds a function."""
    needed = xstate.area_bytes() + _ROOM_BESIDE_XSAVE_AREA_BYTES
    if 0 < int.from_bytes(remote.read(address, 8), "little") < needed:
        remote.write(address, struct.pack("Q", needed + -needed % 64))
