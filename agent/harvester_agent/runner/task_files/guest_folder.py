"""Changes files in one of a guest's folders. Neither a path of the job's nor a link can lead out of it."""

import errno
import os
import shutil
import stat
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from harvester.jobs import links
from harvester_checkpoint.store import paths, trees


class GuestFolder:
    """A place is a path from the top of the folder, with `/` between its names. No link is followed."""

    def __init__(self, root: Path) -> None:
        self._root = root
        status = os.stat(root)
        is_ours = sys.platform == "win32" or status.st_uid == os.getuid()
        self._owner = None if is_ours else (status.st_uid, status.st_gid)

    def status(self, place: str) -> os.stat_result:
        with self._reach(place) as (name, parent):
            return os.lstat(name, dir_fd=parent)

    def resolve(self, place: str) -> str:
        """Returns the place to which any links on the way lead, if that is inside this folder."""

        def target_of(inner: str) -> str | None:
            with self._reach(inner) as (name, parent):
                is_link = stat.S_ISLNK(os.lstat(name, dir_fd=parent).st_mode)
                return os.readlink(name, dir_fd=parent) if is_link else None

        return links.resolve(place, target_of, self._root.as_posix())

    def names_in(self, place: str) -> list[str]:
        _check(place)
        with paths.folder_inside(self._root, place) as folder:
            return sorted(os.listdir(folder))

    def walk(self, place: str) -> Iterator[tuple[str, os.stat_result]]:
        """Yields what lies at a place and below it, each after its folder."""
        pending = [place]
        while pending:
            yield (place := pending.pop()), (status := self.status(place))
            if stat.S_ISDIR(status.st_mode):
                pending += (f"{place}/{name}" for name in self.names_in(place))

    def make_folders(self, place: str) -> None:
        """Makes a folder and those that lead to it, unless they exist."""
        names = place.split("/") if place else []
        for count in range(1, len(names) + 1):
            with self._reach("/".join(names[:count])) as (name, parent), suppress(FileExistsError):
                os.mkdir(name, dir_fd=parent)
                self._give(name, parent)

    def open(self, place: str, flags: int) -> int:
        """Opens a plain file. One that is to be written has no second name, which could be anywhere."""
        with self._reach(place) as (name, parent):
            descriptor = os.open(name, flags | paths.SAFE_OPEN_FLAGS, 0o666, dir_fd=parent)
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode) or (flags & os.O_WRONLY and status.st_nlink > 1):
            os.close(descriptor)
            raise OSError(errno.EINVAL, "it is not a plain file", place)
        if self._owner and flags & os.O_CREAT and sys.platform != "win32":
            os.fchown(descriptor, *self._owner)
        return descriptor

    def copy(self, place: str, other: "GuestFolder", other_place: str, added_mode: int = 0) -> None:
        """Copies a file with its mode and date, or a link as it is, in place of any that is there."""
        status = self.status(place)
        with other._reach(other_place) as (name, parent):
            with suppress(FileNotFoundError):
                os.unlink(name, dir_fd=parent)
            if stat.S_ISLNK(status.st_mode):
                with self._reach(place) as (link, beside):
                    os.symlink(os.readlink(link, dir_fd=beside), name, dir_fd=parent)
                other._give(name, parent)
                return
        with (
            open(self.open(place, os.O_RDONLY), "rb", buffering=0) as source,
            open(other.open(other_place, os.O_WRONLY | os.O_CREAT | os.O_EXCL), "wb") as copy,
        ):
            shutil.copyfileobj(source, copy)
            copy.flush()
            target = str(other._root / other_place) if sys.platform == "win32" else copy.fileno()
            trees.set_attributes(target, status.st_mode & 0o777 | added_mode, status.st_mtime_ns)

    def move(self, place: str, other: "GuestFolder", other_place: str) -> None:
        with self._reach(place) as (name, parent), other._reach(other_place) as (new_name, new_parent):
            os.replace(name, new_name, src_dir_fd=parent, dst_dir_fd=new_parent)

    def _reach(self, place: str) -> AbstractContextManager[tuple[str, int | None]]:
        _check(place)
        return paths.inside(self._root, place)

    def _give(self, name: str, parent: int | None) -> None:
        if self._owner and sys.platform != "win32":
            os.chown(name, *self._owner, dir_fd=parent, follow_symlinks=False)


def _check(place: str) -> None:
    if "\0" in place or not {"", ".", ".."}.isdisjoint(place.split("/")):
        raise OSError(errno.EINVAL, "it is no path inside the job's folder", place)
