"""Decides what a job's result changes in a local folder. Nothing is written here.

A local file may be replaced or deleted only if it holds a version that the job knew: its input, a parent's
output, or what an earlier fetch put there. Anything else in the way is a *conflict*. Nobody can tell which
files belong together, so after one conflict nothing is applied, and the job's files are laid aside instead.
"""

import os
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from harvester.client import exclusions
from harvester.client.delivery.existing_files import LocalTree, is_among, local_path, open_for_writing
from harvester.jobs import changes
from harvester.jobs.changes import Tree, has_same_content, is_within, parent_of
from harvester_checkpoint.store.manifest import Entry, File, Folder, Link, Obsolete

_SIDE_FOLDER = b"results"
_VENV_MARK = b"pyvenv.cfg"
_VENV_PARTS = (_VENV_MARK, b"bin", b"etc", b"include", b"lib", b"lib64", b"share", b"Lib", b"Scripts")
_VENV_LITTER = (b".gitignore", b".lock", b"CACHEDIR.TAG")


class SharedFolder(NamedTuple):
    """The rules for a folder into which other jobs deliver too, with nobody there to settle a conflict.

    A file that is in the way stays. The job's version goes beside it, and its other changes are applied.
    """

    makers: Mapping[bytes, str]
    """Maps a path to the job or task that wrote it, after which a copy beside it is named."""
    submitted_ns: int
    """A file that has not changed since this date is an earlier run's, and is replaced. The trash gets it."""


class Result(NamedTuple):
    """What a job has done to the folder that it was given."""

    job: str
    given: Tree
    made: Tree
    """This holds at least all that the job has changed."""
    obsolete: Sequence[Obsolete]
    fetched_paths: Collection[bytes] = ()
    """Earlier fetches have changed these. With any, `made` must be the whole tree."""
    unchanged_too: bool = False
    """If true, files that the job left alone are brought as well, where they are missing."""
    may_be_half_written: bool = False
    """If true, the user's originals of the files that the job has changed go to the trash."""
    only_adds: bool = False
    """If true, this is not the job's own folder, so what no fetch of the job has put here stays as it is."""
    shared: SharedFolder | None = None

    def without(self, paths: Collection[bytes]) -> "Result":
        """Returns a result that neither brings nor deletes these files."""
        return self._replace(
            made={path: entry for path, entry in self.made.items() if path not in paths},
            obsolete=[old for old in self.obsolete if old.path not in paths],
        )


class Attributes(NamedTuple):
    """A new mode and date for something that is already here. None leaves either as it is."""

    path: bytes
    mode: int | None
    mtime_ns: int | None


@dataclass
class Plan:
    """Every change that a delivery will make, and everything that the user will be told about it."""

    deleted: list[bytes] = field(default_factory=list)
    """These go to the trash."""
    placed: list[Entry] = field(default_factory=list)
    """These are made, in this order, over whatever is still at their paths."""
    updated: list[Attributes] = field(default_factory=list)

    kept: list[bytes] = field(default_factory=list)
    """The job deleted these folders, but here they hold files that it never had."""
    differing: list[bytes] = field(default_factory=list)
    """The job left these files as they were given, and other versions of them are here."""
    conflicts: list[bytes] = field(default_factory=list)
    not_deleted: list[bytes] = field(default_factory=list)
    """The job deleted these, and they stay because of a conflict."""
    copies: list[tuple[bytes, bytes]] = field(default_factory=list)
    """Each pair is a path, and the one beside it where the job's version goes."""
    side_folder: bytes | None = None
    """After a conflict, this folder gets all that the job wrote."""
    trash: Path | None = None
    """This is set once the deleted files have been moved there."""

    @property
    def is_empty(self) -> bool:
        return not (self.deleted or self.placed or self.updated)


def make_plan(
    result: Result, local: LocalTree, fetched: Collection[bytes], of_other_workers: Collection[bytes] = ()
) -> Plan:
    """Plans a delivery. The last two arguments hold fingerprints of what has been delivered before."""
    return _Planner(result, local, fetched, of_other_workers).plan()


class _Planner:
    """Compares a result with the local folder, path by path, and fills in a plan."""

    def __init__(
        self,
        result: Result,
        local: LocalTree,
        fetched: Collection[bytes],
        of_other_workers: Collection[bytes],
    ) -> None:
        self._result = result
        self._local = local
        self._fetched = fetched
        self._of_other_workers = of_other_workers
        if result.only_adds:
            self._result = result = result._replace(obsolete=())
        self._obsolete = set(result.obsolete)
        self._obsolete_contents = {old.fingerprint for old in result.obsolete}
        self._changed = changes.changed_paths(result.made, result.given)
        self._changed |= result.made.keys() & result.fetched_paths
        # A job may have put back what its parent changed, and the parent's version may be here.
        self._changed |= result.made.keys() & {old.path for old in result.obsolete}
        if result.unchanged_too:
            self._changed |= {path for path in result.made if not local.exists(path)}
        due = changes.with_folders(self._changed)
        self._due = [entry for entry in result.made.values() if entry.path in due]
        self._plan = Plan()
        self._gone: set[bytes] = set()
        """The local paths that the plan deletes."""
        self._displaced: list[bytes] = []
        """Something that is no local edit is in the way of these, so they alone land beside it."""
        self._side_paths: set[bytes] = set()
        """These paths have been given to copies that land beside something."""

    def plan(self) -> Plan:
        plan = self._plan
        for path in sorted(self._deleted_by_the_job(), reverse=True):
            self._delete(path)
        for entry in self._reachable_entries():
            self._apply(entry)
        self._find_journal_conflicts()
        self._find_open_journals()
        plan.deleted = sorted(self._gone)
        if plan.conflicts:
            return self._lay_aside()
        for path in self._displaced:
            self._copy_beside(plan, path)
        if self._result.unchanged_too:
            plan.differing = self._differing_inputs()
        return plan

    def _differing_inputs(self) -> list[bytes]:
        differing = []
        for path in self._result.made:
            present = None if path in self._changed else self._local.get(path)
            if present and not self._is_known(present) and not self._is_not_an_edit(present):
                differing.append(path)
        return differing

    def _deleted_by_the_job(self) -> set[bytes]:
        result = self._result
        paths = {old.path for old in result.obsolete}.union(result.fetched_paths) - result.made.keys()
        if sys.platform == "linux":
            return paths
        # Here a name that differs only in case is the same file, which the job still has.
        remaining = {os.fsdecode(path).casefold() for path in result.made}
        return {path for path in paths if os.fsdecode(path).casefold() not in remaining}

    def _reachable_entries(self) -> Iterator[Entry]:
        """Yields each entry that is due, unless it or its folder has turned out to have no place here."""
        blocked: set[bytes] = set()
        folded: set[str] = set()
        for entry in self._due:
            if parent_of(entry.path) in blocked or self._is_made_anew(entry.path):
                blocked.add(entry.path)
                continue
            obstacles = len(self._plan.conflicts) + len(self._displaced)
            name = os.fsdecode(entry.path).casefold()
            if sys.platform != "linux" and name in folded:
                self._displaced.append(entry.path)
            else:
                folded.add(name)
                yield entry
            if len(self._plan.conflicts) + len(self._displaced) > obstacles:
                blocked.add(entry.path)

    def _is_made_anew(self, path: bytes) -> bool:
        """Tells whether the job has made its own copy of a tool's cache or a venv that did not travel."""
        result = self._result
        if path in result.given or path in result.fetched_paths:
            return False
        folder, _, name = path.rpartition(b"/")
        if folder and name in (*_VENV_PARTS, *_VENV_LITTER):
            mark = folder + b"/" + _VENV_MARK
            is_new = mark not in result.given and mark not in result.fetched_paths
            return is_new and mark in result.made and self._local.exists(mark)
        return exclusions.is_cache(os.fsdecode(path)) and self._local.exists(path)

    def _is_known(self, present: Entry) -> bool:
        """Tells whether a local entry holds a version that the job knew, so that nothing is lost with it."""
        as_sent = changes.with_relative_link(present, self._local.root)
        if not self._result.only_adds and has_same_content(as_sent, self._result.given.get(present.path)):
            return True
        fingerprints = map(changes.fingerprint, (present, as_sent))
        return any(each in self._obsolete_contents or each in self._fetched for each in fingerprints)

    def _has_the_jobs_mode(self, present: Entry) -> bool:
        """Tells whether a local entry's mode is one that the job had, and so is not the user's doing."""
        return (
            changes.as_obsolete(present) in self._obsolete
            or changes.mode_fingerprint(present) in self._fetched
        )

    def _is_not_an_edit(self, present: Entry) -> bool:
        """Tells whether a local entry is a link that `--input` followed, or may be another job's file."""
        if self._result.shared:
            return True
        given = self._result.given.get(present.path)
        if isinstance(present, Link) and isinstance(given, File | Folder):
            target = local_path(self._local.root, present.path)
            return target.is_dir() if isinstance(given, Folder) else target.is_file()
        return changes.fingerprint(present) in self._of_other_workers

    def _delete(self, path: bytes) -> None:
        present = self._local.get(path)
        if present is None:
            return
        if not self._is_known(present):
            if not self._is_not_an_edit(present):
                self._plan.conflicts.append(path)
            elif self._result.shared:
                self._plan.not_deleted.append(path)
        elif isinstance(present, Folder) and not self._is_emptied(path):
            self._plan.kept.append(path)
        else:
            self._gone.add(path)

    def _is_emptied(self, folder: bytes) -> bool:
        children = self._local.children(folder)
        return all(path in self._gone or path.endswith(b"/__pycache__") for path in children)

    def _apply(self, entry: Entry) -> None:
        present = self._local.get(entry.path)
        before = self._result.given.get(entry.path)
        if present is None:
            self._plan.placed.append(entry)
        elif has_same_content(entry, present) and self._is_stored_alike(entry, before, present):
            self._update(entry, before, present)
        elif isinstance(present, Folder):
            if self._is_known(present) and self._is_emptied(entry.path):
                self._gone.add(entry.path)
                self._plan.placed.append(entry)
            else:
                self._plan.conflicts.append(entry.path)
        elif has_same_content(entry, present) or self._is_known(present):
            self._replace(entry, before, present)
        elif has_same_content(entry, before) and not isinstance(entry, Folder):
            # The job changed only the mode or the date, so the local content and its date stand.
            self._update(replace(entry, mtime_ns=present.mtime_ns or 0), before, present)
        elif self._is_an_earlier_runs(entry, present):
            self._gone.add(entry.path)
            self._plan.placed.append(entry)
        elif self._is_not_an_edit(present):
            self._displaced.append(entry.path)
        else:
            self._plan.conflicts.append(entry.path)

    def _is_an_earlier_runs(self, entry: Entry, present: Entry) -> bool:
        shared = self._result.shared
        if not (shared and isinstance(entry, File) and isinstance(present, File)):
            return False
        status = self._local.status(entry.path)
        return max(status.st_mtime_ns, status.st_ctime_ns) < shared.submitted_ns

    def _is_stored_alike(self, entry: Entry, before: Entry | None, present: Entry) -> bool:
        """Tells whether a local file with the job's content has the job's holes and hard links too."""
        if not isinstance(entry, File) or not isinstance(present, File):
            return True
        was_fetched = entry.path in self._result.fetched_paths
        is_rewritten = before is None or changes.has_new_date(entry, before) or was_fetched
        if is_rewritten and entry.is_sparse != present.is_sparse:
            return False
        if entry.link_group is not None:
            return entry.inode_key in self._linked_already
        may_have_been_linked = was_fetched or changes.link_group_of(before) is not None
        return not may_have_been_linked or self._local.status(entry.path).st_nlink == 1

    @cached_property
    def _linked_already(self) -> set[tuple[object, ...]]:
        """These are the `inode_key`s of the job's hard links whose local files are one file too."""
        inodes: dict[tuple[object, ...], set[int | None]] = {}
        for entry in self._due:
            if isinstance(entry, File) and entry.link_group:
                inode = self._local.status(entry.path).st_ino if self._local.get(entry.path) else None
                inodes.setdefault(entry.inode_key, set()).add(inode)
        return {key for key, found in inodes.items() if len(found) == 1}

    def _replace(self, entry: Entry, before: Entry | None, present: Entry) -> None:
        if type(entry) is not type(present):
            self._gone.add(entry.path)
        elif (
            isinstance(entry, File)
            and not entry.link_group
            and before
            and not changes.has_new_mode(entry, before)
            and not self._has_the_jobs_mode(present)
        ):
            entry = replace(entry, mode=changes.mode_of(present))  # A local `chmod` stands.
        if self._result.may_be_half_written and has_same_content(present, before):
            self._gone.add(entry.path)
        if self._result.shared and before and changes.has_new_date(present, before):
            self._gone.add(entry.path)  # Another job may have written the very bytes that were there before.
        self._plan.placed.append(entry)

    def _update(self, entry: Entry, before: Entry | None, present: Entry) -> None:
        """Plans the changes of mode and date that the job has made, and that are not here yet."""
        if self._result.only_adds and entry.path not in self._result.fetched_paths:
            return
        is_fresh = not has_same_content(entry, before) or entry.path in self._result.fetched_paths
        is_fresh |= self._has_the_jobs_mode(present)
        takes_any_mode = self._has_the_jobs_mode(present) if isinstance(entry, Folder) else is_fresh
        sets_mode = takes_any_mode or (before is not None and changes.has_new_mode(entry, before))
        sets_date = is_fresh or (before is not None and changes.has_new_date(entry, before))
        mode = changes.mode_of(entry) if sets_mode and changes.has_new_mode(entry, present) else None
        if isinstance(entry, Folder):
            # A folder's date is always set, since renaming a file into it changes the date.
            mtime_ns = entry.mtime_ns if sets_date else present.mtime_ns
        else:
            mtime_ns = entry.mtime_ns if sets_date and changes.has_new_date(entry, present) else None
        if mode is not None or mtime_ns is not None:
            self._plan.updated.append(Attributes(entry.path, mode, mtime_ns))

    def _find_journal_conflicts(self) -> None:
        """A database and its journal are one file in effect, so an edit of either conflicts with both."""
        plan = self._plan
        touched = {*self._gone, *(entry.path for entry in plan.placed if isinstance(entry, File))}
        for database in sorted({changes.database_of(path) for path in touched}):
            for path in _with_journals(database):
                present = None if path in touched or path in plan.conflicts else self._local.get(path)
                is_edited = isinstance(present, File) and present.blob.size and not self._is_known(present)
                if present and is_edited and not has_same_content(present, self._result.made.get(path)):
                    plan.conflicts.append(path)

    def _find_open_journals(self) -> None:
        """An executor's program may be connected to a database. Changing its journal would damage it."""
        plan = self._plan
        touched = {*self._gone, *(entry.path for entry in plan.placed)}
        # SQLite keeps the index of a journal in a file whose name ends in `-shm`.
        databases = {changes.database_of(path.removesuffix(b"-shm")) for path in touched}
        for journal in sorted(path for each in databases for path in _with_journals(each)[1:]):
            is_here = journal not in plan.conflicts and self._local.get(journal)
            if is_here and is_among(local_path(self._local.root, journal), open_for_writing()):
                plan.conflicts.append(journal)

    def _lay_aside(self) -> Plan:
        """Makes the plan for a conflict, which only adds new names to the folder."""
        direct = self._plan
        plan = Plan(conflicts=sorted(direct.conflicts))
        plan.not_deleted = sorted({*direct.deleted, *direct.conflicts} & self._deleted_by_the_job())
        contested = {path for each in direct.conflicts for path in _with_journals(changes.database_of(each))}
        for path in sorted(contested & self._result.made.keys()):
            self._copy_beside(plan, path)
        if self._displaced or any(entry.path not in contested for entry in direct.placed):
            written = changes.with_folders(
                path for each in self._changed for path in _with_journals(changes.database_of(each))
            )
            entries = [entry for entry in self._result.made.values() if entry.path in written]
            plan.side_folder = self._place_freely(plan, Folder(_SIDE_FOLDER), may_keep_name=False)
            self._copy_into(plan, entries, b"", plan.side_folder)
            inside = (plan.side_folder + b"/" + path for path in self._deleted_by_the_job())
            stale = (self._local.get(path) for path in sorted(inside))
            plan.deleted = [each.path for each in stale if isinstance(each, File) and self._is_known(each)]
        return plan

    def _copy_beside(self, plan: Plan, top: bytes) -> None:
        entry = self._result.made[top]
        beside = self._place_freely(plan, changes.without_link_group(entry), may_keep_name=False)
        plan.copies.append((top, beside))
        if isinstance(entry, Folder):
            inside = (each for each in self._due if each.path != top and is_within(each.path, top))
            self._copy_into(plan, inside, top, beside)

    def _copy_into(self, plan: Plan, entries: Iterable[Entry], old_top: bytes, new_top: bytes) -> None:
        places = {old_top: new_top}
        for entry in entries:
            path = places[parent_of(entry.path)] + b"/" + entry.path.rpartition(b"/")[2]
            places[entry.path] = self._place_freely(plan, replace(entry, path=path), may_keep_name=True)

    def _place_freely(self, plan: Plan, entry: Entry, *, may_keep_name: bool) -> bytes:
        """Places an entry at the first path that is free, or that holds an earlier copy of it."""
        makers = self._result.shared.makers if self._result.shared else {}
        beside = changes.paths_beside(entry.path, makers.get(entry.path, self._result.job))
        for path in chain([entry.path], beside) if may_keep_name else beside:
            if path in self._side_paths:
                continue
            moved = replace(entry, path=path)
            present = self._local.get(path)
            if not has_same_content(moved, present):
                if present and not (type(present) is type(moved) and self._is_known(present)):
                    continue
                plan.placed.append(moved)
            self._side_paths.add(path)
            return path
        raise AssertionError("the paths beside a file never run out")


def _with_journals(database: bytes) -> list[bytes]:
    return [database, *(database + suffix for suffix in changes.JOURNAL_SUFFIXES)]
