"""Decides which files travel with a plan's job."""

import os
import posixpath
import time
from pathlib import Path

from harvester.client import credentials
from harvester.client.batch_jobs.layout import Layout, is_within
from harvester.client.commands.sending import stored_script
from harvester.client.dependencies import project_of
from harvester.client.hashes import KnownHashes
from harvester.client.input_files import FOLDER_BYTES_MAX, FOLDER_ENTRIES_MAX, InputSelection, ignored_in
from harvester.errors import HarvesterError
from harvester.formatting.text import some_of
from harvester.formatting.units import format_size
from harvester.host.terminal import notice
from harvester.membership.member import MemberFolder
from harvester_checkpoint.store import trees
from harvester_checkpoint.store.trees import ScannedFile


class PlanSelection(InputSelection):
    """The files of a plan's job.

    At first its `root` is the plan's folder, from which the environment is found as for any job, and a path
    in `found` may start with `../`. `move_to_root` then gives each file its place in the job.
    """

    def __init__(self, layout: Layout, member: MemberFolder, image: str | None, *, has_parents: bool) -> None:
        """With `has_parents` an input may be missing, since a job that this one waits for may make it."""
        self._start(Path(layout.folder), member, image)
        self._layout = layout
        self._has_parents = has_parents
        self.tasks = layout.tasks
        self.far_folders = layout.far_folders
        self.command = layout.tasks[0].command
        self.substitutes = {
            Path(path): stored_script(content, member) for path, content in layout.rewritten.items()
        }
        self.look_again()
        self._report()
        if sent := [self._key_of(path) for path in layout.mentioned if self._key_of(path) in self.found]:
            reason = "also sent" if layout.sends_folder else "the folder is not sent whole, but these are"
            notice(f"{reason}, since the job's script names them: {some_of(sent)}")

    @property
    def rewritten_places(self) -> list[str]:
        return list(map(self._layout.place_of, self._layout.rewritten))

    def look_again(self) -> None:
        layout = self._layout
        self._secrets = []
        self._unreadable = []
        self.looked_at_ns = time.time_ns()
        self.found = {}
        if layout.sends_folder:
            self._add_folder(set())
        for folder in layout.task_folders:
            if not os.path.isdir(folder):
                raise HarvesterError(f"there is no folder {folder} for the job to start in; make it first")
            self._add_empty_folder(folder)
        for path in layout.mentioned:
            self._add_mentioned(path)
        for path in layout.inputs:
            self._add_input(path)
        self._add_logs()
        for script, copy in self.substitutes.items():
            self._add_one(str(script), str(copy))
        named = {self._key_of(path) for path in (*layout.inputs, *layout.rewritten)}
        self.originals = credentials.withhold(self.found, self._member, named, project_of(self.root))

    def move_to_root(self) -> None:
        layout = self._layout
        self.root = Path(layout.root)
        self.hashes = KnownHashes(self._member, self.root)
        by_folder = self.found
        self.found = {}
        for key, found in by_folder.items():
            if place := layout.place_of(os.path.normpath(os.path.join(layout.folder, key))):
                self._add_parents(place)
                self.found[place] = found._replace(path=place)
        if subfolder := layout.place_of(layout.folder):
            self._add_parents(f"{subfolder}/")

    def _add_parents(self, place: str) -> None:
        parent = posixpath.dirname(place)
        if parent and parent not in self.found:
            self._add_parents(parent)
            source = self.root / parent if os.path.isdir(self.root / parent) else self.root
            self.found[parent] = ScannedFile(parent, str(source), os.stat(source))

    def _add_logs(self) -> None:
        """Sends each log's folder, and what a log already holds if the task adds to it."""
        own_logs = self._layout.own_logs
        for folder in filter(os.path.isdir, {os.path.dirname(log) for log in own_logs}):
            self._add_empty_folder(folder)
        continued = {log for task in self.tasks if task.appends for log in (task.stdout, task.stderr)}
        for log in filter(os.path.isfile, sorted(continued & own_logs)):
            self._add_one(log, os.path.realpath(log))

    def _add_input(self, path: str) -> None:
        source = os.path.realpath(path)
        if not (os.path.isfile(source) or os.path.isdir(source)):
            if self._has_parents:
                return
            raise HarvesterError(f"the job's input {path} does not exist; correct its name, or make it first")
        if self._layout.holds_home(source):
            raise HarvesterError(
                f"the input {path} holds your whole home folder; name only what the job needs"
            )
        top = self._add_one(path, source)
        if not top.is_readable:
            self._unreadable.append(path)
        elif top.is_folder:
            self.found |= {
                each.path: each for each in trees.walk(Path(source), self._travels, f"{top.path}/")
            }

    def _add_mentioned(self, path: str) -> None:
        source = os.path.realpath(path)
        if not (os.path.isfile(source) or os.path.isdir(source)):
            self._add_empty_folder(os.path.dirname(path))
            return
        top = ScannedFile(self._key_of(path), source, os.stat(source))
        if self._layout.holds_home(source) or not self._travels(top):
            return
        self.found[top.path] = top
        if top.is_folder:
            self._add_contents(path, source)

    def _add_contents(self, path: str, source: str) -> None:
        """Adds a folder that a script names, under the rules and limits of a job's own folder."""
        is_ignored = ignored_in(Path(source))
        own_folder = self._layout.folder if self._layout.sends_folder else ""

        def is_wanted(found: ScannedFile) -> bool:
            return found.source != own_folder and not is_ignored(found) and self._travels(found)

        size_bytes = 0
        for count, found in enumerate(trees.walk(Path(source), is_wanted)):
            size_bytes += found.status.st_size
            if size_bytes > FOLDER_BYTES_MAX or count == FOLDER_ENTRIES_MAX:
                raise HarvesterError(
                    f"the job's script names {path}, which is over the limit of "
                    f"{format_size(FOLDER_BYTES_MAX)} or {FOLDER_ENTRIES_MAX} files; "
                    "list what the job does not need in a .harvesterignore there"
                )
            key = self._key_of(os.path.join(path, found.path))
            self.found[key] = found._replace(path=key)

    def _add_empty_folder(self, folder: str) -> None:
        if self._key_of(folder) not in self.found and is_within(folder, self._layout.root):
            self._add_one(folder, folder)

    def _add_one(self, path: str, source: str) -> ScannedFile:
        found = ScannedFile(self._key_of(path), source, os.stat(source))
        self.found[found.path] = found
        return found

    def _key_of(self, path: str) -> str:
        return os.path.relpath(path, self._layout.folder).replace(os.sep, "/")
