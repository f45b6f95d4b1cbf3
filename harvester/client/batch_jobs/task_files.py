"""Works out what each task has done to the job's files, so that tasks can be delivered one by one.

A task's changes are taken against the files that it started among. So neither a parent's output nor another
job's half-grown log counts as its work. What it has only added to the end of a text file is appended to the
user's copy, as it would have been on a shared file system.
"""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from harvester.client.batch_jobs.destinations import destinations_of
from harvester.client.batch_jobs.records import FollowedJob
from harvester.client.batch_jobs.task_logs import TaskOutput
from harvester.client.delivery.existing_files import local_path
from harvester.client.delivery.steps import without_settings
from harvester.jobs import changes
from harvester.jobs.appended_files import Contents, is_said_to_be_appended, was_appended_to
from harvester.jobs.changes import Tree, by_path, has_same_content
from harvester.model import STREAMS, Stream
from harvester_checkpoint.store.manifest import Entry, File, Folder, Manifest, Obsolete


class Addition(NamedTuple):
    """What a task has added to the end of a file."""

    path: Path
    data: bytes
    mode: int
    after_bytes: int | None
    """The task found this much in the file. This is None if its script says that it appends."""


@dataclass
class Changes:
    """What one task, or several that do not get in each other's way, changed."""

    made: dict[bytes, Entry] = field(default_factory=dict)
    """This has the changed entries, and the folders that lead to them."""
    obsolete: dict[bytes, Obsolete] = field(default_factory=dict)
    additions: list[Addition] = field(default_factory=list)
    rewritten_logs: dict[Stream, bytes] = field(default_factory=dict)
    """The task has itself written to these logs by name, so they hold more than its streams."""
    withheld: list[bytes] = field(default_factory=list)
    """These would lie among the user's own settings, so they are not delivered."""

    @property
    def paths(self) -> set[bytes]:
        return self.made.keys() | self.obsolete.keys()

    def can_take(self, other: "Changes") -> bool:
        for path in other.paths:
            if path in self.made or path in self.obsolete:
                theirs = other.made.get(path)
                if theirs is None or not has_same_content(theirs, self.made.get(path)):
                    return False
        return True

    def take(self, other: "Changes") -> None:
        self.made |= other.made
        self.obsolete |= other.obsolete


class ChangeFinder:
    """Compares the results of one job's tasks with the files that they all started among."""

    def __init__(
        self, job: FollowedJob, job_id: str, given: Tree, contents: Contents, fetched_paths: set[bytes]
    ) -> None:
        """`harvester fetch` has already brought a version of each of `fetched_paths`."""
        self._job = job
        self._job_id = job_id
        self._given = given
        self._contents = contents
        self._fetched_paths = fetched_paths
        self._destinations = destinations_of(job)
        self._home = self._destinations[0].place_of(os.path.join(os.path.realpath(Path.home()), ""))
        """If the root holds the user's home folder, the places inside that start with this."""

    def changes_of(self, output: TaskOutput, result: Manifest) -> Changes:
        found = Changes()
        tree = without_settings(by_path(result.entries), self._job_id)
        changed = {path for path in changes.changed_paths(tree, self._given) if self._matters(tree[path])}
        changed.difference_update(map(os.fsencode, self._job.rewritten))
        found.withheld = sorted(filter(self._is_among_users_settings, changed))
        changed.difference_update(found.withheld)
        logs = self._logs_of(output.news.item)
        for stream, path in logs.items():
            if path in changed and self._is_only_streams(tree[path], output, logs):
                changed.remove(path)
            elif path in changed:
                found.rewritten_logs[stream] = path
        for path in sorted(changed.difference(logs.values())):
            if addition := self._addition(tree[path]):
                found.additions.append(addition)
                changed.remove(path)
        due = changes.with_folders(changed)
        found.made = {path: tree[path] for path in due}
        for old in result.obsolete:
            before = self._given.get(old.path)
            is_deleted = old.path not in tree and old.path not in logs.values()
            # The others are versions that a parent has replaced.
            if (is_deleted or old.path in due) and before and changes.fingerprint(before) == old.fingerprint:
                found.obsolete[old.path] = old
        return found

    def _matters(self, entry: Entry) -> bool:
        """A folder's new date alone is not worth a delivery. Often the task's log is all that caused it."""
        before = self._given.get(entry.path)
        are_folders = isinstance(entry, Folder) and isinstance(before, Folder)
        return not (are_folders and before) or changes.has_new_mode(entry, before)

    def _is_among_users_settings(self, path: bytes) -> bool:
        """A job's root may hold the home folder. A hidden entry there is the job's only if it travelled."""
        if self._home is None or not path.startswith(self._home + b"."):
            return False
        top = self._home + path.removeprefix(self._home).partition(b"/")[0]
        return top not in self._given

    def _logs_of(self, position: int) -> dict[Stream, bytes]:
        """Returns the paths that a task's logs would have among its files."""
        paths = {stream: getattr(self._job.tasks[position], stream) for stream in STREAMS}
        return {
            stream: place
            for stream, path in paths.items()
            for destination in self._destinations
            if (place := destination.place_of(path))
        }

    def _is_only_streams(self, entry: Entry, output: TaskOutput, logs: dict[Stream, bytes]) -> bool:
        before = self._given.get(entry.path)
        printed = sum(output.length(stream) for stream, path in logs.items() if path == entry.path)
        kept = before.blob.size if isinstance(before, File) else 0
        return isinstance(entry, File) and entry.blob.size in (printed, kept + printed)

    def _addition(self, entry: Entry) -> Addition | None:
        redirections = self._job.redirections
        before = self._given.get(entry.path)
        if not (redirections and isinstance(entry, File) and isinstance(before, File | None)):
            return None
        if entry.path in self._fetched_paths or not was_appended_to(
            entry, before, redirections, self._contents
        ):
            return None
        targets = (
            local_path(each.folder, path) for each in self._destinations if (path := each.path_of(entry.path))
        )
        target = next(targets, None)
        if (
            target is None
            or not str(target).isprintable()  # The journal cannot hold a name that is not UTF-8.
            or os.path.realpath(target) != str(target)
            or (target.exists() and not target.is_file())
        ):
            return None
        start = before.blob.size if before else 0
        is_stated = is_said_to_be_appended(entry, redirections)
        data = self._contents.read(entry.blob, start, entry.blob.size)
        return Addition(
            target, data, 0o666 if entry.mode is None else entry.mode, None if is_stated else start
        )
