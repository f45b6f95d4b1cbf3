"""Lists each file that the job has open or mapped, and decides how it gets to the next machine."""

import os
import stat
import sys
from collections.abc import Hashable

assert sys.platform == "linux"

from harvester_checkpoint.process.errors import Postponed, Refused
from harvester_checkpoint.process.files import contents, system_v
from harvester_checkpoint.process.files.deleted_files import IN_MEMORY_PREFIXES, DeletedFileReader
from harvester_checkpoint.process.files.folders import OwnFolders, is_within
from harvester_checkpoint.process.files.system_files import SystemFileStore
from harvester_checkpoint.process.image.parts import ImageWriter
from harvester_checkpoint.process.image.records import NamedFile, ShareFile, Source
from harvester_checkpoint.process.kernel.calls import PAGE_BYTES
from harvester_checkpoint.process.kernel.procfs import DELETED, Region
from harvester_checkpoint.process.plan import Plan
from harvester_checkpoint.process.tasks.remote import Remote

KERNELS_FOLDERS = ("/proc", "/sys", "/dev")
_STATELESS_DEVICES = {os.makedev(1, minor) for minor in (3, 5, 7, 8, 9)}
"""These are /dev/null, /dev/zero, /dev/full, /dev/random and /dev/urandom."""
_GPU_DEVICES = ("/dev/nvidia", "/dev/dri/", "/dev/kfd", "/dev/dxg")
_TERMINALS = ("/dev/pts/", "/dev/ptmx", "/dev/tty")

_Entry = NamedFile | ShareFile | DeletedFileReader | str | int
"""A string is the path of a system file, and an integer the id of a System V segment."""


class Catalogue:
    """Gives each file a position while the job is halted. `save` then stores what must travel."""

    def __init__(self, plan: Plan, folders: OwnFolders, agents_file: str) -> None:
        """`agents_file` is one that a job may map, and that every agent provides."""
        self.paths: list[str] = []
        """These are the paths of all the files that have one."""
        self._plan = plan
        self._folders = folders
        self._agents_file = agents_file
        self._entries: list[_Entry] = []
        self._positions: dict[Hashable, int] = {}
        self._segment_sizes = system_v.segment_sizes()
        for segment_id in self._segment_sizes:
            self._add(segment_id, segment_id)

    def add_open(self, link: str, *, may_write: bool = False) -> int:
        """Adds the file that a link in /proc leads to: a descriptor's, an executable or a working folder."""
        path = os.readlink(link)
        status = os.stat(link)
        if live_path := self._live_path(path, status.st_ino):
            return self._add_named(live_path, may_write)
        if not stat.S_ISREG(status.st_mode) or is_within(path, ["/proc"]):
            raise Postponed(f"uses {path.removesuffix(DELETED)}, which has been removed")
        position, reader = self._add_deleted(path, status.st_ino)
        reader.handle = link
        return position

    def add_mapped(self, remote: Remote, region: Region) -> int:
        if region.path.startswith(system_v.PATH_PREFIX):
            size = self._segment_sizes[region.inode]
            if region.offset or region.end - region.start != size + -size % PAGE_BYTES:
                raise Refused("maps only part of a System V segment")
            return self._positions[region.inode]
        if not region.path.startswith(("/", "[anon_shmem:")):
            raise Refused(f"uses {kind_of(region.path)}")
        if live_path := self._live_path(region.path, region.inode):
            return self._add_named(live_path, region.is_shared and "mw" in region.flags)
        position, reader = self._add_deleted(region.path, region.inode)
        reader.add_mapping(remote, region)
        return position

    def deleted_files(self) -> dict[int, str]:
        """Returns a link in /proc for each deleted file that is open, by its position."""
        readers = (
            (position, each)
            for position, each in enumerate(self._entries)
            if isinstance(each, DeletedFileReader)
        )
        return {position: reader.handle for position, reader in readers if reader.handle}

    def save(self, writer: ImageWriter, system_files: SystemFileStore) -> tuple[Source, ...]:
        def source_of(entry: _Entry) -> Source:
            if isinstance(entry, str):
                return system_files.record(entry, writer)
            if isinstance(entry, int):
                return system_v.save(entry, writer)
            return entry.save(writer) if isinstance(entry, DeletedFileReader) else entry

        return tuple(map(source_of, self._entries))

    def _live_path(self, path: str, inode: int) -> str | None:
        """Returns a name that the file still has. `sem_open`, for one, maps a name that it then removes."""
        if not path.startswith("/"):
            return None
        if not path.endswith(DELETED) or (os.path.lexists(path) and os.lstat(path).st_ino == inode):
            return path
        return self._folders.path_of(inode) if self._folders.holds(path) else None

    def _add_named(self, path: str, may_write: bool) -> int:
        if (path, may_write) not in self._positions:
            self.paths.append(path)
            self._add((path, may_write), self._entry_for(path, may_write))
        return self._positions[path, may_write]

    def _entry_for(self, path: str, may_write: bool) -> _Entry:
        status = os.lstat(path)
        is_a_device = stat.S_ISCHR(status.st_mode) or stat.S_ISBLK(status.st_mode)
        if is_a_device and not (stat.S_ISCHR(status.st_mode) and status.st_rdev in _STATELESS_DEVICES):
            raise Refused(f"uses {kind_of(path)}")
        is_found_again = self._folders.holds(path) or is_within(path, (*KERNELS_FOLDERS, self._agents_file))
        if is_found_again or not stat.S_ISREG(status.st_mode):
            return NamedFile(path)
        if is_within(path, self._plan.shares):
            digest = None if may_write else contents.first_bytes_digest(path, status.st_size)
            return ShareFile(path, status.st_size, digest)
        return path

    def _add_deleted(self, path: str, inode: int) -> tuple[int, DeletedFileReader]:
        path = path.removesuffix(DELETED) if path.startswith("/") else "/dev/zero"
        key = inode, "" if path.startswith(IN_MEMORY_PREFIXES) else os.path.dirname(path)
        if key not in self._positions:
            self._add(key, DeletedFileReader(path))
        reader = self._entries[self._positions[key]]
        assert isinstance(reader, DeletedFileReader)
        return self._positions[key], reader

    def _add(self, key: Hashable, entry: _Entry) -> None:
        self._positions[key] = len(self._entries)
        self._entries.append(entry)


def is_a_system_file(path: str, plan: Plan) -> bool:
    """Tells, without looking through the job's folders, whether a mapped file may be the machine's."""
    is_elsewhere = is_within(path, (*plan.own_folders, *plan.shares, *KERNELS_FOLDERS))
    return not is_elsewhere and os.path.isfile(path)


def kind_of(name: str) -> str:
    """Says in a user's words what a device or one of the kernel's anonymous files is."""
    if name.startswith(_GPU_DEVICES):
        return f"a GPU ({name})"
    if name.startswith(_TERMINALS):
        return f"a terminal ({name})"
    if name.startswith("/dev/"):
        return f"the device {name}"
    return name.removeprefix("anon_inode:").removesuffix(DELETED).strip("[]")
