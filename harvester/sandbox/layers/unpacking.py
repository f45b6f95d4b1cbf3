"""Applies layers to a folder, one upon another, as the OCI image specification describes.

Nothing is ever written through a link. Each entry's folder is resolved within the root, and whatever has the
entry's name is removed first. Owners, devices, set-id bits and extended attributes are dropped.
"""

import errno
import hashlib
import io
import os
import posixpath
import shutil
import stat
import sys
import tarfile
from collections.abc import Sequence
from typing import IO, NamedTuple, Self

from . import IMAGE_IS_AT_FAULT, compression, links

_WHITEOUT = ".wh."
_OPAQUE = ".wh..wh..opq"
_KEPT_MODE = 0o755
"""No other account on the machine may change a file of the image."""
_PIECE_BYTES = 1 << 20
_ZEROS = bytes(_PIECE_BYTES)
_ENTRY_BYTES = 4096
"""Each entry counts as this much besides its content, so that countless empty files meet the limit too."""
_ENTRIES_MAX = 5_000_000
_ENTRIES_BETWEEN_LOOKS = 256
_MEMORY_BYTES_MAX = 2 << 30
_MACHINES_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.EROFS, errno.EACCES)
_MOUNT_FOLDERS = ("dev", "etc", "harvester", "home", "proc", "sys", "tmp")
_MOUNT_FILES = ("etc/group", "etc/hosts", "etc/passwd", "etc/resolv.conf")


class BadImage(Exception):
    """The image could be unpacked on no machine."""


class Limits(NamedTuple):
    unpacked_bytes: int
    reserve_bytes: int
    """This much of the disk must stay free."""


class _StrictHeader(tarfile.TarInfo):
    """Raises for a damaged header, which `tarfile` would take for the end of the archive."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except (tarfile.InvalidHeaderError, tarfile.TruncatedHeaderError) as error:  # type: ignore[attr-defined]
            raise ValueError(error) from None


class Unpacker:
    def __init__(self, root: str, limits: Limits) -> None:
        self._root = root
        self._limits = limits
        self._entries = 0
        self._unpacked_bytes = 0
        self._folder_dates: dict[str, float] = {}
        self._in_this_layer: set[str] = set()
        """A whiteout hides only what lower layers hold, so it spares these paths."""

    def apply(self, layer: io.BufferedReader, digest: str) -> None:
        if hashlib.file_digest(layer, "sha256").hexdigest() != digest:
            raise BadImage(f"the layer sha256:{digest} does not match its digest")
        self._in_this_layer = {self._root}
        try:
            layer.seek(0)
            if compression.decompress(layer).read(1):  # Some tools write an empty layer as no bytes at all.
                layer.seek(0)
                self._apply_archive(compression.decompress(layer))
        except (*compression.ERRORS, tarfile.TarError, OSError, ValueError, OverflowError) as error:
            if isinstance(error, OSError) and error.errno in _MACHINES_FAULTS:
                raise
            raise BadImage(f"the layer sha256:{digest} is malformed: {error}") from None
        except (MemoryError, RecursionError):
            raise BadImage(f"the layer sha256:{digest} has a header or a path of absurd size") from None

    def finish(self) -> None:
        """Adds the usual mount points, which makes each job's sandbox quicker to build, and dates folders."""
        for name in (*_MOUNT_FOLDERS, *_MOUNT_FILES):
            place = os.path.join(self._root, name)
            if os.path.lexists(place) or not self._is_a_real_folder(os.path.dirname(place)):
                continue
            if name in _MOUNT_FOLDERS:
                os.mkdir(place)
            else:
                open(place, "xb").close()
        for folder, date in self._folder_dates.items():
            if self._is_a_real_folder(folder):
                os.utime(folder, (date, date))

    def _is_a_real_folder(self, place: str) -> bool:
        while place != self._root and not os.path.islink(place) and os.path.isdir(place):
            place = os.path.dirname(place)
        return place == self._root

    def _apply_archive(self, stream: IO[bytes]) -> None:
        with tarfile.open(fileobj=stream, mode="r|", encoding="utf-8", tarinfo=_StrictHeader) as archive:
            while member := _next_entry(archive):
                self._count(member)
                self._apply_entry(member, archive)
        while rest := stream.read(_PIECE_BYTES):  # The compression's checksum comes last.
            self._add_to_size(len(rest))

    def _apply_entry(self, member: tarfile.TarInfo, archive: tarfile.TarFile) -> None:
        place = self._locate(member.name)
        folder, name = os.path.split(place)
        if place == self._root or f"/{_WHITEOUT}" in folder.removeprefix(self._root):
            return
        if name.startswith(_WHITEOUT):
            self._apply_whiteout(folder, name)
            return
        self._enter(folder)
        self._in_this_layer.add(place)
        if not (member.isdir() and os.path.isdir(place) and not os.path.islink(place)):
            _remove(place)
        date = max(0, member.mtime)
        if member.isdir():
            os.makedirs(place, exist_ok=True)
            os.chmod(place, member.mode & _KEPT_MODE | stat.S_IRWXU)
            os.utime(place, (date, date))
            self._folder_dates[place] = date
        elif member.issym():
            os.symlink(member.linkname, place)
            os.utime(place, (date, date), follow_symlinks=False)
        elif member.islnk():
            self._link(member, place)
        elif member.isreg() and (content := archive.extractfile(member)):
            _write(content, place)
            os.chmod(place, member.mode & _KEPT_MODE | stat.S_IRUSR)
            os.utime(place, (date, date))

    def _locate(self, name: str) -> str:
        """Returns an entry's place. Links on the way are followed within the root, but not the last part."""
        path = posixpath.normpath(name.lstrip("/"))
        if path.partition("/")[0] == "..":
            raise BadImage(f"a layer has the path {name!r}, which leads out of the image")
        folder, last = posixpath.split(path)
        return self._root if path == "." else os.path.join(links.resolve(self._root, folder), last)

    def _enter(self, folder: str) -> None:
        os.makedirs(folder, exist_ok=True)
        while folder not in self._in_this_layer:
            self._in_this_layer.add(folder)
            folder = os.path.dirname(folder)

    def _link(self, member: tarfile.TarInfo, place: str) -> None:
        target = self._locate(member.linkname)
        if os.path.lexists(target):
            os.link(target, place, follow_symlinks=False)
        elif not member.name.lstrip("./").startswith("dev/"):  # Devices have been left out.
            raise BadImage(
                f"{member.name!r} is a hard link to {member.linkname!r}, which is not in the image"
            )

    def _apply_whiteout(self, folder: str, name: str) -> None:
        if name == _OPAQUE:
            self._enter(folder)
            self._hide_lower_layers(folder)
        elif (hidden := name.removeprefix(_WHITEOUT)) in ("", ".", ".."):
            raise BadImage(f"a layer has the whiteout {name!r}, which names no file")
        else:
            self._hide_lower_layers(os.path.join(folder, hidden))

    def _hide_lower_layers(self, place: str) -> None:
        if place not in self._in_this_layer:
            _remove(place)
        elif os.path.isdir(place) and not os.path.islink(place):
            for name in os.listdir(place):
                self._hide_lower_layers(os.path.join(place, name))

    def _count(self, member: tarfile.TarInfo) -> None:
        self._entries += 1
        if self._entries > _ENTRIES_MAX:
            raise BadImage(f"it has over {_ENTRIES_MAX:,} files")
        if member.size < 0:
            raise tarfile.ReadError("a file has a negative size")
        self._add_to_size(_ENTRY_BYTES + member.size)
        is_time_to_look = member.size >= _PIECE_BYTES or self._entries % _ENTRIES_BETWEEN_LOOKS == 1
        if is_time_to_look and shutil.disk_usage(self._root).free - member.size < self._limits.reserve_bytes:
            raise OSError(errno.ENOSPC, "its disk would be down to the owner's reserve")

    def _add_to_size(self, size: int) -> None:
        self._unpacked_bytes += size
        if self._unpacked_bytes > self._limits.unpacked_bytes:
            raise BadImage(
                f"it unpacks to over {self._limits.unpacked_bytes:,} bytes, the machine's max-disk"
            )


def _next_entry(archive: tarfile.TarFile) -> tarfile.TarInfo | None:
    archive.members.clear()  # type: ignore[attr-defined]  # It would keep every header in memory.
    try:
        return archive.next()
    except tarfile.ReadError as error:
        if str(error) == "unexpected end of data":  # umoci does not pad a layer's last file.
            return None
        raise


def _write(content: IO[bytes], place: str) -> None:
    """Leaves a hole for each long run of zeros."""
    with open(place, "xb") as file:
        while piece := content.read(_PIECE_BYTES):
            if piece == _ZEROS:
                file.truncate(file.seek(_PIECE_BYTES, os.SEEK_CUR))
            else:
                file.write(piece)


def _remove(place: str) -> None:
    if os.path.isdir(place) and not os.path.islink(place):
        shutil.rmtree(place)
    elif os.path.lexists(place):
        os.unlink(place)


def unpack(root: str, layers: Sequence[str], limits: Limits) -> None:
    """Unpacks these files, each of which is named by its digest."""
    unpacker = Unpacker(root, limits)
    for layer in layers:
        with open(layer, "rb") as file:
            unpacker.apply(file, os.path.basename(layer))
    unpacker.finish()


def main(root: str, unpacked_bytes: str, reserve_bytes: str, *layers: str) -> None:
    """Runs as a program, whose last line of output says why it has failed."""
    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES_MAX, _MEMORY_BYTES_MAX))
    try:
        unpack(root, layers, Limits(int(unpacked_bytes), int(reserve_bytes)))
    except BadImage as error:
        print(error)
        sys.exit(IMAGE_IS_AT_FAULT)
    except OSError as error:
        sys.exit(error.strerror)
