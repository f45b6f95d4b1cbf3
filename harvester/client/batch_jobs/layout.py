"""Chooses the root of a plan's job, and the place below it of each file that the plan names.

The root is the lowest folder that holds the plan's own and all that must keep its place relative to it. Only
the plan's folder and the named files are sent, so the rest of the root is never read.
"""

import os
import posixpath
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from itertools import islice
from pathlib import Path

from msgspec.structs import replace

from harvester.batch_files.plan import JobPlan
from harvester.client.batch_jobs.mentioned_paths import mentioned_by
from harvester.errors import HarvesterError
from harvester.model import AT_HOME_MAX
from harvester.model.task_setup import TaskSetup
from harvester_checkpoint.store.blobs import digest_of
from harvester_checkpoint.store.manifest import Redirections

FAR_INPUTS = ".harvester-inputs"
"""An input that lies outside the root is found in this folder of the job."""
_NEAR_DEPTH = 3
"""The path of a root that is only convenient has at least this many parts, as `/data/project` has."""
_COMMANDS_READ_MAX = 20


class Layout:
    """All paths are absolute, and have no link among their folders. They are strings, which are quicker."""

    def __init__(self, plan: JobPlan) -> None:
        self._plan = plan
        self._real_folder: Callable[[str], str] = cache(os.path.realpath)
        self._home = os.path.realpath(Path.home())
        default = str(plan.folder or Path.cwd())
        self.tasks = [self._with_real_paths(task, default) for task in plan.tasks]
        self.task_folders = list(dict.fromkeys(task.folder for task in self.tasks))
        self.folder = self._real_folder(default) if plan.folder else _common_folder(self.task_folders)
        """The job's environment is found from here."""
        self.sends_folder = plan.folder is not None and not self.holds_home(self.folder)
        self.rewritten = {self._real(str(path)): content for path, content in plan.rewritten.items()}
        self.inputs = [path for path in dict.fromkeys(self._inputs()) if path not in self.rewritten]
        """The plan names these as inputs."""
        self.root = _common_folder([self.folder, *self.task_folders, *self._folders_of_remaps()])
        if self.root != self.folder and not _can_take_results(self.root):
            raise _too_far_apart(self.root)
        self.mentioned = [path for path in self._mentioned() if self._widen_to(path, only_if_near=False)]
        """The job's scripts name these."""
        for path in self.inputs:
            # What is missing now may come from a job that this one waits for, at its usual place.
            self._widen_to(path, only_if_near=os.path.exists(path))
        self.far_folders: dict[str, str] = {}
        """This maps each side folder that lies outside the root to its place in the job."""
        for path in self._side_folders():
            if not self._widen_to(path, only_if_near=True):
                self.far_folders[path] = self.place_of(path)
        self._log_uses = Counter(log for task in self.tasks for log in {task.stdout, task.stderr} if log)
        self.own_logs = {
            log
            for log, count in self._log_uses.items()
            if (count == 1 or not self.tasks[0].scratch)
            and (place_among(self.far_folders, log) or self._widen_to(log, only_if_near=True))
        }
        """These logs are files of the job. What tasks in scratch folders write to one log is never joined."""

    def with_logs(self, redirections: Redirections) -> Redirections:
        """Adds the logs that may have several writers. That of a single task of an array has only one."""
        shared = (log for log in self.own_logs if self._log_uses[log] > 1 or len(self.tasks) == 1)
        places = frozenset(os.fsencode(self.place_of(log)) for log in shared)
        if self.tasks[0].appends:
            return replace(redirections, continued_logs=places)
        return replace(redirections, emptied_logs=places)

    def holds_home(self, folder: str) -> bool:
        return is_within(self._home, folder)

    def place_of(self, path: str) -> str:
        """Returns the path from the root at which the job has a file. For the root itself it is empty."""
        if place := place_among(self.far_folders, path):
            return place
        if is_within(path, self.root):
            return path[len(self.root) :].replace(os.sep, "/").lstrip("/")
        folder, name = os.path.split(path)
        return f"{FAR_INPUTS}/{digest_of(os.fsencode(folder))[:4].hex()}/{name}"

    @property
    def links(self) -> dict[str, str]:
        """Returns the links through which the job finds its side folders, under any name that it may use."""
        names = (
            (name, str(path))
            for path in self._plan.side_folders
            for name in (str(path), self._real_folder(str(path)))
        )
        return {
            name: self.place_of(self._real_folder(path))
            for name, path in names
            if not is_within(name, self.root)
        }

    def links_at_home(self, places: Iterable[str]) -> tuple[tuple[str, str], ...]:
        """Returns `JobSpec.at_home` for a job that has these files, so that `cd ~/project` works in it."""
        if all(task.scratch for task in self.tasks):
            return ()
        if self.holds_home(self.root):
            home = self.place_of(self._home)
            tops = (place for place in places if posixpath.dirname(place) == home)
            shown = (place for place in tops if not posixpath.basename(place).startswith("."))
            return tuple((posixpath.basename(place), place) for place in islice(shown, AT_HOME_MAX))
        if is_within(self.root, self._home):
            return ((Path(self.root).relative_to(self._home).as_posix(), ""),)
        return ()

    def as_sent(self, task: TaskSetup) -> TaskSetup:
        """Returns one of `tasks` with the paths that a submitted job has."""
        scratch = task.scratch and replace(
            task.scratch,
            inputs=tuple((self.place_of(path), name) for path, name in task.scratch.inputs),
            remaps=tuple((name, self.place_of(path)) for name, path in task.scratch.remaps),
        )
        return replace(
            task,
            command=tuple(map(self._word_as_sent, task.command)),
            folder=self.place_of(task.folder),
            stdin=task.stdin and self.place_of(task.stdin),
            stdout=self.place_of(task.stdout) if task.stdout in self.own_logs else task.stdout,
            stderr=self.place_of(task.stderr) if task.stderr in self.own_logs else task.stderr,
            scratch=scratch,
        )

    def _word_as_sent(self, word: str) -> str:
        return os.path.join(self.root, self.place_of(word)) if word in self.rewritten else word

    def _with_real_paths(self, task: TaskSetup, default_folder: str) -> TaskSetup:
        rewritten = self._plan.rewritten
        scratch = task.scratch and replace(
            task.scratch,
            inputs=tuple((self._real(path), name) for path, name in task.scratch.inputs),
            remaps=tuple((name, self._real(path)) for name, path in task.scratch.remaps),
        )
        return replace(
            task,
            command=tuple(
                self._real(word) if rewritten and os.path.isabs(word) and Path(word) in rewritten else word
                for word in task.command
            ),
            folder=self._real_folder(task.folder or default_folder),
            stdin=self._stream_file(task.stdin),
            stdout=self._stream_file(task.stdout),
            stderr=self._stream_file(task.stderr),
            scratch=scratch,
        )

    def _stream_file(self, path: str) -> str:
        is_a_device = path.startswith("/dev/") and not path.startswith("/dev/shm/")
        return "" if is_a_device or not path else self._real(path)

    def _real(self, path: str) -> str:
        """Resolves the links on the way to a path. One that the path itself names keeps its own name."""
        folder, name = os.path.split(path.rstrip("/") or path)
        if name in ("", ".", ".."):
            return self._real_folder(path)
        return os.path.join(self._real_folder(folder), name)

    def _side_folders(self) -> list[str]:
        return [self._real_folder(str(path)) for path in self._plan.side_folders]

    def _inputs(self) -> Iterator[str]:
        yield from self._side_folders()
        yield from (self._real(os.path.abspath(path)) for path in self._plan.request.inputs)
        for task in self.tasks:
            if task.stdin:
                yield task.stdin
            if task.scratch:
                yield from (path for path, _ in task.scratch.inputs)

    def _folders_of_remaps(self) -> set[str]:
        remaps = (remap for task in self.tasks if task.scratch for remap in task.scratch.remaps)
        return {os.path.dirname(path) for _, path in remaps}

    def _mentioned(self) -> list[str]:
        """A task that has a scratch folder sees only its inputs, whatever its script says."""
        starts = dict.fromkeys((task.command, task.folder) for task in self.tasks if not task.scratch)
        rewritten = {Path(path): content for path, content in self.rewritten.items()}
        paths = (
            self._real(str(path))
            for command, folder in list(starts)[:_COMMANDS_READ_MAX]
            for path in mentioned_by(command, Path(folder), rewritten, inside_too=not self.sends_folder)
        )
        unsent = (path for path in paths if not (self.sends_folder and is_within(path, self.folder)))
        return [path for path in dict.fromkeys(unsent) if not self._is_private(path)]

    def _is_private(self, path: str) -> bool:
        """A mere mention sends neither a home folder nor the settings that are kept in it."""
        return self.holds_home(path) or path.startswith(os.path.join(self._home, "."))

    def _widen_to(self, path: str, *, only_if_near: bool) -> bool:
        """Moves the root up until it holds a path, if that is sound. Returns whether it holds it now.

        A job cannot see a high root at its usual path, which its scripts may spell out.
        """
        if is_within(path, self.root):
            return True
        root = _common_folder([self.root, path])
        is_near = len(Path(root).parts) >= _NEAR_DEPTH and not self.holds_home(root)
        if (only_if_near and not is_near) or not _can_take_results(root):
            return False
        self.root = root
        return True


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip(os.sep) + os.sep)


def place_among(far_folders: Mapping[str, str], path: str) -> str | None:
    """Returns a path's place in the job, if it lies in one of the job's far folders."""
    places = (place + path[len(folder) :] for folder, place in far_folders.items() if is_within(path, folder))
    return next(places, None)


def _common_folder(paths: list[str]) -> str:
    try:
        return os.path.commonpath(paths)
    except ValueError:  # They are on different drives.
        return os.sep


def _can_take_results(root: str) -> bool:
    return os.path.dirname(root) != root and os.access(root, os.W_OK)


def _too_far_apart(root: str) -> HarvesterError:
    return HarvesterError(
        f"the job's folders and outputs have only {root} in common, where no results can be put; "
        "keep them all below one folder of your own"
    )
