"""A guest's folders on this machine's disk.

The guest can write only inside `work`, `home`, `temporary` and `shared_memory`, and to two files in
`control`. It cannot replace any of those with a link, and what lies inside them is only ever reached through
`trees`.

In a manifest, the content of `home` appears as one more folder of `work`, so it is saved, inherited and
brought back like any other file.
"""

import contextlib
import errno
import os
import sys
import time
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from harvester.host import paths
from harvester.jobs import changes
from harvester.model import AttemptKey
from harvester_agent.checkpointing import image_pipe
from harvester_agent.runner.aliases import Aliases
from harvester_agent.runner.cache import download_folders
from harvester_checkpoint import control
from harvester_checkpoint.store import disk, trees
from harvester_checkpoint.store import paths as store_paths
from harvester_checkpoint.store.blobs import ReadChunk, join
from harvester_checkpoint.store.manifest import Entry, File, Manifest

ROOT = paths.WORKSPACES
TEMPORARY = Path("/tmp")
SHARED_MEMORY = Path("/dev/shm")
"""A guest that has a file system of its own sees its two scratch folders at these paths."""
PYTHON_CACHE = "__pycache__"
RESTART_FILE = ".harvester-restart"
"""A job asks to start again by creating this in its temporary folder, which its checkpoints hold."""
_TAKEOVER_TRIES_MAX = 1000


class Workspace:
    """One attempt's folders. Their usual path is the same on every machine, for guests that see real paths.

    A prepared attempt's workspace begins at another path, since the job may be running at the usual one under
    another agent on this host. A workspace is deleted at that other path too.
    """

    def __init__(self, key: AttemptKey, *, aside: bool = False, root: Path = ROOT) -> None:
        self._attempt = key.attempt
        self._home_name = changes.home_folder_of(key.job)
        self.home_name = self._home_name.decode()
        self._work_aliases = Aliases()
        self._home_aliases = Aliases(f"{self.home_name}/")
        self._usual = root / f"harvester-{key.home}-{key.job}-{key.task}"
        self.usual_work = self._usual / "work"
        self._aside = Path(f"{self._usual}.{key.attempt}")
        self._locate(self._aside if aside else self._usual)

    @property
    def is_ours(self) -> bool:
        """Says whether the folder is still this attempt's.

        On a shared host, a later attempt may have taken it over.
        """
        return _exists_for_this_account(self.path) and self.claim.exists()

    @property
    def has_restart_file(self) -> bool:
        return os.path.lexists(self.temporary / RESTART_FILE)

    def remove_restart_file(self) -> None:
        disk.remove(self.temporary / RESTART_FILE)

    def create(self) -> None:
        _vacate(self.path)
        self.path.mkdir(mode=0o700)
        for folder in (self.work, self.home, self.packages, self.control, self.image, *self._scratch):
            folder.mkdir()
        for file in (self.claim, self.stdin):
            file.touch()
        open_takeover_pipe(self.takeover_pipe)
        image_pipe.create(self.image_pipe)
        self._flag.write_bytes(bytes(control.ENGINES_FLAG + 1))

    def take_usual_place(self, *, by_force: bool) -> bool:
        if self.path != self._usual and (by_force or not os.path.lexists(self._usual)):
            _vacate(self._usual)
            self._locate(self.path.rename(self._usual))
        return self.path == self._usual

    def set_aside(self) -> None:
        if self.is_ours:
            self._locate(self.path.rename(self._aside))

    def write_runtime_config(self, runtime_config: control.RuntimeConfig) -> None:
        (self.control / control.CONFIG_FILE).write_bytes(runtime_config.encode())

    def clear_temporary(self) -> None:
        for folder in self._scratch:
            disk.remove(folder)
            folder.mkdir()

    def clear_way_to(self, mount_points: Iterable[Path]) -> None:
        """Deletes any link or file in the scratch folders that lies on the way to a mount point.

        Whatever makes the mount point would follow a link. None of the guest's processes may be left.
        """
        for mount_point in mount_points:
            for seen_as, folder in zip((TEMPORARY, SHARED_MEMORY), self._scratch, strict=True):
                for name in (
                    mount_point.relative_to(seen_as).parts if mount_point.is_relative_to(seen_as) else ()
                ):
                    folder /= name
                    if os.path.lexists(folder) and (folder.is_symlink() or not folder.is_dir()):
                        folder.unlink()

    def walk_scratch(self, wanted: Callable[[trees.ScannedFile], bool]) -> Iterator[trees.ScannedFile]:
        """Yields the scratch files, each inside a folder that is named as its scratch folder is."""
        for folder in self._scratch:
            if os.listdir(folder):
                yield trees.ScannedFile(folder.name, str(folder), os.stat(folder))
                yield from trees.walk(folder, wanted, f"{folder.name}/")

    def unpack_scratch(self, entries: Sequence[Entry], read: ReadChunk) -> None:
        """Adds entries from `walk_scratch`. Whatever else is there stays, since it may be a mount point."""
        for folder in self._scratch if entries else ():
            trees.restore(folder, _inside(entries, os.fsencode(folder.name)), read, is_spared=lambda _: True)

    def remove(self) -> None:
        # No other attempt uses the path aside, where a deletion that was cut short may have taken the claim.
        if self.is_ours or (self.path == self._aside and _exists_for_this_account(self.path)):
            disk.remove(self.path)

    def is_flag_mapped_by(self, pids: Iterable[int]) -> bool:
        """Says whether one of these processes has called `harvester.state()`, which maps the flag."""
        ending = os.fsencode(f"/{self.control.name}/{control.FLAG_FILE}\n")
        for pid in pids:
            with contextlib.suppress(OSError):
                if ending in Path(f"/proc/{pid}/maps").read_bytes():
                    return True
        return False

    def raise_flag(self, value: int, offset: int = 0) -> None:
        with open(self._flag, "r+b") as flag:
            flag.seek(offset)
            flag.write(bytes([value]))

    def unpack(
        self,
        manifest: Manifest,
        read: ReadChunk,
        holds: Callable[[trees.ScannedFile, File], bool] = lambda *_: False,
        place: trees.Place = lambda *_: False,
        *,
        keeps_downloads: bool = False,
    ) -> None:
        def is_spared(found: trees.ScannedFile) -> bool:
            return keeps_downloads and found.is_folder and found.path in download_folders.PARENTS

        self.check_ours()
        trees.restore(self.work, self._in_work_folder(manifest.entries), read, holds, place=place)
        trees.restore(self.home, _inside(manifest.entries, self._home_name), read, holds, is_spared, place)
        self.create_aliases()
        if manifest.packages:
            trees.restore(self.packages, manifest.packages, read)
        if manifest.stdin is not None:
            with open(self.stdin, "wb") as file:
                file.writelines(join(manifest.stdin, read))

    def add_alias(self, place: Path, target: Path, *, is_at_home: bool = False) -> None:
        """Makes a link in the job's folder or its home, and keeps it there and out of every walk."""
        (self._home_aliases if is_at_home else self._work_aliases).add(place, target)
        self.create_aliases()

    def update(self, entries: Sequence[Entry], deleted: Container[bytes], read: ReadChunk) -> None:
        """Writes some entries and deletes some paths, whose folders must be among the entries."""

        def restore(root: Path, prefix: bytes, inside: Iterable[Entry]) -> None:
            trees.restore(
                root, inside, read, is_spared=lambda found: prefix + os.fsencode(found.path) not in deleted
            )

        self.check_ours()
        restore(self.work, b"", self._in_work_folder(entries))
        restore(self.home, self._home_name + b"/", _inside(entries, self._home_name))

    def walk(
        self,
        wanted: Callable[[trees.ScannedFile], bool],
        on_other: Callable[[trees.ScannedFile], None] = lambda _: None,
    ) -> Iterator[trees.ScannedFile]:
        """Yields the guest's files under their paths in a manifest. An empty home is left out."""
        yield from trees.walk_below(self.top(), self._work_aliases.hiding(wanted), "", on_other)
        yield from self._walk_home(wanted, on_other)

    def walk_only(
        self,
        touched: Iterable[str],
        may_enter: Callable[[trees.ScannedFile], bool],
        wanted: Callable[[trees.ScannedFile], bool],
        on_other: Callable[[trees.ScannedFile], None],
    ) -> Iterator[trees.ScannedFile]:
        """Works as `walk` does, but in the job's folder it takes only these paths and those of aliases."""
        wanted_here = self._work_aliases.hiding(wanted)
        for found in self.look_up({*touched, *self.alias_folders()} - {""}):
            if found.is_other:
                on_other(found)
            elif wanted_here(found):
                yield found
                if found.is_folder and may_enter(found):
                    yield from trees.walk_below(found, wanted_here, f"{found.path}/", on_other)
        yield from self._walk_home(wanted, on_other)

    def alias_folders(self) -> list[str]:
        """Returns the folders in the job's folder that are there only for aliases."""
        return self._work_aliases.own_folders()

    def look_up(self, inner_paths: Iterable[str]) -> Iterator[trees.ScannedFile]:
        """Yields those of these paths in the job's folder that exist, each after the folders above it."""
        for path in sorted(inner_paths):
            if found := trees.look_up(self._real_work, path):
                yield found

    def top(self) -> trees.ScannedFile:
        """Returns the job's folder itself."""
        return trees.ScannedFile("", self._real_work, os.stat(self._real_work))

    def is_at_home(self, path: str) -> bool:
        return path.partition("/")[0] == self.home_name

    def place_of(self, path: str) -> tuple[Path, str]:
        """Returns the folder that holds what has this path in a manifest, and the path from there."""
        top, _, inner = path.partition("/")
        return (self.home, inner or ".") if top == self.home_name else (self.work, path or ".")

    def is_alias(self, path: str) -> bool:
        """Tells whether `walk` leaves out this path, because `add_alias` has made it."""
        root, inner = self.place_of(path)
        return (self._work_aliases if root == self.work else self._home_aliases).is_alias(root, inner)

    def is_a_cache(self, found: trees.ScannedFile) -> bool:
        """Tells whether this is a folder of caches or settings, which is no part of a job's result."""
        is_at_home = changes.is_for_settings(os.fsencode(found.path), self._home_name)
        return found.name == PYTHON_CACHE or (is_at_home and found.is_folder)

    def delete(self, path: str) -> None:
        """Deletes what `walk` has yielded under this path, except for the folders of downloads."""
        top, _, inner = path.partition("/")
        if top != self.home_name:
            trees.delete(self.work, path)
        else:
            for each in [inner] if inner else os.listdir(self.home):
                self._delete_at_home(each)
        self.create_aliases()

    def check_ours(self) -> None:
        if not self.is_ours:
            raise OSError(errno.ENOENT, "the job's folder was removed")

    def create_aliases(self) -> None:
        self._work_aliases.create(self.work)
        self._home_aliases.create(self.home)

    def _walk_home(
        self, wanted: Callable[[trees.ScannedFile], bool], on_other: Callable[[trees.ScannedFile], None]
    ) -> Iterator[trees.ScannedFile]:
        if not os.listdir(self._real_home):
            return
        home = trees.ScannedFile(self.home_name, self._real_home, os.stat(self._real_home))
        at_home = trees.walk_below(home, self._home_aliases.hiding(wanted), f"{home.path}/", on_other)
        for number, found in enumerate(at_home):
            if number == 0:
                yield home
            yield found

    def _delete_at_home(self, path: str) -> None:
        if path in download_folders.PARENTS:
            # If it is a file or a link, it is deleted like any other.
            with (
                contextlib.suppress(NotADirectoryError),
                store_paths.folder_inside(self.home, path) as folder,
            ):
                for inner in {f"{path}/{name}" for name in os.listdir(folder)} - download_folders.TOP_FOLDERS:
                    trees.delete(self.home, inner)
                return
        trees.delete(self.home, path)

    def _in_work_folder(self, entries: Iterable[Entry]) -> Iterator[Entry]:
        return (entry for entry in entries if not changes.is_within(entry.path, self._home_name))

    def _locate(self, path: Path) -> None:
        self.path = path
        self.work = path / "work"
        self.home = path / "home"
        self._real_work = os.path.realpath(self.work)
        self._real_home = os.path.realpath(self.home)
        self.temporary = path / "tmp"
        self.shared_memory = path / "shm"
        self._scratch = self.temporary, self.shared_memory
        self.packages = path / "packages"
        self.control = path / "control"
        self.stdin = self.control / "stdin"
        self.image = self.control / control.IMAGE_FOLDER
        self.image_pipe = self.control / control.IMAGE_PIPE
        self.takeover_pipe = path / "bell"
        self.claim = path / f"attempt-{self._attempt}"
        self._flag = self.control / control.FLAG_FILE


def _inside(entries: Iterable[Entry], folder: bytes) -> Iterator[Entry]:
    """Yields the entries that lie in a folder, with their paths from there."""
    prefix = folder + b"/"
    for entry in entries:
        if entry.path.startswith(prefix):
            yield replace(entry, path=entry.path.removeprefix(prefix))


def _exists_for_this_account(path: Path) -> bool:
    if path.is_symlink() or not path.is_dir():
        return False
    return sys.platform == "win32" or path.stat().st_uid == os.getuid()


def _vacate(path: Path) -> None:
    if _exists_for_this_account(path):
        _request_takeover(path / "bell")
        with contextlib.suppress(FileNotFoundError):  # Its own agent may have been quicker.
            disk.remove(path.rename(disk.scratch_beside(path)))


def open_takeover_pipe(takeover_pipe: Path) -> None:
    """Makes the pipe through which a later attempt asks for the folder.

    Windows needs none, since it will not move a folder that is in use.
    """
    if sys.platform != "win32":
        os.mkfifo(takeover_pipe, 0o600)


def _request_takeover(takeover_pipe: Path) -> None:
    """Ends an earlier attempt of another agent on this host, which could write here by the full path."""
    if sys.platform != "win32":
        for _ in range(_TAKEOVER_TRIES_MAX):
            try:
                with open(os.open(takeover_pipe, os.O_WRONLY | os.O_NONBLOCK), "wb", buffering=0) as pipe:
                    pipe.write(b"!")
            except OSError:
                return  # No supervisor holds the other end any more.
            time.sleep(0.01)
        raise OSError(errno.EBUSY, "an earlier attempt still runs in the job's folder")
