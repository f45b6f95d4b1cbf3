"""Merges the files of all of a job's items into one folder. Only additions to a file are copied."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor, Future
from functools import partial

from msgspec.structs import replace

from harvester.formatting.text import clip
from harvester.jobs.appended_files import AppendedFiles, Contents, are_named_for_appending, growths_in
from harvester.jobs.arrays import Labels
from harvester.jobs.changes import by_path, with_folders
from harvester.jobs.merge_trees import MergedTree, StartingTree, starting_tree, without_additions
from harvester.jobs.parent_results import maker_of
from harvester.model import MergedOutput
from harvester_checkpoint.store.blobs import StoreError
from harvester_checkpoint.store.manifest import Entry, File, Inherited, Manifest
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
    with storage.chunks.keeping_pins(job.user):
        return _merge(storage, job)


def _merge(storage: Storage, job: Job) -> tuple[MergedOutput, str]:
    repository = storage.chunks
    user = job.user
    spec = job.spec
    load = partial(repository.read_manifest, user)
    labels = Labels(spec.sweep)
    damage = ""
    contents = Contents(partial(repository.read_chunk, user), partial(repository.add_chunk, user))
    try:
        inputs = load(spec.inputs)
        start = starting_tree(inputs, job.ordered_parent_outputs, load, contents)
    except StoreError as error:
        return MergedOutput(), f"its files are damaged at the coordinator ({error}); submit it again"
    merged = MergedTree(start.entries)
    appended = AppendedFiles(contents)
    makers: Counter[str] = Counter()
    for item_result in storage.committed_items.results_with_files(job.id):
        if not item_result.files:
            continue
        label = labels.of(item_result.item)
        maker = maker_of(job.id, item_result.files)
        makers[maker] += 1
        if makers[maker] > 1:  # Two tasks may leave the very same result.
            maker += f"-{makers[maker]}"
        try:
            result = replace(load(item_result.files), inherited=())
            growths = growths_in(result, start.entries, inputs.redirections, maker, contents)
            merged.add(
                f"task-{label}", start.entries, without_additions(result, start.entries, growths, appended)
            )
        except StoreError as error:
            damage = f"the files of task {label} are damaged at the coordinator ({error}); submit it again"
    try:
        grown = appended.join(merged.entries, start.entries)
    except StoreError as error:
        return MergedOutput(), f"its files are damaged at the coordinator ({error}); submit it again"
    contested = are_named_for_appending((path for path, _ in merged.clashes), inputs.redirections)
    inherited = {each.file.path: each for each in start.inherited_after(merged.entries)}
    inherited |= {path: _with_earlier_additions(each, start) for path, each in grown.items()}
    first = Manifest(
        obsolete=start.obsolete_after(merged.entries), unjoined=tuple(sorted(appended.unjoined | contested))
    )
    pieces = _pieces(tuple(merged.entries.values()), first, inherited)
    manifests = tuple(repository.add_manifest(user, piece) for piece in pieces)
    clashes = ((_shown(path), _shown(beside)) for path, beside in merged.clashes[:_CLASHES_TOLD])
    return MergedOutput(manifests, tuple(clashes), len(merged.clashes)), damage


def _with_earlier_additions(grown: Inherited, start: StartingTree) -> Inherited:
    earlier = start.inherited.get(grown.file.path)
    if earlier is None or grown.is_rewritten:
        return grown
    return Inherited(grown.file, earlier.is_rewritten, earlier.additions + grown.additions)


def _pieces(
    entries: tuple[Entry, ...], first: Manifest, inherited: Mapping[bytes, Inherited]
) -> Iterator[Manifest]:
    """Splits a tree into manifests, since a manifest has a limit and an array has none on its files.

    The first piece builds on `first`, which has the obsolete versions, so that a child deletes first.
    """
    known = by_path(entries)
    start = size = 0
    if not entries and first.obsolete:
        yield first
    for stop, entry in enumerate(entries, 1):
        size += len(entry.path) + (64 + 34 * len(entry.blob.chunks) if isinstance(entry, File) else 256)
        if size >= _PIECE_BYTES or stop == len(entries):
            paths = sorted(with_folders(each.path for each in entries[start:stop]))
            yield replace(
                Manifest() if start else first,
                entries=tuple(known[path] for path in paths),
                inherited=tuple(inherited[path] for path in paths if path in inherited),
            )
            start = stop
            size = 0


def _shown(path: bytes) -> str:
    return clip(os.fsdecode(path), 300)
