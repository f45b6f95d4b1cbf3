"""Lists and reads a job's files: on its machine while it runs, and otherwise at the coordinator.

    with open_job_files(channel, "last") as files:
        names = [each.name for each in files.list("plots")]
        metrics = b"".join(files.read("metrics.csv"))

Paths start at the job's folder. Links are followed as long as they stay inside it. Names, targets and the
texts of errors come from the job or its machine, so they must be shown as text.
"""

import errno
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from enum import StrEnum
from functools import cached_property
from typing import Self

from harvester.client.streams import JobSocket, NotOnAMachine
from harvester.errors import ErrorCode, HarvesterError, RequestError
from harvester.formatting.text import clip
from harvester.jobs import changes, links
from harvester.jobs.changes import Tree
from harvester.model.streams import Files
from harvester.protocol import file_messages
from harvester.protocol.codec import Malformed
from harvester.protocol.file_messages import Describe, ListFolder, NextPage, Page, ReadFile, Refusal
from harvester.protocol.file_messages import FileInfo as FileInfo
from harvester.protocol.file_messages import FileKind as FileKind
from harvester.protocol.messages import OpenStream, Progress, Watch
from harvester.protocol.rpc import RpcClient
from harvester.protocol.stream import StreamBroken
from harvester.protocol.transfer import Transfer
from harvester_checkpoint.store.manifest import Entry, File, Folder, Link

TO_THE_END = 2**63 - 1
FILES_MAX = 1_000_000
_ANSWER_S = 120.0
_CHANGE_OF_PLACE_S = 3.0
"""A job that is just starting or ending is waited for this long, before its stored files are used."""
_LOOK_AGAIN_S = 0.05


class Source(StrEnum):
    """Says where a job's files are read from."""

    MACHINE = "machine"
    CHECKPOINT = "checkpoint"
    RESULT = "result"
    INPUTS = "inputs"


class Unreadable(HarvesterError):
    """A path of the job cannot be listed or read."""


class NoSuchFile(Unreadable):
    pass


class JobFiles(ABC):
    """The files of one task of a job. Only one thread at a time may use it, for one listing or read.

    Besides `Unreadable`, every method raises `StreamBroken` if the job leaves its machine meanwhile.
    """

    job: str
    source: Source
    description: str
    """This sentence tells the user which files these are."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def info(self, path: str) -> FileInfo:
        """Describes what a path leads to."""

    @abstractmethod
    def list(self, path: str = "") -> Sequence[FileInfo]:
        """Lists a folder in the order of its names. The links in it are not followed."""

    @abstractmethod
    def read(self, path: str, offset: int = 0, length: int = TO_THE_END) -> Iterator[bytes]:
        """Yields a file's bytes. What the job adds meanwhile is left out."""

    @abstractmethod
    def close(self) -> None: ...

    def _error(self, path: str, reason: str, *, is_missing: bool) -> Unreadable:
        shown = clip(path, 200) or "."
        if is_missing:
            return NoSuchFile(f"job {self.job} has no {shown}; `harvester ls {self.job}` lists its files")
        return Unreadable(f"cannot read {shown} of job {self.job}: {reason}")


def open_job_files(
    channel: RpcClient, job: str, *, task: int | None = None, rank: int = 0
) -> "LiveFiles | StoredFiles":
    """Opens a job's files as they are now. `task` chooses a task of an array by its number."""
    deadline = time.monotonic() + _CHANGE_OF_PLACE_S
    while True:
        progress = channel.call(Watch(job, task=rank, label=task), Progress)
        job = progress.job.id
        if has_ended(progress) or progress.awaits_machine:
            break
        try:
            return LiveFiles(channel, OpenStream(job, Files(), rank, task))
        except NotOnAMachine:
            progress = channel.call(Watch(job, task=rank, label=task), Progress)
            break
        except RequestError as refusal:
            if refusal.cause is not ErrorCode.TOO_EARLY:
                raise
        if time.monotonic() > deadline:
            break
        time.sleep(_LOOK_AGAIN_S)
    return StoredFiles(channel, progress, task)


def has_ended(progress: Progress) -> bool:
    return progress.job.state.is_final or progress.item_result is not None


class LiveFiles(JobFiles):
    """The files on the machine that runs the job. Nothing that the machine says is trusted."""

    source = Source.MACHINE

    def __init__(self, channel: RpcClient, request: OpenStream) -> None:
        self._stream = JobSocket(channel.endpoint, request)
        self._stream.socket.settimeout(_ANSWER_S)
        self._answers = self._stream.socket.makefile("rb")
        self.job = request.job
        self.attempt = self._stream.place.attempt
        self.machine = self._stream.place.machine
        subject = _name_of(self.job, request.label, request.task)
        self.description = f"these are the files of {subject} as they are now on {self.machine}"

    def info(self, path: str) -> FileInfo:
        files = self._ask(path, Describe(self._encode(path))).files
        if len(files) != 1:
            raise Malformed(f"{self.machine} has not described {clip(path, 200)}")
        return files[0]

    def list(self, path: str = "") -> Sequence[FileInfo]:
        files: list[FileInfo] = []
        for page in self._pages(path, ListFolder(self._encode(path))):
            files += page.files
            if len(files) > FILES_MAX:
                raise self._error(path, f"it holds over {FILES_MAX:,} files", is_missing=False)
        by_name = {each.raw_name: each for each in files}
        return [by_name[name] for name in sorted(by_name)]

    def read(self, path: str, offset: int = 0, length: int = TO_THE_END) -> Iterator[bytes]:
        for page in self._pages(path, ReadFile(self._encode(path), offset, length)):
            length -= len(page.data)
            if length < 0:
                raise Malformed(f"{self.machine} has sent more of {clip(path, 200)} than was asked for")
            if page.data:
                yield page.data

    def close(self) -> None:
        self._answers.close()
        self._stream.close()

    def _encode(self, path: str) -> bytes:
        if len(encoded := os.fsencode(path)) > file_messages.PATH_BYTES_MAX:
            raise self._error(path, "its path is too long", is_missing=False)
        return encoded

    def _pages(self, path: str, question: ListFolder | ReadFile) -> Iterator[Page]:
        yield (page := self._ask(path, question))
        while not page.is_last:
            if not (page.files or page.data):
                raise Malformed(f"{self.machine} has sent an empty part of {clip(path, 200)}")
            yield (page := self._ask(path, NextPage()))

    def _ask(self, path: str, question: file_messages.Question) -> Page:
        try:
            self._stream.socket.sendall(file_messages.encode(question))
            answer = file_messages.receive_answer(self._answers)
        except TimeoutError:
            raise StreamBroken(f"{self.machine} has stopped answering") from None
        except (EOFError, OSError):
            self._answers.close()
            raise self._stream.why_it_ended() from None
        if isinstance(answer, Refusal):
            raise self._error(path, answer.reason, is_missing=answer.is_missing)
        return answer


class StoredFiles(JobFiles):
    """The files that the coordinator has: the result, or else the last checkpoint, or else the inputs."""

    def __init__(self, channel: RpcClient, progress: Progress, task: int | None) -> None:
        self.job = progress.job.id
        self.progress = progress
        self._transfer = Transfer(channel, job=self.job)
        if progress.kind == "array" and task is None and not progress.merged_output:
            raise HarvesterError(f"job {self.job} is an array; choose one of its tasks with --task")
        if progress.item_result or (task is None and progress.merged_output):
            self.source = Source.RESULT
        elif progress.files:
            self.source = Source.RESULT if progress.has_result else Source.CHECKPOINT
        else:
            self.source = Source.INPUTS
        self._is_merged = task is None and progress.merged_output is not None
        subject = _name_of(self.job, task, progress.task if progress.kind == "plain" else 0)
        if task is None:
            self.state = f"{subject} is {progress.job.state}"
        elif progress.item_result:
            self.state = f"{subject} is {progress.item_result.state}"
        else:
            self.state = f"{subject} has no machine to itself"
        self.description = (
            self.state
            + {
                Source.RESULT: "; these are the files of its result",
                Source.CHECKPOINT: "; these are the files of its last checkpoint",
                Source.INPUTS: ", with no checkpoint or result; these are its files as they were submitted",
            }[self.source]
        )

    @cached_property
    def tree(self) -> Tree:
        progress = self.progress
        load = self._transfer.read_manifest
        if progress.merged_output and self._is_merged:
            pieces = progress.merged_output.manifests or (progress.inputs,)
            return changes.by_path(entry for piece in pieces for entry in load(piece).entries)
        if progress.item_result and progress.item_result.files:  # It may list only what the task has changed.
            given = changes.by_path(load(progress.inputs).entries)
            return changes.updated(given, load(progress.item_result.files))
        return changes.by_path(load(progress.files or progress.inputs).entries)

    def info(self, path: str) -> FileInfo:
        return _info_of(self._find(path) or Folder(b"work"))

    def list(self, path: str = "") -> Sequence[FileInfo]:
        folder = self._find(path)
        if not isinstance(folder, Folder | None):
            raise self._error(path, "it is no folder", is_missing=True)
        top = folder.path if folder else b""
        inside = sorted(each for each in self.tree if changes.parent_of(each) == top)
        return [_info_of(self.tree[each]) for each in inside]

    def read(self, path: str, offset: int = 0, length: int = TO_THE_END) -> Iterator[bytes]:
        if not isinstance(file := self._find(path), File):
            raise self._error(path, "it is a folder", is_missing=False)
        yield from self._transfer.read_part(file.blob, offset, length)

    def close(self) -> None:
        """Nothing is open but the caller's channel."""

    def _find(self, path: str) -> Entry | None:
        """Returns what a path leads to, or None for the job's folder itself."""
        tree = self.tree
        try:
            return tree.get(os.fsencode(resolve_in(tree, path, self.progress.job.folder or "")))
        except OSError as error:
            raise self._error(path, str(error.strerror), is_missing=error.errno == errno.ENOENT) from None


def resolve_in(tree: Tree, path: str, folder: str) -> str:
    """Does what `links.resolve` does, for a tree of entries."""

    def target_of(inner: str) -> str | None:
        if (entry := tree.get(os.fsencode(inner))) is None:
            raise OSError(errno.ENOENT, os.strerror(errno.ENOENT))
        return os.fsdecode(entry.target) if isinstance(entry, Link) else None

    return links.resolve(path, target_of, folder)


def _name_of(job: str, task: int | None, rank: int) -> str:
    if task is not None:
        return f"task {task} of job {job}"
    return f"rank {rank} of job {job}" if rank else f"job {job}"


def _info_of(entry: Entry) -> FileInfo:
    name = entry.path.rpartition(b"/")[2]
    match entry:
        case File():
            return FileInfo(
                name, FileKind.FILE, entry.blob.size, entry.mtime_ns, entry.mode, b"", entry.is_sparse
            )
        case Folder():
            return FileInfo(name, FileKind.FOLDER, 0, entry.mtime_ns, entry.mode)
        case Link():
            return FileInfo(name, FileKind.LINK, 0, entry.mtime_ns, raw_target=entry.target)
