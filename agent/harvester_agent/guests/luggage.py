"""Brings in what an attempt starts from, and packs what it leaves behind."""

import itertools
from collections.abc import Callable

from harvester.errors import Cause, Refusal
from harvester.messages import Assignment
from harvester.model import EndedBy, Ending, Parcel, Stream
from harvester.transfer import Transfer
from harvester_agent.guests import interpreter
from harvester_agent.guests.workspace import Workspace
from harvester_checkpoint import manifest
from harvester_checkpoint.blobs import Blob, StoreError
from harvester_checkpoint.manifest import Manifest
from harvester_checkpoint.store import ChunkStore


class CannotGoOn(Exception):
    def __init__(self, by: EndedBy, detail: str) -> None:
        self.ending = Ending(by, detail=detail)


class Luggage:
    def __init__(self, assignment: Assignment, store: ChunkStore, workspace: Workspace) -> None:
        self._assignment = assignment
        self._store = store
        self._workspace = workspace
        self._numbers = itertools.count(1)
        self._inputs = Manifest()
        self._checkpoint: Manifest | None = None
        self._needed: set[bytes] = set()
        self._python: str | None = None

    def fetch(self, transfer: Transfer) -> None:
        base = self._assignment.checkpoint
        if base:
            self._check_fit(base)
        self._inputs = self._download(transfer, self._assignment.spec.inputs, EndedBy.BAD_INPUT)
        if base:
            self._checkpoint = self._download(transfer, base.manifest, EndedBy.BAD_CHECKPOINT)

    def unpack_for_start(self) -> None:
        """A script that keeps state runs its top again, which must find the files it first found."""
        self._workspace.unpack(self._inputs, self._store.get)
        if self._checkpoint and self._checkpoint.memory is None:
            self.unpack_checkpoint()

    def unpack_checkpoint(self) -> None:
        assert self._checkpoint is not None
        self._workspace.unpack(self._checkpoint, self._store.get)

    def pack(
        self, output_bytes: dict[Stream, int], *, with_memory: bool, on_unreadable: Callable[[str], None]
    ) -> Parcel:
        """The parcel before stays whole, whatever happens to this one."""
        try:
            self._keep_only_needed()
            packed = self._workspace.pack(
                self._store.put, with_memory=with_memory, on_unreadable=on_unreadable
            )
            blob = manifest.dump(packed, self._store.put)
            self._needed = {*blob.chunks, *packed.chunks()}
        except BaseException:
            self._keep_only_needed()
            raise
        python = self._python_version() if with_memory else None
        return Parcel(next(self._numbers), blob, output_bytes, str(self._workspace.work), python)

    def _keep_only_needed(self) -> None:
        for digest in set(self._store) - self._needed:
            self._store.remove(digest)

    def _download(self, transfer: Transfer, blob: Blob, if_damaged: EndedBy) -> Manifest:
        try:
            listed = transfer.download_manifest(blob, self._store)
            transfer.download(listed.chunks(), self._store)
        except (StoreError, Refusal) as error:
            if isinstance(error, Refusal) and error.cause is not Cause.DAMAGED:
                raise
            raise CannotGoOn(if_damaged, str(error)) from error
        self._needed.update(listed.chunks())
        return listed

    def _check_fit(self, base: Parcel) -> None:
        if base.folder != str(self._workspace.work):
            raise CannotGoOn(EndedBy.FAULT, f"the checkpoint needs the folder {base.folder}")
        if base.python and base.python != self._python_version():
            raise CannotGoOn(
                EndedBy.FAULT, f"the checkpoint needs Python {base.python}, and this has {self._python}"
            )

    def _python_version(self) -> str:
        self._python = self._python or interpreter.python_version(self._assignment.spec)
        return self._python
