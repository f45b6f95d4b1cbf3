"""Keeps the files that lie beside a DAG's own: its lock, its progress, its rescue files and its log."""

import glob
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from harvester.batch_files.dagman.graph import Dag
from harvester.batch_files.dagman.progress import NodeState, Stop
from harvester.batch_files.dagman.rescue import format_rescue, read_rescue
from harvester.batch_files.dagman.statements import read_text
from harvester.batch_files.htcondor.submitter import LocalFiles
from harvester.batch_files.plan import Line
from harvester.errors import HarvesterError
from harvester.formatting.text import printable
from harvester.host import locks
from harvester.host.versioned_file import DamagedFile, NewerFormat
from harvester_checkpoint.store.disk import write_atomically

_FORMAT = 1
_RESCUE_NUMBER_MAX = 999


class Header(Struct, frozen=True):
    """The first line of the progress file."""

    number: int
    """This is the run's `$DAGID`."""
    pool: str
    """The jobs' numbers mean something only in this pool."""
    format: int = _FORMAT


class DagFiles:
    """The progress file has one line for each change, and exists only while a run is unfinished."""

    def __init__(self, file: str, folder: Path) -> None:
        self.file = file
        self._path = folder / file
        self._progress = self._beside(".progress")
        self.log = self._beside(".dagman.out")

    @contextmanager
    def locked(self) -> Iterator[None]:
        lock = self._beside(".lock")
        with locks.if_free(lock) as is_ours:
            if not (is_ours and lock.exists()):
                raise HarvesterError(f"{self.file} is being run already; wait for that run, or cancel it")
            try:
                yield
            finally:
                with suppress(OSError):
                    lock.unlink()

    def write_log(self, line: str) -> None:
        with suppress(OSError), open(self.log, "a", encoding="utf-8") as log:
            log.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {printable(line)}\n")

    def read_progress(self) -> tuple[Header | None, list[NodeState | Stop]]:
        """Leaves out a last line that a crash has cut short."""
        try:
            first, *others = self._progress.read_bytes().split(b"\n")
            header = msgspec.json.decode(first, type=Header)
            if header.format > _FORMAT:
                raise NewerFormat(f"{self._progress} is from a newer Harvester; upgrade this one")
            return header, list(map(msgspec.json.Decoder(NodeState | Stop).decode, others[:-1]))
        except FileNotFoundError:
            return None, []
        except ValueError as error:
            raise DamagedFile(f"{self._progress} is damaged ({error}); remove it to start again") from None

    def start_progress(self, header: Header, records: Sequence[NodeState | Stop]) -> None:
        write_atomically(self._progress, msgspec.json.Encoder().encode_lines([header, *records]))

    def add_progress(self, records: Sequence[NodeState | Stop]) -> None:
        if records:
            with open(self._progress, "ab") as file:
                file.write(msgspec.json.Encoder().encode_lines(records))
                file.flush()
                os.fsync(file.fileno())

    def remove_progress(self) -> None:
        self._progress.unlink(missing_ok=True)

    def read_rescue(self, dag: Dag) -> tuple[str, set[str]]:
        """Returns the name of the newest rescue file, if there is one, and the nodes that it has as done."""
        if not (rescues := self._rescues()):
            return "", set()
        name = self.file + rescues[-1].suffix
        return name, read_rescue(read_text(LocalFiles(), rescues[-1], Line(name)), name, dag)

    def write_rescue(self, done: Sequence[str], failed: Sequence[str]) -> str:
        last = max((int(each.name[-3:]) for each in self._rescues()), default=0)
        suffix = f".rescue{min(last + 1, _RESCUE_NUMBER_MAX):03}"
        write_atomically(self._beside(suffix), format_rescue(self.file, done, failed).encode())
        return self.file + suffix

    def retire_rescues(self) -> None:
        """Renames them as `condor_submit_dag -force` does, so that the next run starts afresh."""
        for rescue in self._rescues():
            rescue.replace(f"{rescue}.old")

    def _rescues(self) -> list[Path]:
        return sorted(self._path.parent.glob(f"{glob.escape(self._path.name)}.rescue[0-9][0-9][0-9]"))

    def _beside(self, suffix: str) -> Path:
        return self._path.with_name(self._path.name + suffix)
