"""Provides each of a saved job's files on this machine, as it was on the last."""

import functools
import os
import sys
from collections.abc import Container, Sequence

assert sys.platform == "linux"

from harvester_checkpoint.process.errors import Unloadable
from harvester_checkpoint.process.files import contents, deleted_files, system_v
from harvester_checkpoint.process.files.folders import is_within
from harvester_checkpoint.process.image.parts import ImageReader
from harvester_checkpoint.process.image.records import (
    DeletedFile,
    ShareFile,
    Source,
    SystemFile,
    SystemVSegment,
)
from harvester_checkpoint.process.kernel.calls import Call, call

_MS_BIND = 0x1000


class FileProvider:
    def __init__(
        self,
        sources: Sequence[Source],
        mapped: Container[int | None],
        image: ImageReader,
        own_folders: Sequence[str],
        copies: str,
    ) -> None:
        """A file system in memory is mounted at `copies`, if any system file differs here."""
        self._sources = sources
        self._mapped = mapped
        self._image = image
        self._own_folders = own_folders
        self._copies = copies
        self._has_copies = False
        self._deleted: dict[int, int] = {}
        self._paths = [self._provide(position, source) for position, source in enumerate(sources)]

    def source(self, file: int) -> Source:
        return self._sources[file]

    def path(self, file: int) -> str:
        return self._paths[file]

    def path_to_run(self, file: int) -> str:
        """Returns a path by which a new process can run a file, though it may not open init's descriptors."""
        source = self._sources[file]
        if not isinstance(source, DeletedFile):
            return self._paths[file]
        return self._copy(file, source.path, source.part, source.extents)

    def open(self, file: int, flags: int) -> int:
        try:
            return os.open(self._paths[file], flags & ~os.O_NOFOLLOW if file in self._deleted else flags)
        except OSError as error:
            raise Unloadable(f"{self._paths[file]} cannot be opened here: {error.strerror}") from None

    def finish(self) -> None:
        """Leaves the files to the job, once it has all of its descriptors and mappings."""
        for position, source in enumerate(self._sources):
            if isinstance(source, DeletedFile):
                deleted_files.seal(source, self._deleted[position])
                os.close(self._deleted[position])
            elif isinstance(source, SystemVSegment) and source.is_removed:
                system_v.remove(source)

    def _provide(self, position: int, source: Source) -> str:
        match source:
            case SystemVSegment():
                system_v.restore(source, self._image.open(source.part))
                return ""
            case DeletedFile():
                part = self._image.open(source.part)
                self._deleted[position] = deleted_files.make(source, part, self._folder_for(source.path))
                return f"/proc/self/fd/{self._deleted[position]}"
            case ShareFile():
                _check_share(source)
            case SystemFile() if not is_the_same_here(source):
                return self._substitute(position, source)
        return source.path

    def _folder_for(self, path: str) -> str | None:
        """Returns a deleted file's folder, or the nearest that is left, if it is the job's."""
        folder = os.path.dirname(path)
        while is_within(folder, self._own_folders):
            if os.path.isdir(folder):
                return folder if os.access(folder, os.W_OK) else None
            folder = os.path.dirname(folder)
        return None

    def _substitute(self, position: int, source: SystemFile) -> str:
        """Gives the job its own version of a file.

        A program or a library also takes the place of this machine's, so that it suits what is loaded later.
        """
        if source.part is None:
            raise Unloadable(f"{source.path} is not the same file here")
        copy = self._copy(position, source.path, source.part, ((0, source.size),))
        if position not in self._mapped or not os.path.isfile(source.path):
            return copy
        call(Call.MOUNT, os.fsencode(copy), os.fsencode(source.path), 0, _MS_BIND, 0)
        return source.path

    def _copy(self, position: int, path: str, part: int, extents: tuple[tuple[int, int], ...]) -> str:
        if not self._has_copies:
            call(Call.MOUNT, b"copies", os.fsencode(self._copies), b"tmpfs", 0, 0)
            self._has_copies = True
        os.makedirs(folder := f"{self._copies}/copy-{position}", exist_ok=True)
        copy = os.path.join(folder, os.path.basename(path))
        if not os.path.exists(copy):
            with open(os.open(copy, os.O_WRONLY | os.O_CREAT, 0o555), "wb", buffering=0) as file:
                contents.copy_extents(self._image.open(part), extents, file.fileno())
        return copy


def is_the_same_here(source: SystemFile) -> bool:
    if not os.path.isfile(source.path):
        return False
    status = os.stat(source.path)
    return (
        status.st_size == source.size
        and _digest(source.path, status.st_ino, status.st_ctime_ns) == source.digest
    )


@functools.cache
def _digest(path: str, *_stamp: int) -> bytes:
    return contents.digest_of(contents.whole_file(path))


def _check_share(source: ShareFile) -> None:
    """A file may have grown, as a log does, since the job or others may have written to it after the save."""
    if not os.path.isfile(source.path):
        raise Unloadable(f"it has {source.path} open, which is missing here")
    has_shrunk = os.path.getsize(source.path) < source.size
    digest = source.first_bytes_digest
    if has_shrunk or digest not in (None, contents.first_bytes_digest(source.path, source.size)):
        raise Unloadable(f"it has {source.path} open, which is not the same file here")
