"""Lays the results of several jobs, ranks or tasks over one tree of files."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from harvester.jobs import changes, parent_results
from harvester.jobs.appended_files import EMPTY, AppendedFiles, Contents, Growth, are_named_for_appending
from harvester.jobs.changes import Tree, by_path, has_same_content, parent_of
from harvester.model.parents import Delivery, DependencyOutput
from harvester_checkpoint.store.blobs import Blob
from harvester_checkpoint.store.manifest import Entry, File, Folder, Inherited, Link, Manifest, Obsolete


class StartingTree(NamedTuple):
    """The files among which a job starts: its inputs, with the changes of its parents."""

    entries: dict[bytes, Entry]
    obsolete: tuple[Obsolete, ...]
    """These are the versions that its parents, or theirs, replaced or deleted."""
    inherited: Mapping[bytes, Inherited] = {}
    """These are the files that they changed."""
    unjoined: tuple[bytes, ...] = ()
    """These files lack some of what they appended, so the job must not run."""

    def inherited_after(self, result: Tree) -> tuple[Inherited, ...]:
        """Lists what a later job must know of these files, in order to find the additions in a result."""
        return tuple(
            each
            for path, each in self.inherited.items()
            if path in result and (each.additions or not has_same_content(each.file, result[path]))
        )

    def obsolete_after(self, result: Tree) -> tuple[Obsolete, ...]:
        """Lists every earlier version that a whole result no longer holds."""
        inherited = (
            old
            for old in self.obsolete
            if old.path not in result or changes.as_obsolete(result[old.path]) != old
        )
        return tuple(dict.fromkeys((*inherited, *changes.obsolete_in(self.entries.values(), result))))


def starting_tree(
    inputs: Manifest,
    parents: Sequence[DependencyOutput],
    load: Callable[[Blob], Manifest],
    contents: Contents,
) -> StartingTree:
    own = by_path(inputs.entries)
    if not parents:
        return StartingTree(own, ())
    results = parent_results.as_seen_from(inputs.root, own, parents, load, contents)
    due = [result for result in results if result.delivery is not Delivery.INTO_THE_INPUTS]
    obsolete = dict.fromkeys(old for result in due for old in result.obsolete)
    overruled = {old for result in results for old in result.overruled_by(own)}
    appended = AppendedFiles(contents)
    delivered = _note_delivered(results, appended)
    # A batch job's inputs may have been read just before a delivery, and so differ without any edit.
    passed_over = obsolete.keys() | (set() if inputs.root else overruled)
    merged = MergedTree(own, (*obsolete, *overruled))
    joined: list[Entry] = []
    for result in due:
        growths = {
            path: growth
            for path, growth in result.growths.items()
            if changes.as_obsolete(result.made[path]) not in passed_over
        }
        joined += (result.made[path] for path in growths)
        whole = Manifest(tuple(result.made.values()), obsolete=result.obsolete)
        merged.add(
            result.job, result.given, without_additions(whole, result.given, growths, appended, delivered)
        )
    grown = appended.join(merged.entries, own)
    obsolete |= dict.fromkeys(changes.obsolete_in((*own.values(), *joined), merged.entries))
    contested = {path for path, _ in merged.clashes}
    unjoined = appended.unjoined.union(
        *(result.unjoined for result in due),
        *(are_named_for_appending(contested & result.made.keys(), result.redirections) for result in due),
    )
    inherited = _rewritten(own, merged.entries) | grown
    return StartingTree(merged.entries, tuple(obsolete), inherited, tuple(sorted(unjoined)))


_Write = tuple[bytes, object, object]
"""A path, with the content that a job found there and the content that it wrote."""


def _write_of(entry: Entry, given: Tree) -> _Write:
    before = given.get(entry.path)
    return entry.path, before and changes.content_of(before), changes.content_of(entry)


def _note_delivered(results: Sequence[parent_results.ParentResult], appended: AppendedFiles) -> set[_Write]:
    """Notes the additions that a job's inputs already hold, and returns the other writes that they do."""
    writes = set()
    for result in results:
        for path, entry in result.made.items() if result.delivery is Delivery.INTO_THE_INPUTS else ():
            growth = result.growths.get(path)
            if growth and isinstance(entry, File):
                appended.note(entry, growth, is_delivered=True)
                if growth.is_rewritten:
                    writes.add(_write_of(appended.beginning_of(entry, growth), result.given))
            else:
                writes.add(_write_of(entry, result.given))
    return writes


def without_additions(
    result: Manifest,
    given: Tree,
    growths: Mapping[bytes, Growth],
    appended: AppendedFiles,
    delivered: Collection[_Write] = (),
) -> Manifest:
    """Hands a result's additions to `appended`, and returns the rest of its changes."""
    entries = []
    for entry in result.entries:
        if not (isinstance(entry, File) and (growth := growths.get(entry.path))):
            entries.append(entry)
            continue
        appended.note(entry, growth)
        if growth.is_rewritten:
            beginning = appended.beginning_of(entry, growth)
            if _write_of(beginning, given) not in delivered:
                entries.append(beginning)
    return Manifest(tuple(entries), obsolete=tuple(old for old in result.obsolete if old.path not in growths))


def _rewritten(own: Tree, merged: Tree) -> dict[bytes, Inherited]:
    deleted = (
        replace(each, blob=EMPTY)
        for each in own.values()
        if isinstance(each, File) and each.path not in merged
    )
    written = (
        each
        for each in merged.values()
        if isinstance(each, File) and not has_same_content(each, own.get(each.path))
    )
    return {file.path: Inherited(file, is_rewritten=True) for file in (*deleted, *written)}


class MergedTree:
    """A tree to which the changes of several makers are added. No maker's work is lost.

    - Where two makers left different content under one name, the first keeps the name, and each also has a
      copy under a name of its own. A file with a new date counts as written, even if its bytes are the same.
    - A path is deleted only while it holds the content that was deleted, and if no maker has changed it.
    - A version in `superseded` is passed over, since one maker came after another and replaced it.
    """

    def __init__(self, base: Tree, superseded: Iterable[Obsolete] = ()) -> None:
        self.entries = dict(base)
        self.clashes: list[tuple[bytes, bytes]] = []
        """Each pair is a contested path, and the path where a later maker's copy went."""
        self._superseded = set(superseded)
        self._children = Counter(map(parent_of, base))
        self._makers: dict[bytes, str] = {}
        self._touched: set[bytes] = set()
        """Makers have changed the date, mode or links of these paths."""

    def add(self, maker: str, given: Tree, result: Manifest) -> None:
        """Adds what a maker did to the tree that it was given. Its result may leave out unchanged entries."""
        made = by_path(result.entries)
        for old in sorted(result.obsolete, key=lambda old: old.path, reverse=True):
            if old.path not in made or isinstance(made[old.path], Folder) != self._is_folder(old.path):
                self._delete(old)
        changed = {path for path in changes.changed_paths(made, given) if self._applies(made[path], given)}
        due = changes.with_folders(changed)
        contested = {changes.database_of(path) for path in due if self._is_contested(made[path], given)}
        places = {b"": b""}
        for path, entry in made.items():
            if path not in due:
                continue
            folder = places[parent_of(path)]
            place = (folder + b"/" if folder else b"") + path.rpartition(b"/")[2]
            moved = replace(entry, path=place)
            if place == path and changes.database_of(path) in contested:
                places[path] = self._put_beside(moved, maker)
                self._keep_first_copy(path)
                self.clashes.append((path, places[path]))
            else:
                places[path] = place
                self._put(moved, given.get(path), maker)

    def _is_folder(self, path: bytes) -> bool:
        return isinstance(self.entries.get(path), Folder)

    def _applies(self, entry: Entry, given: Tree) -> bool:
        if (
            isinstance(entry, Folder)
            and entry.path not in self.entries
            and has_same_content(entry, given.get(entry.path))
        ):
            return False  # A new date or mode does not bring back a folder that is gone.
        return not (self._superseded and changes.as_obsolete(entry) in self._superseded)

    def _is_contested(self, entry: Entry, given: Tree) -> bool:
        present = self.entries.get(entry.path)
        if present is None or has_same_content(entry, present):
            return False
        if isinstance(present, Folder):
            return self._children[entry.path] > 0 or entry.path in self._makers
        needs_the_name = isinstance(entry, Folder) or _is_written(entry, given.get(entry.path))
        return needs_the_name and entry.path in self._makers

    def _delete(self, old: Obsolete) -> None:
        present = self.entries.get(old.path)
        if present is None or old.path in self._makers:
            return
        is_in_use = self._children[old.path] > 0 if isinstance(present, Folder) else old.path in self._touched
        if not is_in_use and changes.fingerprint(present) == old.fingerprint:
            del self.entries[old.path]
            self._children[parent_of(old.path)] -= 1

    def _put(self, entry: Entry, before: Entry | None, maker: str) -> None:
        present = self.entries.get(entry.path)
        is_new_content = not has_same_content(entry, before)
        if present is None:
            self._children[parent_of(entry.path)] += 1
            self.entries[entry.path] = entry
        elif has_same_content(entry, present):
            self.entries[entry.path] = self._with_attributes(present, entry, before)
        elif is_new_content or isinstance(entry, Folder):
            self.entries[entry.path] = entry
        if _is_written(entry, before) and has_same_content(entry, self.entries[entry.path]):
            self._makers.setdefault(entry.path, maker)
        self._touched.add(entry.path)

    def _with_attributes(self, present: Entry, entry: Entry, before: Entry | None) -> Entry:
        """Merges two entries of equal content. Between makers the later date wins, as on one disk."""
        if before is not None and not isinstance(entry, Link) and not changes.has_new_mode(entry, before):
            entry = replace(entry, mode=changes.mode_of(present))
        has_no_new_date = before is not None and not changes.has_new_date(entry, before)
        is_earlier = entry.path in self._touched and (entry.mtime_ns or 0) < (present.mtime_ns or 0)
        return replace(entry, mtime_ns=present.mtime_ns) if has_no_new_date or is_earlier else entry

    def _put_beside(self, entry: Entry, maker: str) -> bytes:
        """Puts an entry under a name of its maker's own, replacing not even an earlier job's copy."""
        place = next(
            path
            for path in changes.paths_beside(entry.path, maker)
            if path not in self.entries
            or (not isinstance(entry, Folder) and has_same_content(entry, self.entries[path]))
        )
        self._put(replace(entry, path=place), None, maker)
        return place

    def _keep_first_copy(self, path: bytes) -> None:
        """Gives the first maker's file a second name, since a later job may replace the plain one."""
        present = self.entries.get(path)
        if path in self._makers and isinstance(present, File | Link):
            self._put_beside(changes.without_link_group(present), self._makers[path])


def _is_written(entry: Entry, before: Entry | None) -> bool:
    """Tells whether a maker has written an entry. One that runs again may write the very same bytes."""
    if before is None or not has_same_content(entry, before):
        return True
    return not isinstance(entry, Folder) and changes.has_new_date(entry, before)
