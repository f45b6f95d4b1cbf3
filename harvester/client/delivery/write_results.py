"""Downloads a delivery into a scratch folder, and then applies all of it or none, by renaming.

The scratch folder lies inside the folder that it is for, and so on the same file system. Its owner holds a
lock on it, so one that is not locked was left by a command that was killed.
"""

import errno
import os
import shutil
import signal
import stat
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Self

from harvester.client.delivery.existing_files import is_among, local_path, open_for_writing
from harvester.client.delivery.leftovers import COMMITTING, DELETED, LOCK
from harvester.client.delivery.plan import Attributes, Plan
from harvester.client.delivery.trash import Trash
from harvester.host import locks
from harvester.jobs import changes
from harvester_checkpoint.store import disk, sparse, trees
from harvester_checkpoint.store.blobs import StoreError
from harvester_checkpoint.store.manifest import File, Folder, Link

FetchChunks = Callable[[Mapping[bytes, int]], Iterator[tuple[bytes, bytes]]]
"""Works as `Transfer.fetch` does."""


class Staging:
    """One delivery's scratch folder, with the steps that would undo the changes made so far."""

    def __init__(self, root: Path, job: str) -> None:
        self._root = root
        self._job = job
        self._area = disk.scratch_beside(root / "delivery")
        self._staged: dict[File, Path] = {}
        self._first_links: dict[tuple[object, ...], Path] = {}
        self._undo: list[Callable[[], object]] = []
        self._closed_folders: dict[Path, int] = {}
        """These are the modes of the read-only folders that have been made writable for the moment."""
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        with self._cleanup as on_failure:
            self._area.mkdir(mode=0o700)
            on_failure.callback(self._remove_unless_needed)
            on_failure.enter_context(locks.once_free(self._area / LOCK))
            (self._area / DELETED).mkdir()
            self._cleanup = on_failure.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def missing(self, plan: Plan) -> list[File]:
        return [entry for entry in plan.placed if isinstance(entry, File) and entry not in self._staged]

    def download(self, files: list[File], fetch: FetchChunks) -> None:
        """Writes each chunk straight to its places, so that a result needs its room only once."""
        targets = {file: self._area / str(number) for number, file in enumerate(files, len(self._staged))}
        firsts = [
            file
            for file in files
            if self._first_links.setdefault(file.inode_key, targets[file]) == targets[file]
        ]
        places: dict[bytes, list[tuple[File, int, int]]] = {}
        for file in firsts:
            with open(targets[file], "xb") as empty:
                empty.truncate(file.blob.size)
            for digest, offset, length in file.blob.spans():
                if not (file.is_sparse and digest == sparse.ZEROS_DIGEST):
                    places.setdefault(digest, []).append((file, offset, length))
        for digest, data in fetch({digest: spans[0][2] for digest, spans in places.items()}):
            for file, offset, length in places[digest]:
                if len(data) != length:
                    raise StoreError(f"a chunk of {os.fsdecode(file.path)} has the wrong length")
                _write_chunk(targets[file], offset, data, file)
        for file in firsts:
            _set_attributes(targets[file], file.mode, file.mtime_ns)
        for file, target in targets.items():
            if (first := self._first_links[file.inode_key]) != target:
                _link_or_copy(first, target)
        self._staged |= targets

    def commit(self, plan: Plan, trash: Trash) -> Path | None:
        """Carries out a plan whose files are all staged, and returns where the deleted files are kept."""
        with _signals_deferred():
            (self._area / COMMITTING).write_text(self._job)
            try:
                self._change_names(plan)
            except OSError:
                for undo in reversed(self._undo):
                    undo()
                (self._area / COMMITTING).unlink()
                raise
            finally:
                for folder, mode in reversed(self._closed_folders.items()):
                    with suppress(OSError):
                        folder.chmod(mode)
            self._change_attributes(plan)
            kept = trash.take(self._area / DELETED, self._job) if plan.deleted else None
            (self._area / COMMITTING).unlink()
        return kept

    def _change_names(self, plan: Plan) -> None:
        for path in changes.outermost(plan.deleted):
            old = local_path(self._area / DELETED, path)
            old.parent.mkdir(parents=True, exist_ok=True)
            self._move(local_path(self._root, path), old)
        open_files = open_for_writing()
        for number, entry in enumerate(plan.placed):
            target = local_path(self._root, entry.path)
            backup = self._area / f"replaced-{number}"
            if isinstance(entry, File) and is_among(target, open_files):
                self._write_in_place(self._staged[entry], target, backup)
                continue
            if isinstance(entry, File) and self._swap(self._staged[entry], target, backup):
                continue
            if os.path.lexists(target):
                self._move(target, backup)
            self._make_writable(target.parent)
            if isinstance(entry, Folder):
                # It gets its exact mode once it is filled, and is no more open to others until then.
                target.mkdir(mode=0o777 if entry.mode is None else entry.mode | stat.S_IRWXU)
                self._undo.append(target.rmdir)
            elif isinstance(entry, Link):
                trees.make_link(target, entry)
                self._undo.append(target.unlink)
            else:
                self._move(self._staged[entry], target)

    def _swap(self, source: Path, target: Path, backup: Path) -> bool:
        """Replaces a file in one step where it can, so that a job being submitted never finds it missing."""
        try:
            if not stat.S_ISREG(target.lstat().st_mode):
                return False
            os.link(target, backup)
        except OSError:
            return False
        try:
            source.replace(target)
        except OSError:
            backup.unlink()
            return False
        self._undo.append(partial(backup.replace, target))
        return True

    def _write_in_place(self, source: Path, target: Path, backup: Path) -> None:
        """Changes a file that an executor's program has open. After a rename, its writes would be lost."""
        shutil.copy2(target, backup)
        self._undo.append(partial(_overwrite, backup, target))
        _overwrite(source, target)

    def _change_attributes(self, plan: Plan) -> None:
        """Goes from the innermost paths outward, since a folder's new mode may close it."""
        folders = (entry for entry in plan.placed if isinstance(entry, Folder))
        due = [*plan.updated, *(Attributes(each.path, each.mode, each.mtime_ns) for each in folders)]
        for path, mode, mtime_ns in sorted(due, key=lambda each: each.path, reverse=True):
            _set_attributes(local_path(self._root, path), mode, mtime_ns)

    def _move(self, source: Path, target: Path) -> None:
        self._make_writable(source.parent)
        if source.is_dir() and not source.is_symlink() and not os.access(source, os.W_OK):
            self._undo.append(partial(source.chmod, source.stat().st_mode))
            source.chmod(stat.S_IRWXU)  # Moving a folder writes to it.
        try:
            source.rename(target)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            shutil.move(source, target)  # Another file system is mounted inside the folder.
        self._undo.append(partial(shutil.move, target, source))

    def _make_writable(self, folder: Path) -> None:
        if not os.access(folder, os.W_OK):
            mode = stat.S_IMODE(folder.stat().st_mode)
            folder.chmod(mode | stat.S_IWUSR)
            self._closed_folders[folder] = mode

    def _remove_unless_needed(self) -> None:
        """Removes the staging area, unless it may hold the only copy of the user's old files.

        If a commit could be neither finished nor undone, `clear_up` rescues the old files later.
        """
        if not (self._area / COMMITTING).exists():
            disk.remove(self._area)


def _write_chunk(target: Path, offset: int, data: bytes, file: File) -> None:
    try:
        with open(target, "r+b") as opened:
            opened.seek(offset)
            if file.is_sparse:
                sparse.write(opened, data)
            else:
                opened.write(data)
    except OSError as error:
        raise OSError(error.errno, error.strerror, file.path) from error


def _overwrite(source: Path, target: Path) -> None:
    """Never empties the target first, since it may be mapped into memory."""
    with open(source, "rb") as new, open(target, "r+b") as old:
        shutil.copyfileobj(new, old)
        old.truncate()
    status = source.stat()
    _set_attributes(target, stat.S_IMODE(status.st_mode), status.st_mtime_ns)


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # Some file systems have no hard links.
        shutil.copy2(source, target)


def _set_attributes(path: Path, mode: int | None, mtime_ns: int | None) -> None:
    """Sets what the file system lets this account set. On a shared or a FAT disk, that may be nothing."""
    with suppress(PermissionError):
        status = path.lstat()
        is_link = stat.S_ISLNK(status.st_mode)
        if mtime_ns is not None and not (is_link and sys.platform == "win32"):
            os.utime(path, ns=(mtime_ns, mtime_ns), follow_symlinks=not is_link)
        if mode is not None and not is_link:
            path.chmod(mode | status.st_mode & (stat.S_ISGID | stat.S_ISVTX) if path.is_dir() else mode)


@contextmanager
def _signals_deferred() -> Iterator[None]:
    """Keeps Ctrl-C or a closed terminal from ending the command half way through a commit."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    received: list[int] = []
    numbers = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP")]
    handlers = {each: signal.signal(each, lambda number, _: received.append(number)) for each in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for each in received:
            signal.raise_signal(each)
