"""Answers a user's questions about the files of a running job.

The job may change its folder at any moment. So links are first followed by name, and the path that results is
then opened one name at a time without following any. A link that is swapped in between leads nowhere.
"""

import contextlib
import errno
import os
import socket
import stat
import threading
import time
from collections.abc import Generator
from itertools import islice

from harvester.errors import ErrorCode, HarvesterError, RequestError
from harvester.formatting.text import clip
from harvester.jobs import changes, links
from harvester.model import LONG_TEXT_MAX
from harvester.protocol import file_messages
from harvester.protocol.file_messages import (
    PAGE_BYTES_MAX,
    PAGE_FILES_MAX,
    Answer,
    Describe,
    FileInfo,
    FileKind,
    ListFolder,
    NextPage,
    Page,
    Question,
    ReadFile,
    Refusal,
)
from harvester_agent.processes import priority
from harvester_agent.runner.attempt_runner import AttemptRunner
from harvester_agent.runner.workspace import Workspace
from harvester_checkpoint.store import paths, sparse
from harvester_checkpoint.store.manifest import Link
from harvester_checkpoint.store.trees import ScannedFile

_FROZEN_BYTES_PER_S = 8 << 20
"""While the machine's owner is there, their disk and network must stay free."""
_LOOK_COST_BYTES = 4096
"""Against that rate, each answer and each entry of a listing count as this much."""

_Pages = Generator[Page, None, None]


def connect(runner: AttemptRunner) -> socket.socket:
    """Returns a socket that carries the messages of `file_messages`."""
    if not runner.has_its_files:
        raise RequestError("the job is just starting or ending", ErrorCode.TOO_EARLY)
    near, far = socket.socketpair()
    threading.Thread(target=_serve, args=(far, runner), name="files", daemon=True).start()
    return near


def _serve(user: socket.socket, runner: AttemptRunner) -> None:
    priority.lower_this_thread()
    reader = FolderReader(runner.workspace, runner.folder_as_seen)
    with (
        contextlib.suppress(EOFError, OSError, HarvesterError),
        contextlib.closing(reader),
        user,
        user.makefile("rb") as questions,
    ):
        while True:
            answer = reader.answer(file_messages.receive_question(questions))
            if not runner.has_its_files:
                return  # The folder is being removed, so the answer may be wrong.
            if runner.tree.is_owner_there:
                time.sleep(_cost_bytes(answer) / _FROZEN_BYTES_PER_S)
            user.sendall(file_messages.encode(answer))


def _cost_bytes(answer: Answer) -> int:
    if isinstance(answer, Refusal):
        return _LOOK_COST_BYTES
    return len(answer.data) + _LOOK_COST_BYTES * (1 + len(answer.files))


class FolderReader:
    """Reads a workspace for one stream. It holds something open only between the pages of one answer."""

    def __init__(self, workspace: Workspace, folder_as_seen: str) -> None:
        self._workspace = workspace
        self._folder_as_seen = folder_as_seen
        self._pages: _Pages | None = None

    def answer(self, question: Question) -> Answer:
        if not isinstance(question, NextPage):
            self.close()
            self._pages = self._pages_for(question)
        try:
            page = next(self._pages) if self._pages else Page()
        except (OSError, ValueError) as error:  # A path with a NUL gives the second.
            self.close()
            reason = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
            is_missing = isinstance(error, FileNotFoundError | NotADirectoryError)
            return Refusal(clip(reason, LONG_TEXT_MAX), is_missing)
        if page.is_last:
            self.close()
        return page

    def close(self) -> None:
        if self._pages:
            self._pages.close()
        self._pages = None

    def _pages_for(self, question: Describe | ListFolder | ReadFile) -> _Pages:
        path = links.resolve(os.fsdecode(question.path), self._target_of, self._folder_as_seen)
        match question:
            case Describe():
                yield Page((self._describe(path),))
            case ListFolder():
                yield from self._list(path)
            case ReadFile(offset=offset, length=length):
                yield from self._read(path, offset, length)

    def _target_of(self, path: str) -> str | None:
        with paths.inside(*self._workspace.place_of(path)) as (name, parent):
            is_link = ScannedFile(path, name, os.lstat(name, dir_fd=parent)).is_link
            return os.readlink(name, dir_fd=parent) if is_link else None

    def _describe(self, path: str) -> FileInfo:
        with paths.inside(*self._workspace.place_of(path)) as (name, parent):
            return self._info(
                ScannedFile(path or self._workspace.work.name, name, os.lstat(name, dir_fd=parent)), parent
            )

    def _info(self, found: ScannedFile, parent: int | None) -> FileInfo:
        """The `source` of `found` is its name in the folder `parent`."""
        name = os.fsencode(found.name)
        mtime_ns = min(found.mtime_ns, 2**63 - 1)
        if found.is_link:
            link = Link(os.fsencode(found.path), os.fsencode(os.readlink(found.source, dir_fd=parent)))
            relative = changes.with_relative_link(link, self._workspace.work)
            assert isinstance(relative, Link)
            return FileInfo(name, FileKind.LINK, 0, mtime_ns, raw_target=relative.target)
        if found.is_file:
            is_sparse = sparse.has_holes(found.status)
            return FileInfo(name, FileKind.FILE, found.status.st_size, mtime_ns, found.mode, b"", is_sparse)
        return FileInfo(name, FileKind.FOLDER if found.is_folder else FileKind.OTHER, 0, mtime_ns, found.mode)

    def _list(self, path: str) -> _Pages:
        with contextlib.closing(self._entries(path)) as entries:
            while len(files := tuple(islice(entries, PAGE_FILES_MAX))) == PAGE_FILES_MAX:
                yield Page(files, is_last=False)
            yield Page(files)

    def _entries(self, path: str) -> Generator[FileInfo, None, None]:
        home = self._workspace.home_name
        with paths.folder_inside(*self._workspace.place_of(path)) as folder, os.scandir(folder) as listing:
            for entry in listing:
                inner = f"{path}/{entry.name}" if path else entry.name
                if inner == home or self._workspace.is_alias(inner):
                    continue
                try:
                    found = ScannedFile(inner, entry.path, entry.stat(follow_symlinks=False))
                    yield self._info(found, folder if isinstance(folder, int) else None)
                except OSError as error:
                    if error.errno not in (errno.ENOENT, errno.EINVAL):  # It was deleted or replaced.
                        raise
        if not path and next(self._entries(home), None):
            yield self._describe(home)

    def _read(self, path: str, offset: int, length: int) -> _Pages:
        with paths.inside(*self._workspace.place_of(path)) as (name, parent):
            _require_a_file(os.lstat(name, dir_fd=parent))  # Even opening a pipe would disturb the job.
            descriptor = os.open(name, os.O_RDONLY | paths.SAFE_OPEN_FLAGS, dir_fd=parent)
        try:
            _require_a_file(status := os.fstat(descriptor))
            left = max(0, min(length, status.st_size - offset))
            os.lseek(descriptor, min(offset, status.st_size), os.SEEK_SET)
            while True:
                data = os.read(descriptor, min(left, PAGE_BYTES_MAX))
                left -= len(data)
                yield Page(data=data, is_last=not (data and left))
        finally:
            os.close(descriptor)


def _require_a_file(status: os.stat_result) -> None:
    if stat.S_ISDIR(status.st_mode):
        raise OSError(errno.EISDIR, "it is a folder")
    if not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EINVAL, "it is not a regular file")
