"""Decides which files travel with a job, before any of them is read."""

import os
import re
import shutil
import stat
import sys
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from harvester.client import credentials, exclusions
from harvester.client.commands.places import environment_of
from harvester.client.dependencies import project_of
from harvester.client.hashes import KnownHashes
from harvester.client.relocated_inputs import RelocatedInputs
from harvester.errors import HarvesterError
from harvester.formatting.text import some_of
from harvester.formatting.units import format_size
from harvester.host.terminal import notice
from harvester.membership.member import MemberFolder
from harvester_checkpoint.store import trees
from harvester_checkpoint.store.manifest import Redirections
from harvester_checkpoint.store.trees import ScannedFile

if TYPE_CHECKING:
    from harvester.model.task_setup import TaskSetup

FOLDER_BYTES_MAX = 2 << 30
FOLDER_ENTRIES_MAX = 100_000
"""Both guard against a mistake, so what is named with `--input` does not count."""

_SCRIPTS = (".py", ".ipynb")
_SHEBANG_BYTES_MAX = 4096
_CURE = f"list what the job does not need in {exclusions.IGNORE_FILE}, and name large data with --input"


class InputSelection:
    """The files that will travel with a job, and its command as it will read in the job's own folder.

    Making one checks the limits, and tells the user what is left behind.
    """

    def __init__(
        self,
        root: Path,
        member: MemberFolder,
        command: Sequence[str],
        inputs: Sequence[str],
        image: str | None = None,
    ) -> None:
        self._start(root, member, image)
        command = command if image else (*_python_on_first_line(command[0]), *command)
        self.interpreter = None if image else _interpreter_named_by(command[0])
        command = ("python", *command[1:]) if self.interpreter else command
        runs_a_script = command[0] in ("python", "python3") and command[1:] and command[1].endswith(".py")
        program, *arguments = command[1:] if runs_a_script else command
        if program.endswith(_SCRIPTS) and not os.path.isfile(program):
            raise HarvesterError(f"there is no script {program} in {root}")
        named = {self._place_of(path) for path in inputs}
        self._add_folder(named)
        relocated = RelocatedInputs(root, {path: self._add_named(path, "--input") for path in inputs})
        program = self._add_program(program, relocated)
        arguments = relocated.translate_arguments(arguments)
        self.originals = credentials.withhold(self.found, member, named, project_of(root))
        self.program = self.found.get(Path(os.path.normpath(program)).as_posix())
        python = command[:1] if image and runs_a_script else ()  # An image's `python` may not be `python3`.
        self.command = (*python, *self._launcher_of(program), program, *arguments)
        self._report()
        relocated.report()
        if outside := [word for word in arguments if word.rpartition("=")[2].startswith("../")]:
            notice(f"the job sees only its own folder, so it can neither read nor return {some_of(outside)}")

    def _start(self, root: Path, member: MemberFolder, image: str | None) -> None:
        """Begins with no file selected."""
        self.root = root
        self.found: dict[str, ScannedFile] = {}
        """These are the files by their paths in the job's folder, each after its parent."""
        self.packages: dict[str, ScannedFile] = {}
        self.attachments: dict[str, bytes] = {}
        self.attached_files: dict[str, ScannedFile] = {}
        """These are attachments too. An agent fetches one only if it needs it to build the environment."""
        self.hashes = KnownHashes(member, root)
        self._member = member
        self._member_folder = os.path.realpath(member.path)
        self._sources: dict[str, str] = {}
        """This maps the place of each named file or folder to its real path."""
        self._secrets: list[str] = []
        self._unreadable: list[str] = []
        self._has_image = image is not None
        self._image_archive = _archive_of(image) if image else None
        """This travels as the job's image, and so not as one of its files."""
        self.interpreter = None
        """This is the submitter's Python, if the command names a particular one. The job gets its like."""
        self.program = None
        self.originals = {}
        """For each file that travels without an index's password, this holds where the user's own is."""
        self.tasks: Sequence[TaskSetup] = ()
        """If the job's tasks have commands of their own, these are they, with the submitter's paths."""
        self.entrypoint: tuple[str, ...] = ()
        """If the job runs its image's entrypoint, this goes before the command of each of those tasks."""
        self.substitutes: dict[Path, Path] = {}
        """At each of these paths the job finds the contents of another file."""
        self.stand_ins: Mapping[str, str] = {}
        self.may_load_modules = False
        """These two are as in a `JobPlan`."""
        self.redirections: Redirections | None = None
        """This is as in a `Manifest`."""

    def has(self, path: Path) -> bool:
        """Tells whether the file at this absolute path travels among the job's own."""
        if path in self.substitutes.values():
            return True
        return (
            path.drive == self.root.drive and Path(os.path.relpath(path, self.root)).as_posix() in self.found
        )

    def attach(self, name: str, file: Path) -> None:
        """Sends a file from which an agent may have to build the job's environment."""
        source = os.path.realpath(file)
        self.attached_files[name] = ScannedFile(file.name, source, os.stat(source))

    def look_again(self) -> None:
        """Finds the files of the same folder and inputs as they are now, and gives no notices."""
        self._secrets = []
        self._unreadable = []
        self._add_folder(set(self._sources))
        for place, source in self._sources.items():
            if os.path.exists(source):
                self._add_source(place, source)
        self.originals = credentials.withhold(self.found, self._member, self._sources, project_of(self.root))

    def _add_folder(self, named: set[str]) -> None:
        self.looked_at_ns = time.time_ns()
        self.top = ScannedFile("", str(self.root), os.stat(self.root))
        is_ignored = ignored_in(self.root)

        def wanted(found: ScannedFile) -> bool:
            return found.path not in named and not is_ignored(found) and self._travels(found)

        self.found = {
            each.path: each for each in islice(trees.walk(self.root, wanted), FOLDER_ENTRIES_MAX + 1)
        }
        sizes: Counter[str] = Counter()
        for found in self.found.values():
            sizes[found.path.partition("/")[0]] += found.status.st_size
        largest = (
            ", ".join(f"{name} ({format_size(size)})" for name, size in sizes.most_common(3)) or "nothing"
        )
        if Path(os.path.realpath(Path.home())).is_relative_to(self.root):
            raise HarvesterError(
                f"{self.root} holds your whole home folder, which is not sent "
                f"(its largest entries: {largest}); run from a folder that holds just the job"
            )
        if sizes.total() > FOLDER_BYTES_MAX:
            raise HarvesterError(
                f"this folder holds {format_size(sizes.total())}, over the limit of "
                f"{format_size(FOLDER_BYTES_MAX)} (its largest entries: {largest}); {_CURE}"
            )
        if len(self.found) > FOLDER_ENTRIES_MAX:
            fullest = Counter(path.partition("/")[0] for path in self.found).most_common(1)[0][0]
            raise HarvesterError(
                f"this folder is over the limit of {FOLDER_ENTRIES_MAX} files (most: {fullest}); {_CURE}"
            )

    def _add_named(self, path: str, named_as: str) -> str:
        """Adds what a path leads to, wherever that is, and returns its place in the job's folder."""
        place = self._place_of(path)
        source = os.path.realpath(path)
        if not (os.path.isfile(source) or os.path.isdir(source)):
            raise HarvesterError(f"{named_as} {path}: there is no such file or folder")
        if self.root.is_relative_to(source):
            raise HarvesterError(f"{named_as} {path} holds this whole folder; name only what the job needs")
        there = self.root / place
        if os.path.lexists(there) and os.path.realpath(there) != source:
            raise HarvesterError(f"{path} would land on {place}, which this folder already has")
        if place in self.found and os.path.realpath(self.found[place].source) != source:
            raise HarvesterError(f"{path} would land on {place}, as another input does")
        self._sources[place] = source
        self._add_source(place, source)
        return place

    def _add_source(self, place: str, source: str) -> None:
        for parent in map(str, reversed(PurePosixPath(place).parents[:-1])):
            self.found[parent] = ScannedFile(parent, str(self.root / parent), os.stat(self.root / parent))
        self.found[place] = top = ScannedFile(place, source, os.stat(source))
        for found in trees.walk(Path(source), self._travels, f"{place}/") if top.is_folder else ():
            if not (found.is_link and found.path in self.found):  # Another input may have followed this link.
                self.found[found.path] = found

    def _add_program(self, program: str, relocated: RelocatedInputs) -> str:
        """Makes sure that the program travels if it must, and returns its name in the job's folder."""
        if sent_as := relocated.translate(program):
            place = sent_as
        elif program.endswith(_SCRIPTS) or (program.startswith("../") and os.path.isfile(program)):
            place = self._add_named(program, "the program")
        elif os.path.isabs(program) and self.has(Path(os.path.normpath(program))):
            place = self._place_of(program)
        else:
            return program
        return place if place.endswith(_SCRIPTS) and not place.startswith("-") else f"./{place}"

    def _launcher_of(self, word: str) -> list[str]:
        """Checks the program. For a script with no x bit, it returns the interpreter on its `#!` line."""
        if self.program is None or not os.path.isfile(self.program.source) or word.endswith(_SCRIPTS):
            return []
        if not (os.path.dirname(word) or shutil.which(word) or self._has_image):
            raise HarvesterError(f"{word} is in this folder, so write it as ./{word}")
        if "/" not in word:
            return []
        with open(self.program.source, "rb") as file:
            first_line = file.readline(_SHEBANG_BYTES_MAX)
        is_script = first_line.startswith(b"#!")
        if is_script and first_line.endswith(b"\r\n"):
            raise HarvesterError(
                f"{word} has Windows line endings, so Linux cannot start it; save it with LF"
            )
        if sys.platform == "win32" or os.stat(self.program.source).st_mode & stat.S_IXUSR:
            return []
        if not is_script:
            notice(
                f"{word} has neither an x bit nor a #! line; run `chmod +x` on it, or name its interpreter"
            )
            return []
        # Like Linux, this passes all that follows the interpreter as one argument.
        return first_line[2:].decode(errors="replace").strip().split(maxsplit=1)

    def _place_of(self, path: str) -> str:
        """Returns the place of a path in the job's folder. Something from outside lands at the top."""
        whole = Path(os.path.abspath(path))
        for candidate in (whole, whole.parent.resolve() / whole.name):
            if candidate.is_relative_to(self.root):
                return candidate.relative_to(self.root).as_posix()
        return whole.name

    def _travels(self, found: ScannedFile) -> bool:
        if exclusions.is_clutter(found) or found.source in (self._member_folder, self._image_archive):
            return False
        if not found.is_readable:
            self._unreadable.append(found.path)
        elif exclusions.is_secret(found) or found.source == os.path.join(self._member_folder, "member.json"):
            self._secrets.append(found.path)
        else:
            return True
        return False

    def _report(self) -> None:
        if self._unreadable:
            raise HarvesterError(
                f"cannot read {some_of(self._unreadable)}; mend that, or list it in {exclusions.IGNORE_FILE}"
            )
        if secrets := [path for path in dict.fromkeys(self._secrets) if path not in self.found]:
            notice(f"left behind as secret: {some_of(secrets)}; --input sends a file anyway")
        if self.originals:
            notice(f"sent without the index's password: {some_of(list(self.originals))}")
        links = (found for found in self.found.values() if found.is_link)
        if strays := [
            link.path for link in links if not Path(os.path.realpath(link.source)).is_relative_to(self.root)
        ]:
            notice(f"links that lead out of this folder: {some_of(strays)}; --input sends what is behind one")


def _python_on_first_line(word: str) -> list[str]:
    """Returns the Python on the `#!` line of a command such as `./train.py`, if it is an environment's."""
    is_script = "/" in word and word.endswith(".py") and os.path.isfile(word)
    if not (is_script and os.access(word, os.R_OK | os.X_OK)):
        return []
    with open(word, "rb") as file:
        found = re.match(rb"#! *(/\S+)", file.readline(_SHEBANG_BYTES_MAX))
    python = _interpreter_named_by(os.fsdecode(found[1])) if found else None
    return [python] if python and environment_of(Path(python)) else []


def _interpreter_named_by(word: str) -> str | None:
    is_particular = re.fullmatch(r".*[/\\]python[\d.]*(\.exe)?|python3\.\d+", word)
    return shutil.which(word) if is_particular else None


def ignored_in(root: Path) -> Callable[[ScannedFile], bool]:
    if not (root / exclusions.IGNORE_FILE).exists():
        return lambda _: False
    from harvester.client import ignore_file  # Compiling its patterns takes a few milliseconds.

    return ignore_file.read(root)


def _archive_of(image: str) -> str | None:
    """Returns the real path of the file that holds an image, unless the image is in a registry."""
    from harvester.client.dependencies.images.names import archive_named_by

    archive = archive_named_by(image)
    return os.path.realpath(archive) if archive else None
