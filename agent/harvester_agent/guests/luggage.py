"""Brings in what an attempt starts from, and packs what it leaves behind."""

import itertools
from collections.abc import Callable

from msgspec.structs import replace

from harvester.errors import Cause, Refusal
from harvester.messages import Assignment
from harvester.model import EndedBy, Ending, Parcel, Stream
from harvester.transfer import Transfer
from harvester_agent.guests.workspace import Workspace
from harvester_checkpoint import manifest
from harvester_checkpoint.blobs import Blob, StoreError
from harvester_checkpoint.manifest import Manifest
from harvester_checkpoint.store import ChunkStore
from harvester_checkpoint.trees import Found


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
        self._folder = self._python = ""

    def fetch(self, transfer: Transfer) -> None:
        base = self._assignment.checkpoint
        self._inputs = self._download(transfer, self._assignment.spec.inputs, EndedBy.BAD_INPUT)
        if base:
            self._checkpoint = self._download(transfer, base.manifest, EndedBy.BAD_CHECKPOINT)

    def settle_in(self, folder: str, python: str) -> None:
        """Unpacks, given the folder and the version of Python that the guest will see."""
        self._folder, self._python = folder, python
        if (base := self._assignment.checkpoint) and base.folder != folder:
            raise CannotGoOn(
                EndedBy.FAULT, f"the checkpoint needs its folder at {base.folder}, which cannot be had"
            )
        if base and base.python not in (None, python):
            raise CannotGoOn(
                EndedBy.FAULT, f"the checkpoint needs Python {base.python}, and this has {python}"
            )
        start = self._inputs
        if base and self._checkpoint:
            # A script runs its top or its imports again, which must find the files that they first found.
            entries = start.entries if base.python else self._checkpoint.entries
            start = replace(start, entries=entries, memory=self._checkpoint.memory)
        self._workspace.unpack(start, self._store.get)

    def put_files_back(self) -> None:
        assert self._checkpoint is not None
        self._workspace.unpack(Manifest(self._checkpoint.entries), self._store.get)

    def pack(
        self, output_bytes: dict[Stream, int], wanted: Callable[[Found], bool], *, with_memory: bool
    ) -> Parcel:
        """The parcel before stays whole, whatever happens to this one."""
        try:
            self._keep_only_needed()
            packed = self._workspace.pack(self._store.put, wanted, with_memory=with_memory)
            blob = manifest.dump(packed, self._store.put)
            self._needed = {*blob.chunks, *packed.chunks()}
        except BaseException:
            self._keep_only_needed()
            raise
        return Parcel(
            next(self._numbers), blob, output_bytes, self._folder, self._python if with_memory else None
        )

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
