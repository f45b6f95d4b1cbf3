"""Merges the files of all of a job's items into one folder. Nothing is copied: only a manifest is made."""

import logging
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from functools import partial

from harvester.formatting.text import clip
from harvester.jobs.arrays import Labels
from harvester.jobs.changes import by_path, with_folders
from harvester.jobs.merge_trees import MergedTree, starting_tree
from harvester.model import MergedOutput
from harvester_checkpoint.store.blobs import StoreError
from harvester_checkpoint.store.manifest import Entry, File, Manifest, Obsolete
from harvester_coordinator.core import events
from harvester_coordinator.core.state.records import Job
from harvester_coordinator.core.views.site import SiteViews
from harvester_coordinator.storage.storage import Storage

_PIECE_BYTES = 16 << 20
_CLASHES_TOLD = 5
_MERGES_AT_ONCE_MAX = 2
_PAUSE_AFTER_AN_ERROR_S = 5.0

_log = logging.getLogger(__name__)


class OutputMerger:
    """Merges the files of each array that has ended, on a worker thread, and then tells the core.

    It reads the database by itself, so call `merge_what_is_due` only when all changes are committed.
    """

    def __init__(
        self,
        views: SiteViews,
        storage: Storage,
        workers: Executor,
        call_soon: Callable[[Callable[[], None]], None],
        apply: Callable[[events.Event], None],
    ) -> None:
        """`call_soon` has a function called on the main thread."""
        self._views = views
        self._storage = storage
        self._workers = workers
        self._call_soon = call_soon
        self._apply = apply
        self._merging: set[str] = set()
        self._paused_until = 0.0

    def merge_what_is_due(self) -> None:
        if self._views.now < self._paused_until:
            return
        for job, round_number in self._views.unmerged.items():
            if len(self._merging) >= _MERGES_AT_ONCE_MAX:
                break
            if job not in self._merging:
                self._begin(self._views.jobs[job], round_number)

    def _begin(self, job: Job, round_number: int) -> None:
        self._merging.add(job.id)
        merge = self._workers.submit(merge_outputs, self._storage, job)
        merge.add_done_callback(lambda done: self._call_soon(partial(self._finish, job, round_number, done)))

    def _finish(self, job: Job, round_number: int, done: Future[tuple[MergedOutput, str]]) -> None:
        self._merging.remove(job.id)
        if error := done.exception():
            _log.warning("could not gather the files of job %s: %s", job.id, error)
            self._paused_until = self._views.now + _PAUSE_AFTER_AN_ERROR_S
            return
        merged, damage = done.result()
        self._apply(events.OutputsMerged(job.id, round_number, merged, damage))
        for blob in merged.manifests:
            self._storage.chunks.note_recorded(job.user, blob)


def merge_outputs(storage: Storage, job: Job) -> tuple[MergedOutput, str]:
    """Returns the merged files of the items that have ended, and a description of any damage.

    It may run on any thread. The new manifests stay pinned until the caller calls `note_recorded`.
    """
    repository = storage.chunks
    user = job.user
    spec = job.spec
    load = partial(repository.read_manifest, user)
    labels = Labels(spec.sweep)
    damage = ""
    try:
        start = starting_tree(load(spec.inputs), job.ordered_parent_outputs, load)
    except StoreError as error:
        return MergedOutput(), f"its files are damaged at the coordinator ({error}); submit it again"
    merged = MergedTree(start.entries)
    for item_result in storage.committed_items.results_with_files(job.id):
        label = labels.of(item_result.item)
        try:
            result = load(item_result.files) if item_result.files else Manifest()
            merged.add(f"task-{label}", start.entries, result)
        except StoreError as error:
            damage = f"the files of task {label} are damaged at the coordinator ({error}); submit it again"
    pieces = _pieces(tuple(merged.entries.values()), start.obsolete_after(merged.entries))
    manifests = tuple(repository.add_manifest(user, piece) for piece in pieces)
    clashes = ((_shown(path), _shown(beside)) for path, beside in merged.clashes[:_CLASHES_TOLD])
    return MergedOutput(manifests, tuple(clashes), len(merged.clashes)), damage


def _pieces(entries: tuple[Entry, ...], obsolete: tuple[Obsolete, ...]) -> Iterator[Manifest]:
    """Splits a tree into manifests, since a manifest has a limit and an array has none on its files.

    The first piece has the obsolete versions, so that a child applies the deletions first.
    """
    known = by_path(entries)
    start = size = 0
    if not entries and obsolete:
        yield Manifest(obsolete=obsolete)
    for stop, entry in enumerate(entries, 1):
        size += len(entry.path) + (64 + 34 * len(entry.blob.chunks) if isinstance(entry, File) else 256)
        if size >= _PIECE_BYTES or stop == len(entries):
            paths = sorted(with_folders(each.path for each in entries[start:stop]))
            yield Manifest(tuple(known[path] for path in paths), obsolete=() if start else obsolete)
            start = stop
            size = 0


def _shown(path: bytes) -> str:
    return clip(os.fsdecode(path), 300)
