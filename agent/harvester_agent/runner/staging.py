"""Fetches and unpacks what an attempt starts from, and packs what it leaves behind as snapshots."""

import itertools
import os
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from harvester.errors import ErrorCode, RequestError
from harvester.formatting.text import some_of
from harvester.jobs import changes
from harvester.jobs.appended_files import Contents
from harvester.jobs.item_command import ItemCommand, ItemCommands
from harvester.jobs.merge_trees import StartingTree, starting_tree
from harvester.model import EndReason, Snapshot, Stream
from harvester.protocol.messages import Assignment
from harvester.protocol.transfer import Transfer
from harvester_agent.checkpointing import methods
from harvester_agent.core.events import CheckpointStats
from harvester_agent.errors import AttemptAborted
from harvester_agent.isolation.sandbox import Mount
from harvester_agent.runner import local_copies, many_files
from harvester_agent.runner.cache.spare_folders import WORTH_PASSING_ON_ENTRIES
from harvester_agent.runner.cache.user_cache import UserCache
from harvester_agent.runner.chunk_packs import PackedChunkStore
from harvester_agent.runner.file_hash_cache import FileHashCache, dates_every_write
from harvester_agent.runner.partial_result import without_replacing
from harvester_agent.runner.workspace import PYTHON_CACHE, Workspace
from harvester_checkpoint.store import manifest, trees
from harvester_checkpoint.store.blobs import Blob, ImageChunk, StoreError, read_exactly
from harvester_checkpoint.store.images import ImageAssembler, ImageChunker
from harvester_checkpoint.store.manifest import Entry, File, Manifest, Part
from harvester_checkpoint.store.trees import ScannedFile

_TRUSTED_UNREAD_BYTES = 64 << 10


class Stager:
    """Moves one attempt's files between its chunk store and its workspace, in both directions."""

    def __init__(
        self,
        store: PackedChunkStore,
        workspace: Workspace,
        memory_bytes_max: int,
        cache: UserCache | None = None,
    ) -> None:
        self.store = store
        self.repair: Callable[[], None] = lambda: None
        """This calls `fetch_damaged` with a connection to the home."""
        self.send_early: Callable[[ImageChunk], None] = lambda _: None
        """This hears of each new chunk of a job that is being saved in order to leave."""
        self._cache = cache
        self._result_blobs: dict[trees.Stamp, Blob] = {}
        self._workspace = workspace
        self._memory_bytes_max = memory_bytes_max
        self._file_hashes = FileHashCache()
        self._has_staged = False
        """Until files have been staged, every known hash was learned before any process had run."""
        self._assembler = ImageAssembler()
        self._assembled: tuple[Part, ...] | None = ()
        """The image's folder holds these parts, unless fetching them was interrupted."""
        self._numbers = itertools.count(1)
        self._inputs: Manifest | None = None
        self._start = StartingTree({}, ())
        self.item_command: ItemCommand | None = None
        self._base: Snapshot | None = None
        self._checkpoint = Manifest()
        self._needed: set[bytes] = set()
        self._has_earlier_snapshot = False
        self._folder = ""
        self._python = ""
        self._python_prefixes: tuple[tuple[str, str], ...] = ()
        self.local_mounts: Sequence[Mount] = ()
        """The files that a guest would see through these may hold chunks of its checkpoint."""

    @property
    def inputs(self) -> Manifest:
        assert self._inputs is not None
        return self._inputs

    @property
    def opening(self) -> Hashable:
        """Returns all that a resumed process relies on until it asks for its files."""
        base = self._base
        if base is None:
            return None
        method = methods.of_snapshot(base)
        memory = () if method.is_run_by_init else self._checkpoint.memory[:1]
        scratch = self._checkpoint.scratch if method.starts_with_scratch else ()
        return base.folder, base.python, base.method, memory, scratch

    def fetch_files(self, assignment: Assignment, transfer: Transfer) -> None:
        self._inputs = self._inputs or self._download_inputs(assignment, transfer)
        with _blaming(EndReason.BAD_INPUT):
            self.item_command = self.item_command or ItemCommands(assignment.spec, self._inputs).of(
                assignment.item, transfer
            )
        if (base := assignment.checkpoint) != self._base:
            self._checkpoint = (
                self._download(transfer, base.manifest, EndReason.BAD_CHECKPOINT) if base else Manifest()
            )
        self._base = base
        self._has_earlier_snapshot = bool(base)
        self._needed = {*self._inputs.chunks(), *self._checkpoint.chunks()}

    def fetch_damaged(self, transfer: Transfer) -> None:
        """Checks every chunk of the starting files, and fetches again those that are damaged."""
        chunks = _chunks_of_files(self.inputs) | _chunks_of_files(self._checkpoint)
        damaged = {
            digest: size
            for digest, size in chunks.items()
            if digest in self._needed and self._intact(digest) is None
        }
        with _blaming(EndReason.BAD_CHECKPOINT if self._base else EndReason.BAD_INPUT):
            transfer.download(damaged, self.store)
        if self._cache:
            self._cache.keep(damaged, self.store)

    def read(self, digest: bytes) -> bytes:
        """Returns a chunk of the starting files. A cached chunk is first verified here."""
        try:
            return self.store.get(digest)
        except StoreError:
            self.repair()
            return self.store.get(digest)

    def fetch_attachment(self, name: str, destination: Path, transfer: Transfer) -> None:
        with _blaming(EndReason.BAD_INPUT), open(destination, "wb") as file:
            file.writelines(transfer.read(self.inputs.attachments[name]))

    def fetch_memory(self, transfer: Transfer) -> None:
        if self._assembled == self._checkpoint.memory:
            return
        self._assembled = None
        with _blaming(EndReason.BAD_CHECKPOINT):
            self._assembler.mend(
                self._workspace.image, self._checkpoint.memory, partial(self._supply, transfer)
            )
        self._assembled = self._checkpoint.memory

    def fetch_arrivals(self, chunks: list[ImageChunk], transfer: Transfer) -> None:
        """Writes chunks of an image that is still being sent. `fetch_memory` must follow before any use."""
        self._assembled = None
        self._assembler.add(self._workspace.image, chunks, partial(self._supply, transfer, are_arrivals=True))

    def unpack(self, folder: str, python: str, python_prefixes: tuple[tuple[str, str], ...] = ()) -> None:
        """Unpacks the starting files, given the folder and the Python that the guest will see."""
        assert self._inputs is not None
        self._folder = folder
        self._python = python
        self._python_prefixes = python_prefixes
        base = self._base
        if base and base.folder != folder:
            raise AttemptAborted(
                EndReason.FAULT, f"the checkpoint needs its folder at {base.folder}, which cannot be had"
            )
        if base and base.python not in (None, python):
            raise AttemptAborted(
                EndReason.FAULT, f"the checkpoint needs Python {base.python}, and this has {python}"
            )
        method = methods.of_snapshot(base) if base else None
        entries = (
            self._checkpoint.entries if method and not method.starts_among_inputs else self._inputs.entries
        )
        if method:
            self._workspace.clear_temporary()  # A process that was started early may have left files there.
            self._workspace.unpack_scratch(
                self._checkpoint.scratch if method.starts_with_scratch else (), self.read
            )
        with many_files.in_turn(len(entries)):
            self._unpack_entries(entries, has_engine=method is not None and method.is_run_by_init)

    def put_files_back(self) -> None:
        self._workspace.unpack(
            Manifest(self._checkpoint.entries), self.read, self._file_hashes.holds, self._place
        )
        self._workspace.unpack_scratch(self._checkpoint.scratch, self.read)

    def new_chunker(self, earlier: Sequence[Part], *, is_leaving: bool) -> ImageChunker:
        def on_chunk(chunk: ImageChunk) -> None:
            if is_leaving and chunk.digest not in self._needed:
                self.send_early(chunk)

        return ImageChunker(self.store.put, self._memory_bytes_max, earlier, on_chunk)

    def stage(self, pids: Collection[int], *, with_compiled: bool) -> Manifest:
        """Stores the files as they are now, with Python's caches of bytecode only if that is asked for.

        `pids` must be all of the guest's processes, and they must stand still.
        """

        def is_wanted(found: ScannedFile) -> bool:
            if found.name == PYTHON_CACHE and not with_compiled:
                return False
            if not found.is_readable:
                raise StoreError(f"{found.path} cannot be read")
            return True

        files = [
            (found, self._file_hashes.describe(found, self.store))
            for found in self._workspace.walk(is_wanted)
        ]
        scratch = [
            (found, self._file_hashes.describe(found, self.store))
            for found in self._workspace.walk_scratch(is_wanted)
        ]
        self._workspace.check_ours()
        self._has_staged = True
        self._file_hashes.learn((*files, *scratch), self._workspace.claim, pids)
        return Manifest(trees.with_hard_links(files), scratch=trees.with_hard_links(scratch))

    def with_inherited(self, result: Manifest) -> Manifest:
        """Adds to a result what a later job needs in order to tell this one's additions from its parents'."""
        if not self._start.inherited:
            return result
        return replace(result, inherited=self._start.inherited_after(changes.by_path(result.entries)))

    def pack(self, saved: Manifest, output_bytes: dict[Stream, int]) -> tuple[Snapshot, CheckpointStats]:
        obsolete = self._start.obsolete_after(changes.by_path(saved.entries))
        packed = replace(saved, obsolete=tuple(old for old in obsolete if not _is_compiled(old.path)))
        packed = self.with_inherited(packed)
        blob = manifest.dump(packed, self.store.put)
        chunks = packed.chunks()
        new_bytes = sum(size for digest, size in chunks.items() if digest not in self._needed)
        stats = CheckpointStats(sum(chunks.values()), new_bytes, is_first=not self._has_earlier_snapshot)
        self._needed = {*blob.chunks, *chunks}
        self._has_earlier_snapshot = True
        snapshot = Snapshot(next(self._numbers), blob, output_bytes, self._folder)
        if saved.memory:
            snapshot = replace(
                snapshot, has_memory=True, python=self._python, python_prefixes=self._python_prefixes
            )
        return snapshot, stats

    def pack_result(
        self, job: str, room_bytes: float, output_bytes: dict[Stream, int]
    ) -> tuple[Snapshot, list[str]]:
        """Packs the files once no process is left, and returns the result with the paths that it leaves out.

        Every file is read, except for the small inputs of a large project whose times prove them unchanged.
        New and changed files may take up `room_bytes`.
        """
        left_out: list[str] = []
        trusts_times = self._is_large and not self._has_staged and dates_every_write(self._workspace.claim)

        def describe(found: ScannedFile) -> Entry:
            if trusts_times and found.status.st_size <= _TRUSTED_UNREAD_BYTES:
                return self._file_hashes.describe(found, self.store)
            return trees.describe(found, self.store.put)

        def is_wanted(found: ScannedFile) -> bool:
            nonlocal room_bytes
            if self._workspace.is_a_cache(found):
                return False
            size = 0 if self._file_hashes.knows(found) else found.status.st_size
            if size > room_bytes or not trees.make_readable(found):
                left_out.append(found.path)
                return False
            room_bytes -= size
            return True

        self.tidy()
        with many_files.in_turn(len(self.inputs.entries)):
            described = [(found, describe(found)) for found in self._workspace.walk(is_wanted)]
        self._result_blobs = {
            found.stamp: entry.blob for found, entry in described if isinstance(entry, File)
        }
        entries = tuple(
            changes.with_relative_link(entry, self._workspace.work)
            for entry in trees.with_hard_links(described)
        )
        self._workspace.check_ours()
        if left_out:
            entries = without_replacing(self._start.entries, entries, job)
        return self.pack(Manifest(entries), output_bytes)[0], left_out

    def give_files_back(self) -> None:
        """Moves large inputs that are unchanged to the cache, for the next job. No process may be left."""
        if not (self._cache and self._inputs):
            return
        files = (entry for entry in self._inputs.entries if isinstance(entry, File))
        wanted = {file.blob for file in files if self._cache.is_worth_keeping_whole(file)}
        with suppress(OSError):
            for found in self._workspace.walk(_is_readable) if wanted and self._workspace.is_ours else ():
                blob = self._result_blobs.get(found.stamp) or self._file_hashes.blob_of(found)
                if blob and blob in wanted:
                    self._cache.take_back(found, blob)

    def offer_folder(self) -> AbstractContextManager[None]:
        """Offers a large folder to the user's next attempt. No process may be left."""
        if self._cache and self._is_large and self._workspace.is_ours:
            return self._cache.offer_folder(self._workspace.work, self._file_hashes)
        return nullcontext()

    def tidy(self, among: Iterable[bytes] | None = None) -> None:
        """Removes every chunk but those of the last snapshot or, before any, those that were fetched."""
        for digest in set(self.store if among is None else among) - self._needed:
            self.store.remove(digest)

    @property
    def _is_large(self) -> bool:
        return len(self.inputs.entries) >= WORTH_PASSING_ON_ENTRIES

    def _unpack_entries(self, entries: tuple[Entry, ...], *, has_engine: bool) -> None:
        by_path = {os.fsdecode(entry.path): entry for entry in entries}
        moved_in = dict[bytes, int]()
        if self._cache and self._is_large and not self._base:
            moved_in = self._cache.fill_from_spare(self._workspace.work, by_path)
        self._workspace.unpack(
            replace(self.inputs, entries=entries),
            self.read,
            lambda found, entry: moved_in.get(entry.path) == found.status.st_ino,
            self._place,
        )
        unpacked = ((found, by_path[found.path]) for found in self._workspace.walk(_may_be_entered))
        # A program that is started early must not be written again at the hand-over.
        self._file_hashes.learn(unpacked, self._workspace.claim, (), all_of_them=has_engine)

    def _download_inputs(self, assignment: Assignment, transfer: Transfer) -> Manifest:
        inputs = self._download(transfer, assignment.spec.inputs, EndReason.BAD_INPUT, in_packs=True)

        def read(digest: bytes, length: int) -> bytes:
            if digest not in self.store or self._intact(digest) is None:  # It may have come from the cache.
                transfer.download({digest: length}, self.store)
            return read_exactly(self.store.get, digest, length)

        with _blaming(EndReason.BAD_INPUT):
            load = partial(transfer.download_manifest, store=self.store)
            self._start = starting_tree(
                inputs, assignment.parent_outputs, load, Contents(read, self.store.put)
            )
            if unjoined := self._start.unjoined:
                raise AttemptAborted(
                    EndReason.ENVIRONMENT,
                    f"what the tasks before it wrote to {some_of(list(map(os.fsdecode, unjoined)))} "
                    "cannot be joined; have them only append lines to it, or give each a file of its own",
                )
            inputs = replace(inputs, entries=tuple(self._start.entries.values()))
            if assignment.parent_outputs:
                self._download_chunks(transfer, Manifest(inputs.entries).chunks())
        return inputs

    def _download(
        self, transfer: Transfer, blob: Blob, if_damaged: EndReason, *, in_packs: bool = False
    ) -> Manifest:
        """The manifest always comes from the home, so the cache serves only what the home has granted."""
        with _blaming(if_damaged):
            listed = transfer.download_manifest(blob, self.store)
            chunks = _chunks_of_files(listed)
            if self._cache and in_packs:
                self._cache.download_packs(chunks, self.store, transfer)
            self._download_chunks(transfer, chunks)
        return listed

    def _download_chunks(self, transfer: Transfer, chunks: dict[bytes, int]) -> None:
        if self._cache:
            self._cache.download(chunks, self.store, transfer)
        else:
            transfer.download(chunks, self.store)

    def _intact(self, digest: bytes) -> bytes | None:
        """Returns a chunk's data. A damaged chunk is dropped, from the cache too."""
        try:
            return self.store.get(digest)
        except StoreError:
            if self._cache:
                self._cache.forget(digest)
            return None

    def _place(self, file: File, name: str, parent: int | None) -> bool:
        return self._cache is not None and self._cache.place(self.read, file, name, parent)

    def _supply(
        self, transfer: Transfer, wanted: dict[bytes, int], *, are_arrivals: bool = False
    ) -> Iterator[tuple[bytes, bytes]]:
        """Yields the chunks of a memory image, from this machine if it has them, or else from the home."""
        if self._cache:
            self._cache.lend(wanted, self.store)
        for digest in [digest for digest in wanted if digest in self.store]:
            if (data := self._intact(digest)) is not None:
                yield digest, data
                del wanted[digest]
        yield from local_copies.find(self._checkpoint.memory, wanted, self.local_mounts)
        yield from transfer.fetch(wanted, are_arrivals=are_arrivals)


def _chunks_of_files(listed: Manifest) -> dict[bytes, int]:
    return replace(listed, memory=(), attachments={}).chunks()


def _is_readable(found: ScannedFile) -> bool:
    return found.is_readable


def _may_be_entered(found: ScannedFile) -> bool:
    return not found.is_folder or found.is_readable


def _is_compiled(path: bytes) -> bool:
    return PYTHON_CACHE.encode() in path.split(b"/")


@contextmanager
def _blaming(if_damaged: EndReason) -> Iterator[None]:
    try:
        yield
    except (StoreError, RequestError) as error:
        if isinstance(error, RequestError) and error.cause is not ErrorCode.DAMAGED:
            raise
        raise AttemptAborted(if_damaged, str(error)) from error
