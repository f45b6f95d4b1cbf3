"""Brings one piece of news about a job into its folder: what its tasks have printed, and their results."""

import os
import re
import time
from collections.abc import Callable, Iterable
from functools import cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from harvester.client.batch_jobs import ranges
from harvester.client.batch_jobs.destinations import Destination, destinations_of
from harvester.client.batch_jobs.journal import Journal
from harvester.client.batch_jobs.listeners import Listener, TaskEnded, TaskStarted
from harvester.client.batch_jobs.task_files import ChangeFinder, Changes
from harvester.client.batch_jobs.task_logs import LogWriter, TaskOutput
from harvester.client.delivery import steps
from harvester.client.delivery.existing_files import LocalTree, local_path
from harvester.client.delivery.plan import Plan, Result, SharedFolder
from harvester.client.delivery.receipts import Receipts
from harvester.formatting.text import printable, some_of
from harvester.jobs import changes
from harvester.jobs.appended_files import Contents
from harvester.jobs.arrays import Labels
from harvester.jobs.merge_trees import starting_tree
from harvester.membership.member import MemberFolder
from harvester.model import State
from harvester.model.parents import DependencyOutput
from harvester.protocol.messages import News, TaskNews
from harvester.protocol.rpc import RpcClient
from harvester.protocol.transfer import Transfer, lengths
from harvester_checkpoint.store import manifest
from harvester_checkpoint.store.blobs import Blob, digest_of
from harvester_checkpoint.store.manifest import File, Manifest, Obsolete

_GATHERED_BYTES_MAX = 4 << 20
_MANIFEST_BYTES_MAX = 4 << 20
"""The manifests of about this many bytes are read at once."""
_COPY = re.compile(rb"\.harvester-(task-\d+|[0-9a-f]{8})[^/]*\Z")


class _Start(NamedTuple):
    """The files among which a job's tasks start."""

    entries: changes.Tree
    obsolete: tuple[Obsolete, ...]
    copies: list[str]
    """These are the versions of a file that several parents wrote."""
    joined: set[bytes]
    """Its parents have appended to these files."""
    contents: Contents


class _Ended(NamedTuple):
    news: TaskNews
    changes: Changes


class TaskDelivery:
    """Delivers what one `News` tells of.

    A task's logs are completed first, then its files are placed, and only then is it marked as delivered.
    Placing files a second time changes nothing, so a kill between those steps does no harm.
    """

    def __init__(
        self,
        channel: RpcClient,
        member: MemberFolder,
        journal: Journal,
        news: News,
        listener: Listener,
        is_log_in_use: Callable[[str], bool],
    ) -> None:
        self._channel = channel
        self._member = member
        self._journal = journal
        self._news = news
        self._listener = listener
        self._job = journal.job
        self._root = Path(journal.job.root)
        self._labels = Labels(journal.job.sweep)
        self._transfer = Transfer(channel, job=news.job.id)
        self._logs = LogWriter(journal.job, journal.delivery, journal.writes, is_log_in_use)

    def deliver(self) -> None:
        page: list[TaskNews] = []
        size = 0
        for task in self._news.tasks:
            if not task.result:
                self._write_logs(self._output_of(task, None))
                continue
            page.append(task)
            size += task.result.files.size if task.result.files else 0
            # The ranks of a job are one task to the user, and so are delivered together.
            if size > _MANIFEST_BYTES_MAX and self._job.sweep:
                self._deliver_ended(page)
                page = []
                size = 0
        self._deliver_ended(page)
        self._journal.commit()

    def end_unstarted(self) -> None:
        """Ends the tasks of an array that was stopped before they ran, and which so have no result."""
        view = self._news.job
        delivery = self._journal.delivery
        if delivery.waiting and view.state is State.FAILED:
            self._tell(delivery.waiting[0][0], f"job {self._job.number} failed: {view.reason}")
        for start, stop in delivery.waiting:
            for position in range(start, stop):
                self._notify(TaskEnded(position, view.state, None, None, view.reason, time.time()))
        delivery.waiting = []

    def _output_of(self, task: TaskNews, result: Manifest | None) -> TaskOutput:
        return TaskOutput(self._channel, self._news.job.id, task, result)

    def _write_logs(self, output: TaskOutput) -> None:
        task = output.news
        if not task.machine:
            return
        started = self._journal.delivery.started
        if self._is_first_rank(task) and task.attempt > started.get(task.item, -1):
            at = (task.result and task.result.started_at) or time.time()
            self._notify(TaskStarted(task.item, task.machine, at, task.item not in started))
            started[task.item] = task.attempt
        for _ in self._logs.catch_up(output):
            if self._journal.writes.gathered_bytes > _GATHERED_BYTES_MAX:
                self._journal.commit()

    def _deliver_ended(self, tasks: list[TaskNews]) -> None:
        """Delivers as many tasks at a time as do not get in each other's way."""
        if not tasks:
            return
        self._journal.check_folder()
        results = self._read_manifests(task.result.files for task in tasks if task.result)
        outputs = [self._output_of(task, result) for task, result in zip(tasks, results, strict=True)]
        for output in outputs:
            self._write_logs(output)
        self._tell_of_parents_clashes(tasks[0])
        self._journal.commit()
        group: list[_Ended] = []
        together = Changes()
        added_bytes = 0
        for output, result in zip(outputs, results, strict=True):
            found = self._finder.changes_of(output, result) if result else Changes()
            if not together.can_take(found) or added_bytes > _GATHERED_BYTES_MAX:
                self._deliver_group(group, together)
                group = []
                together = Changes()
                added_bytes = 0
                if self._job.sweep:
                    self._journal.commit()
            group.append(_Ended(output.news, found))
            together.take(found)
            added_bytes += sum(len(addition.data) for addition in found.additions)
        self._deliver_group(group, together)

    def _tell_of_parents_clashes(self, task: TaskNews) -> None:
        """Only what parents have appended is joined. Of other versions, their child was given the first."""
        copies = self._start.copies if self._news.parents and task.machine else []
        line = (
            f"several jobs or tasks before job {self._job.number} wrote one file, so it was given only the "
            f"first one's under that name, and each one's as {some_of(copies)}"
        )
        if copies and printable(line) not in self._journal.delivery.notices:
            self._tell(task.item, line)

    def _read_manifests(self, wanted: Iterable[Blob | None]) -> list[Manifest | None]:
        blobs = list(wanted)
        sizes = {digest: size for blob in filter(None, blobs) for digest, size in lengths(blob).items()}
        chunks = dict(self._transfer.fetch(sizes))
        return [manifest.load(blob, chunks.__getitem__) if blob else None for blob in blobs]

    def _deliver_group(self, group: list[_Ended], together: Changes) -> None:
        all_makers = {path: ended.news for ended in group for path in ended.changes.paths}
        for destination in destinations_of(self._job):
            if makers := destination.part_of(all_makers):
                plan = self._place(destination, group, together, makers)
                # After a kill, some of the files are in place already, and so are not in the plan.
                paths = (*makers, *(entry.path for entry in plan.placed))
                self._journal.placed.update(local_path(destination.folder, path) for path in paths)
                self._report(plan, destination.folder, makers, group[0].news)
        for ended in group:
            self._tell_of_withheld(ended)
            self._append_additions(ended)
            self._end(ended.news)
        delivery = self._journal.delivery
        delivery.waiting = ranges.without(delivery.waiting, (ended.news.item for ended in group))
        undone = (ended.news.item for ended in group if ended.news.state is not State.DONE)
        delivery.undone = ranges.with_ranges(delivery.undone, ((item, item + 1) for item in undone))

    def _place(
        self, destination: Destination, group: list[_Ended], together: Changes, makers: dict[bytes, TaskNews]
    ) -> Plan:
        known = set(self._known_versions)
        local = LocalTree(destination.folder)
        for ended in group:
            for stream, place in ended.changes.rewritten_logs.items():
                path = destination.path_of(place) if isinstance(ended.changes.made[place], File) else None
                if path and self._logs.holds_only(ended.news, stream) and (log := local.get(path)):
                    known.add(changes.fingerprint(log))
        shared = SharedFolder(
            {path: self._name_of(task) for path, task in makers.items()},
            self._journal.delivery.retried_ns or self._job.submitted_ns,
        )
        given = destination.tree_of(self._start.entries)
        if reordered := self._reordered(destination, local, together.paths):
            given = {**given, **reordered}
        made = destination.tree_of(dict(sorted(together.made.items())))
        obsolete = tuple(
            replace(old, path=path, fingerprint=changes.fingerprint(given[path]))
            for path, old in destination.part_of(together.obsolete).items()
        )
        result = Result(self._news.job.id, given, made, obsolete, shared=shared)
        return steps.deliver(self._channel, result, destination.folder, self._member, known)

    def _reordered(self, destination: Destination, local: LocalTree, places: set[bytes]) -> changes.Tree:
        """Finds the files here that have the lines which the job was given, but in their order of arrival."""
        found = {}
        for place in places & self._start.joined:
            given = self._start.entries[place]
            path = destination.path_of(place)
            present = local.get(path) if path else None
            if (
                isinstance(given, File)
                and isinstance(present, File)
                and self._start.contents.has_lines_of(
                    given.blob, local_path(destination.folder, present.path)
                )
            ):
                found[present.path] = present
        return found

    def _report(self, plan: Plan, folder: Path, makers: dict[bytes, TaskNews], first: TaskNews) -> None:
        for path, beside in plan.copies:
            task = makers.get(path, first)
            self._tell(
                task.item,
                f"{_shown(folder, path)} was also written by another job or by you, so that version is kept, "
                f"and job {self._name_of(task)}'s is {_shown(folder, beside)}",
            )
        if plan.side_folder:
            self._tell(
                first.item,
                f"job {self._name_of(first)}'s changes conflict with {_listed(folder, plan.conflicts)}, so "
                f"none was applied, and all that it wrote is in {_shown(folder, plan.side_folder)}",
            )
        if plan.not_deleted:
            task = makers.get(plan.not_deleted[0], first)
            self._tell(
                task.item,
                f"job {self._name_of(task)} deleted {_listed(folder, plan.not_deleted)}, which is kept, "
                "since there have been other changes here",
            )
        home = changes.home_folder_of(self._news.job.id)
        if any(entry.path == home for entry in plan.placed):
            self._journal.tell(f"what job {self._job.number} wrote under $HOME is in {_shown(folder, home)}")

    def _tell_of_withheld(self, ended: _Ended) -> None:
        if paths := ended.changes.withheld:
            self._tell(
                ended.news.item,
                f"job {self._name_of(ended.news)} wrote {_listed(self._root, paths)}, which is not delivered "
                f"among your settings; `harvester fetch {self._job.number} --to DIR` brings it elsewhere",
            )

    def _append_additions(self, ended: _Ended) -> None:
        writes = self._journal.writes
        for path, data, mode, after_bytes in ended.changes.additions:
            if after_bytes not in (None, writes.length_of(str(path))):
                self._journal.tell(
                    f"job {self._job.number} added lines to {path} while that was changed by others too; "
                    "its lines were appended to theirs"
                )
            writes.append(str(path), data, mode)

    def _end(self, task: TaskNews) -> None:
        result = task.result
        assert result is not None
        self._logs.close(task)
        if not self._is_first_rank(task):
            return
        self._journal.delivery.started.pop(task.item, None)
        if task.state is State.CANCELLED and task.machine:
            self._logs.tell(task.item, f"job {self._name_of(task)} was cancelled")
        elif task.state is State.FAILED and result.detail:
            cause = result.detail.replace("raise --memory", "ask for more")  # No batch file has that flag.
            self._logs.tell(task.item, f"job {self._name_of(task)} failed: {cause}")
        self._notify(
            TaskEnded(
                task.item,
                task.state,
                result.by if task.machine else None,
                result.exit_code,
                result.detail,
                result.ended_at or time.time(),
                result.ran_s,
                result.cpu_s,
                result.peak_memory_bytes,
            )
        )

    def _notify(self, event: TaskStarted | TaskEnded) -> None:
        for path, text in self._listener(event):
            self._journal.writes.append(path, text)

    def _tell(self, position: int, line: str) -> None:
        self._logs.tell(position, line)
        self._journal.tell(line)

    def _is_first_rank(self, task: TaskNews) -> bool:
        return bool(self._job.sweep) or task.task == 0

    def _name_of(self, task: TaskNews) -> str:
        if self._job.sweep:
            return f"{self._job.number}_{self._labels.of(task.item)}"
        return f"{self._job.number}.{task.task}" if task.task else str(self._job.number)

    @cached_property
    def _start(self) -> _Start:
        return _starting_tree(self._channel, self._news.job.id, self._news.inputs, self._news.parents)

    @cached_property
    def _receipts(self) -> Receipts:
        return Receipts(self._root, self._member.path / "fetched" / self._news.job.id)

    @cached_property
    def _known_versions(self) -> set[bytes]:
        """These may be replaced: what the job's parents have replaced, and what `harvester fetch` brought."""
        return {old.fingerprint for old in self._start.obsolete} | self._receipts.fingerprints

    @cached_property
    def _finder(self) -> ChangeFinder:
        given = self._start.entries
        return ChangeFinder(self._job, self._news.job.id, given, self._start.contents, self._receipts.paths)


@lru_cache(maxsize=4)
def _starting_tree(
    channel: RpcClient, job: str, inputs: Blob, parents: tuple[DependencyOutput, ...]
) -> _Start:
    """The tasks of an array end at many different moments, and all started among the same files."""
    transfer = Transfer(channel, job=job)
    made_here: dict[bytes, bytes] = {}

    def keep(data: bytes) -> bytes:
        made_here[digest := digest_of(data)] = data
        return digest

    def read(digest: bytes, length: int) -> bytes:
        return made_here.get(digest) or dict(transfer.fetch({digest: length}))[digest]

    contents = Contents(read, keep)
    load = lru_cache(maxsize=4)(transfer.read_manifest)
    own = load(inputs)
    start = starting_tree(own, parents, load, contents)
    entries = start.entries
    joined = {path for path, each in start.inherited.items() if each.additions}
    inherited = entries.keys() - {entry.path for entry in own.entries}
    copies = (path for path in inherited if isinstance(entries[path], File) and _COPY.search(path))
    return _Start(entries, start.obsolete, sorted(map(os.fsdecode, copies)), joined, contents)


def _shown(folder: Path, path: bytes) -> str:
    return str(folder / os.fsdecode(path))


def _listed(folder: Path, paths: list[bytes]) -> str:
    return some_of([_shown(folder, path) for path in changes.outermost(paths)])
