"""Chooses the files that travel with one of Snakemake's jobs.

A job reads the whole workflow again, and that may open a sample sheet or list a folder of data. So besides
its own inputs it gets the folder's small files, and in place of each large one a link that leads nowhere.
A listing then has the same names as here, and a rule that reads an undeclared large file fails.
"""

import os
import posixpath
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from harvester.client import credentials, exclusions
from harvester.client.dependencies import project_of
from harvester.client.hashes import KnownHashes
from harvester.client.input_files import FOLDER_ENTRIES_MAX, InputSelection, ignored_in
from harvester.errors import HarvesterError
from harvester.membership.member import MemberFolder
from harvester_checkpoint.store import trees
from harvester_checkpoint.store.trees import ScannedFile
from snakemake_executor_plugin_harvester.rule_job import RuleJob, WorkflowFiles

SMALL_FILE_BYTES_MAX = 1 << 20
SMALL_FILES_BYTES_MAX = 32 << 20
STATE_FOLDER = ".snakemake"
_NOWHERE = "not-sent/declare-it-as-an-input"


class FolderListing:
    """What the workflow's folders hold now, by absolute paths and with links followed."""

    def __init__(self, workflow: WorkflowFiles, member: MemberFolder) -> None:
        self.workflow = workflow
        self.found: dict[Path, ScannedFile] = {}
        self._member_folder = os.path.realpath(member.path)
        self._home = Path(os.path.realpath(Path.home()))
        for folder in workflow.folders:
            if self._home.is_relative_to(folder):
                raise HarvesterError(f"{folder} holds your whole home folder; give the workflow its own")
            if not any(other in folder.parents for other in workflow.folders):
                self._add_contents(folder)
        self.small: set[Path] = set()
        room_bytes = SMALL_FILES_BYTES_MAX
        for path, found in sorted(self.found.items(), key=lambda item: item[1].status.st_size):
            if found.is_file and found.status.st_size <= min(room_bytes, SMALL_FILE_BYTES_MAX):
                room_bytes -= found.status.st_size
                self.small.add(path)

    def _add_contents(self, folder: Path) -> None:
        is_ignored = ignored_in(folder)

        def is_wanted(found: ScannedFile) -> bool:
            if found.name == STATE_FOLDER or found.source == self._member_folder or is_ignored(found):
                return False
            if folder / found.path in self.workflow.unfinished or not found.is_readable:
                return False
            return not (exclusions.is_clutter(found) or exclusions.is_secret(found))

        for found in walk_through_links(folder, is_wanted):
            self.found[folder / found.path] = found
            if len(self.found) > FOLDER_ENTRIES_MAX:
                raise HarvesterError(
                    f"{folder} holds over {FOLDER_ENTRIES_MAX:,} files; "
                    f"list those that the workflow does not look at in {exclusions.IGNORE_FILE}"
                )


def walk_through_links(
    folder: Path, is_wanted: Callable[[ScannedFile], bool], prefix: str = "", outer: tuple[Path, ...] = ()
) -> Iterator[ScannedFile]:
    """Workflows often link to their data. A link that leads up, nowhere or to a home folder stays a link."""
    outer = (*outer, Path(os.path.realpath(folder)))
    for found in trees.walk(folder, is_wanted, prefix):
        target = _target_to_follow(found.source, outer) if found.is_link else None
        if target is None:
            yield found
        elif is_wanted(behind := ScannedFile(found.path, str(target), target.stat())):
            yield behind
            if behind.is_folder:
                yield from walk_through_links(target, is_wanted, f"{found.path}/", outer)


def _target_to_follow(link: str, outer: tuple[Path, ...]) -> Path | None:
    target = Path(os.path.realpath(link))
    is_above = any(each.is_relative_to(target) for each in (*outer, Path(link).parent, Path.home().resolve()))
    return target if (target.is_file() or target.is_dir()) and not is_above else None


class RuleSelection(InputSelection):
    """The files of one job. Its environment is found from the current folder, before `move_to_root`."""

    def __init__(self, job: RuleJob, listing: FolderListing, member: MemberFolder) -> None:
        self._start(Path.cwd(), member, None)
        self._job = job
        self._listing = listing
        self.job_root = _root_of(job, listing.workflow)
        self.interpreter = sys.executable
        self.command = ("bash", "-c", f"python -m snakemake\n{job.shell_code}")
        self.look_again()

    def look_again(self) -> None:
        job = self._job
        listing = self._listing
        self.found = {}
        inputs = [Path(os.path.abspath(each)) for each in job.inputs]
        products = {Path(os.path.abspath(each)) for each in (*job.outputs, *job.logs)}
        declared = {*inputs, *products}
        for path, found in listing.found.items():
            if not found.is_file:
                self._add(path, found.source)
            elif path in listing.small or _is_named_after(path, declared):
                with suppress(FileNotFoundError):  # Snakemake may have removed a temporary file since.
                    self._add(path, found.source)
            else:
                self._add(path, self._link_to_nowhere())
        for path in (*listing.workflow.sources, *inputs):
            self._add_input(path)
        named = {self._key_of(path) for path in inputs}
        self.originals = credentials.withhold(self.found, self._member, named, project_of(self.root))

    def move_to_root(self) -> None:
        """Gives each file its path from the job's root, after the folders that it lies in."""
        folder = self.root
        by_folder = self.found
        self.root = self.job_root
        self.hashes = KnownHashes(self._member, self.root)
        self.found = {}
        for each in self._listing.workflow.folders:
            self._add_parents(f"{self._key_of(each)}/")
        for key, found in by_folder.items():
            place = self._key_of(folder / key)
            self._add_parents(place)
            self.found[place] = found._replace(path=place)

    def _add_parents(self, place: str) -> None:
        parent = posixpath.dirname(place)
        if parent not in ("", ".") and not (parent in self.found and self.found[parent].is_folder):
            self._add_parents(parent)
            self._add(self.root / parent, os.path.realpath(self.root / parent))

    def _add_input(self, path: Path) -> None:
        source = os.path.realpath(path)
        if not (os.path.isfile(source) or os.path.isdir(source)):
            raise HarvesterError(f"the input {path} is neither a file nor a folder")
        if self.job_root.is_relative_to(path) or Path.home().resolve().is_relative_to(source):
            raise HarvesterError(
                f"the input {path} holds the whole workflow or home; name what the rule reads"
            )
        self._add(path, source)
        for found in walk_through_links(path, self._travels) if os.path.isdir(source) else ():
            self._add(path / found.path, found.source)

    def _add(self, path: Path, source: str) -> None:
        key = self._key_of(path)
        self.found[key] = ScannedFile(key, source, os.lstat(source))

    def _key_of(self, path: Path) -> str:
        return os.path.relpath(path, self.root).replace(os.sep, "/")

    def _link_to_nowhere(self) -> str:
        link = self._member.path / "link-to-nowhere"
        if not link.is_symlink():
            self._member.make()
            with suppress(FileExistsError):
                link.symlink_to(_NOWHERE)
        return str(link)


def _is_named_after(path: Path, declared: set[Path]) -> bool:
    """An index such as `genome.fa.bwt` is seldom declared beside its `genome.fa`."""
    while path.suffix:
        if (path := path.with_suffix("")) in declared:
            return True
    return False


def _root_of(job: RuleJob, workflow: WorkflowFiles) -> Path:
    """Returns the lowest folder that holds the workflow and all that the job names by a relative path."""
    named = (*job.inputs, *job.outputs, *job.logs)
    relative = (os.path.dirname(os.path.abspath(each)) for each in named if not os.path.isabs(each))
    sources = (each.parent for each in workflow.sources)
    root = Path(os.path.commonpath([*workflow.folders, *sources, *relative]))
    for path in filter(os.path.isabs, named):
        if not Path(os.path.abspath(path)).is_relative_to(root):
            raise HarvesterError(
                f"{path} lies outside {root}, and a job has no other folder; link its folder into the "
                "workflow's and name it by that link, or mark the rule `localrule: True`"
            )
    if root == root.parent:
        raise HarvesterError(f"the workflow's files have only {root} in common; keep them below one folder")
    return root
