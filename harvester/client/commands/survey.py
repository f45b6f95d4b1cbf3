"""Follows a command through its shell scripts, and notes each program and environment that it would use."""

import os
import re
import shutil
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from msgspec import Struct, field

from harvester.client.commands import stand_ins
from harvester.client.commands.call import UNKNOWN, Call, split_options
from harvester.client.commands.places import (
    behind_shim,
    conda_prefix_named,
    environment_of,
    is_part_of_system,
    pyenv_prefix_named,
)
from harvester.client.input_files import InputSelection
from harvester.host.paths import is_conda_prefix, programs_in

if TYPE_CHECKING:
    from harvester.model.task_setup import TaskSetup

_SHELLS = ("sh", "bash", "dash", "zsh", "ksh")
_PYTHON = re.compile(r"python(3(\.\d+)?)?(\.exe)?")
_CONSOLE_SCRIPT = re.compile(rb"#!(.*python|/bin/sh\n'''exec' )")
"""Installers write the second form where the path of Python is too long for the first."""
_PROBES = ("which", "type", "hash")
_BUILT_INS = {"echo", "printf", "test", "[", "true", "false", "kill", "pwd", "exec", "command", "time"}
"""A shell has these itself, although there are programs of the same names."""
_KNOWN_VARIABLES = ("HOME", "USER", "PATH", "VIRTUAL_ENV", "CONDA_PREFIX", "LD_LIBRARY_PATH", "PYENV_ROOT")
_JOBS_PYTHON_PATH = f"{UNKNOWN}PYTHONPATH"
"""This stands for the PYTHONPATH with which the job starts."""
_UNKNOWN_ENVIRONMENT = f"{UNKNOWN}environment"
"""On PATH, this stands for an environment that a tool would choose, or that has yet to be made."""
_STARTUP_FILES = (".bashrc", ".bash_profile", ".profile", ".zshrc", ".zshenv")
_SCRIPT_BYTES_MAX = 256 << 10
_SCRIPTS_MAX = 100
_COMMANDS_MAX = 200


class PythonRun(NamedTuple):
    command: tuple[str, ...]
    script: Path | None


class Findings(Struct):
    """What a command would use. The lists are in the order of use, and may repeat an item."""

    python_runs: list[PythonRun] = field(default_factory=list)
    pythons: list[Path] = field(default_factory=list)
    """Those runs would use these interpreters here. None is listed where a tool such as uv would choose."""
    runs_python_deactivated: bool = False
    """One of those runs comes after the script has deactivated its environment."""
    replaces_python_path: bool = False
    """One of those runs has a PYTHONPATH from which the job's own has been dropped."""
    console_scripts: list[PythonRun] = field(default_factory=list)
    """These are commands that Python packages have installed. What they import names those packages."""
    named_venvs: list[Path] = field(default_factory=list)
    """The job activates these, or has their paths in it."""
    implied_venvs: list[Path] = field(default_factory=list)
    """The job runs a program that PATH leads to in these."""
    created_venvs: list[Path] = field(default_factory=list)
    conda_environments: list[str] = field(default_factory=list)
    """These are names or paths."""
    conda_programs: list[Path] = field(default_factory=list)
    """The job runs these programs of conda environments by their bare names."""
    tools: dict[str, list[Call]] = field(default_factory=dict)
    """These calls go to stand-ins, such as the one for `conda`."""
    replaced_files: dict[Path, str] = field(default_factory=dict)
    """The job finds the stand-in of this name at each of these paths."""
    uses_pip: bool = False
    folder_programs: list[Path] = field(default_factory=list)
    own_programs: list[Path] = field(default_factory=list)
    library_folders: list[Path] = field(default_factory=list)
    """Those programs run with these on LD_LIBRARY_PATH, if the job sets that itself."""
    on_path: set[Path] = field(default_factory=set)
    """The job runs these programs by their bare names."""
    system_programs: dict[str, Path] = field(default_factory=dict)
    """These are listed by the words that name them."""
    required: set[str] = field(default_factory=set)
    """These are the words among those without which the job would fail."""
    unsent_files: list[Path] = field(default_factory=list)
    """The job reads these with `source`. They often hold secrets, so they do not travel."""
    windows_scripts: list[Path] = field(default_factory=list)
    """These shell scripts have Windows line endings."""


class Survey:
    def __init__(
        self, selection: InputSelection, variables: Mapping[str, str], given: Collection[str] = ()
    ) -> None:
        """`variables` are those that the user has set for the job. The agent adds the `given` commands."""
        self._given = given
        self.findings = Findings()
        self._selection = selection
        self._root = selection.root
        self._folders = [selection.root]
        """A relative path may start from any of these."""
        self._variables = {name: os.environ[name] for name in _KNOWN_VARIABLES if name in os.environ}
        self._variables |= {"PWD": str(selection.root), **variables, "PYTHONPATH": _JOBS_PYTHON_PATH}
        self._is_deactivated = False
        self._probed: set[str] = set()
        self._has_modules = False
        """A module may supply any program from here on."""
        self._read: set[object] = set()
        self._substitutes = selection.substitutes

    def follow_tasks(self, tasks: Sequence["TaskSetup"]) -> None:
        """Follows each task's own command, but only one of those that differ in nothing but numbers."""
        alike = {(_program_of(task), *map(_without_numbers, task.command[1:])): task for task in tasks}
        by_program = {words[0]: task for words, task in alike.items()}
        variables = self._variables
        for task in (*by_program.values(), *islice(alike.values(), _COMMANDS_MAX)):
            folder = Path(task.folder)
            rewritten = self._selection.substitutes
            inputs = ((Path(path), name) for path, name in (task.scratch.inputs if task.scratch else ()))
            staged = {folder / name: rewritten.get(path, path) for path, name in inputs if name}
            self._substitutes = rewritten | staged
            self._folders = [folder]
            self._variables = variables | {"PWD": task.folder} | task.variables
            is_script = task.command[0].endswith(".py")
            self.follow(Call(("python", *task.command) if is_script else task.command))

    def follow(self, call: Call) -> None:
        with self._restoring(*dict(call.variables)):
            self._variables.update(call.variables)
            self._follow(call)

    @contextmanager
    def _restoring(self, *names: str) -> Iterator[None]:
        before = {name: self._variables.get(name, "") for name in names}
        yield
        self._variables.update(before)

    def _follow(self, call: Call) -> None:
        first, *arguments = call.words
        if first in ("source", "."):
            self._source(arguments)
        elif first == "deactivate":
            # An `activate` script defines this function, although pyenv has a program of that name.
            self._is_deactivated = self._variables.get("VIRTUAL_ENV") != os.environ.get("VIRTUAL_ENV")
        elif first in ("module", "ml") and first in self._selection.stand_ins:
            self._has_modules = self._selection.may_load_modules
        elif first in ("cd", "pushd"):
            self._folders += filter(None, map(self._find, arguments[-1:]))
        elif first == "eval":
            self.follow_script(os.fsencode(" ".join(arguments)), ())
        elif first in _PROBES or (first == "command" and arguments[:1] in (["-v"], ["-V"])):
            self._probed.update(arguments)
        elif stand_ins.answers(call) and not self._fills_its_own_venv(call):
            self._use_tool(call)
        elif _PYTHON.fullmatch(call.name):
            self._run_python(call)
        elif launched := call.launched():
            self._run_program(call)
            self.follow(launched)
        else:
            self._run_program(call)
            self._follow_arguments(call)

    def follow_script(self, source: bytes, arguments: tuple[str, ...]) -> None:
        if (source, arguments) in self._read or len(self._read) == _SCRIPTS_MAX:
            return
        self._read.add((source, arguments))
        from harvester.client.commands.shell import Script  # Only a shell script pays for the parser.

        for call in Script(source, self._variables, arguments).calls():
            if call.words[0] not in _BUILT_INS or call.words[0] == "command":
                self.follow(call)
            elif launched := call.launched():
                self.follow(launched)

    def _follow_arguments(self, call: Call) -> None:
        if call.name in _SHELLS:
            self._run_shell(call)
        elif call.name == "virtualenv" or call.words[:2] == ("uv", "venv"):
            self._create_venv(call, call.words[2:] if call.name == "uv" else call.words[1:])
        elif call.name == "make":
            self._read_makefile()

    def _run_shell(self, call: Call) -> None:
        with_values = [word for word in call.words if re.fullmatch(r"-[a-z]*[oO]", word)]
        options, rest = split_options(call.words[1:], with_values)
        letters = "".join(option for option, _ in options if not option.startswith("--"))
        if "l" in letters or "--login" in dict(options):
            # A login shell reads the machine's /etc/profile, which may set PATH afresh, and then this file.
            self._replace(Path.home() / (".zprofile" if call.name == "zsh" else ".profile"), "activate")
        if rest and "c" in letters:
            self.follow_script(os.fsencode(rest[0]), rest[1:])
        elif not rest or "s" in letters:
            self.follow_script(os.fsencode(call.stdin), (call.name, *rest))
        elif script := self._find(rest[0]):
            self._note_file(script)
            self._follow_file(script, rest)

    def _follow_file(self, script: Path, arguments: tuple[str, ...]) -> None:
        self._folders += {script.parent} - set(self._folders)
        source = _start_of(script, _SCRIPT_BYTES_MAX)
        if source.partition(b"\n")[0].endswith(b"\r"):
            self.findings.windows_scripts.append(script)
        self.follow_script(source, arguments)

    def _source(self, arguments: list[str]) -> None:
        word, *rest = arguments or [""]
        file = self._find(word)
        name = os.path.basename(word)
        prefix = environment_of(file) if file else None
        if name == "activate" and prefix and not is_conda_prefix(prefix):
            self._name_venv(prefix)
        elif word == "activate" or (name == "activate" and prefix):
            self._replace(file, "activate")
            self._use_tool(Call(("conda", "activate", *(rest or [str(prefix or "base")]))))
        elif name in ("conda.sh", "mamba.sh", "micromamba.sh") and not (file and self._selection.has(file)):
            self._replace(file, "activate")
            self.findings.tools.setdefault("conda", [])
        elif name == "activate" and not file:
            self._activate_missing(Path(os.path.abspath(self._root / word)).parent.parent)
        elif file and self._selection.has(file):
            self._follow_file(file, (word, *rest))
        elif file and not is_part_of_system(file):
            self.findings.unsent_files.append(file)
            if name in _STARTUP_FILES:
                self._replace(file, "activate")

    def _activate_missing(self, prefix: Path) -> None:
        """Unless the job has made the environment by now, its shell finds no file either, and says so."""
        is_synced = prefix.name == ".venv" and self.findings.tools.keys() - {*stand_ins.CONDAS, "pyenv"}
        if is_synced or prefix in self.findings.created_venvs:
            self._name_venv(prefix)

    def _replace(self, file: Path | None, stand_in: str) -> None:
        if file:
            self.findings.replaced_files[file] = stand_in

    def _use_tool(self, call: Call) -> None:
        self.findings.tools.setdefault(call.name, []).append(call)
        if os.path.dirname(call.words[0]):
            self._replace(self._find(call.words[0]), call.name)
        words = stand_ins.command_of(call)
        self._is_deactivated |= call.words[1:2] == ("deactivate",)
        # `conda run` activates an environment for one command alone.
        with self._restoring(*(("PATH", "CONDA_PREFIX") if words else ())):
            if name := stand_ins.conda_environment_of(call):
                self._activate_conda(name)
            elif version := stand_ins.pyenv_version_of(call):
                self._select_with_pyenv(call, version)
            elif call.name not in (*stand_ins.CONDAS, "pyenv"):
                self._put_first_on_path(None)
            if words:
                is_script = words[0].endswith(".py")
                self.follow(call._replace(words=("python", *words) if is_script else words))

    def _fills_its_own_venv(self, call: Call) -> bool:
        """Tells whether this is `uv sync` or its like, after the job has made an empty environment."""
        is_project_tool = call.name not in (*stand_ins.CONDAS, "pyenv")
        return is_project_tool and bool(self.findings.created_venvs) and not stand_ins.command_of(call)

    def _select_with_pyenv(self, call: Call, version: str) -> None:
        pyenv = self._find_program(call.words[0])
        if not (pyenv and (prefix := pyenv_prefix_named(pyenv, version))):
            self.findings.tools["pyenv"].remove(call)  # The stand-in refuses it, as pyenv does here.
        elif is_conda_prefix(prefix):
            self._activate_conda(str(prefix))
        else:
            self._name_venv(prefix)

    def _activate_conda(self, name: str) -> None:
        if UNKNOWN in name and not self._find(name):
            return  # The stand-in refuses any name but that of the environment which the job has.
        prefix = self._find(name) if "/" in name else conda_prefix_named(name)
        self.findings.conda_environments.append(str(prefix) if prefix and "/" in name else name)
        self._variables["CONDA_PREFIX"] = str(prefix or UNKNOWN)
        self._put_first_on_path(prefix)

    def _name_venv(self, prefix: Path) -> None:
        if UNKNOWN not in str(prefix):
            self.findings.named_venvs.append(prefix)
            self._variables["VIRTUAL_ENV"] = str(prefix)
            self._put_first_on_path(prefix if prefix.exists() else None)

    def _create_venv(self, call: Call, arguments: tuple[str, ...]) -> None:
        """A job that always makes its own environment must find nothing in that place."""
        folders = split_options(arguments, ("-p", "--python", "--prompt"))[1] or (".venv",)
        if not call.is_conditional or call.may_fail:
            self.findings.created_venvs.append(Path(os.path.abspath(self._root / folders[0])))

    def _read_makefile(self) -> None:
        """Make's own syntax is not read, but a mention of the folder's environment is enough."""
        text = _start_of(self._root / "Makefile", _SCRIPT_BYTES_MAX)
        for name in (".venv", "venv"):
            if name.encode() in text and (self._root / name / "pyvenv.cfg").exists():
                self.findings.implied_venvs.append(self._root / name)

    def _run_python(self, call: Call) -> None:
        word, *arguments = call.words
        if arguments[:2] == ["-m", "venv"]:
            self._create_venv(call, tuple(arguments[2:]))
            return
        self.findings.runs_python_deactivated |= self._is_deactivated and word == call.name
        self.findings.uses_pip |= arguments[:2] == ["-m", "pip"]
        self.findings.replaces_python_path |= _JOBS_PYTHON_PATH not in self._variables["PYTHONPATH"]
        if path := self._find_program(word):
            self._note_python(path, call)
        operands = split_options(arguments, ("-W", "-X", "-m", "-c"))[1]
        runs_a_file = operands and not {"-m", "-c"}.intersection(arguments[: -len(operands)])
        script = self._find(operands[0]) if runs_a_file else None
        command = ("python", "-c", call.stdin) if call.stdin and not script else ("python", *arguments)
        self.findings.python_runs.append(PythonRun(command, script if script and script.is_file() else None))

    def _note_python(self, path: Path, call: Call) -> None:
        """The `python` that the user's shell finds is left to the usual rules. Any other is a program."""
        word = call.words[0]
        is_bare = word == call.name
        if is_bare and _UNKNOWN_ENVIRONMENT in self._variables.get("PATH", ""):
            return
        version = self._variables.get("PYENV_VERSION")
        is_named = not is_bare or str(path) != shutil.which(word) or bool(version)
        if is_named or word not in ("python", "python3", "python.exe"):
            path = behind_shim(path, version) or path
            self._note_program(path, call, is_named=is_named)
        if is_bare or environment_of(path):
            self.findings.pythons.append(path)

    def _run_program(self, call: Call) -> None:
        word = call.words[0]
        if word in self._given:
            return
        self.findings.uses_pip |= call.name in ("pip", "pip3")
        found = self._find_program(word)
        path = behind_shim(found, self._variables.get("PYENV_VERSION")) if found else None
        if path is None or not self._note_program(path, call, is_named="/" in word):
            return
        first_line = _start_of(path, 1000).partition(b"\n")[0]
        if first_line.startswith(b"#!") and path not in self._read:
            self._read.add(path)
            interpreter = os.fsdecode(first_line[2:]).split()
            self.follow(call._replace(words=(*interpreter, str(path), *call.words[1:])))
        elif path.suffix == ".sh":
            self._follow_file(path, call.words)

    def _note_program(self, path: Path, call: Call, *, is_named: bool) -> bool:
        """Returns whether the program is the user's own file, which may be a script that runs others."""
        findings = self.findings
        word = call.words[0]
        prefix = environment_of(path)
        if not os.path.dirname(word):
            findings.on_path.add(path)
        if prefix and is_conda_prefix(prefix):
            if is_named:
                findings.conda_environments.append(str(prefix))
            else:
                findings.conda_programs.append(path)
        elif prefix:
            (findings.named_venvs if is_named else findings.implied_venvs).append(prefix)
            if _CONSOLE_SCRIPT.match(_start_of(path, 1000)):
                findings.console_scripts.append(PythonRun(("python", str(path)), path))
        elif is_part_of_system(path) and not path.is_relative_to(self._root):
            word = str(path) if "/" in word else word
            findings.system_programs[word] = path
            is_probed = call.name in self._probed or word in self._probed
            if not (call.may_fail or is_probed or self._has_modules):
                findings.required.add(word)
        else:
            self._note_file(path)
            return True
        return False

    def _note_file(self, path: Path) -> None:
        library_path = self._variables.get("LD_LIBRARY_PATH", "")
        if library_path != os.environ.get("LD_LIBRARY_PATH", ""):
            self.findings.library_folders += filter(None, map(self._find, library_path.split(os.pathsep)))
        if path.is_relative_to(self._root) or self._selection.has(path):
            self.findings.folder_programs.append(path)
        elif path.is_file() and not is_part_of_system(path):
            self.findings.own_programs.append(path)

    def _put_first_on_path(self, prefix: Path | None) -> None:
        self._is_deactivated = False
        folder = str(programs_in(prefix)) if prefix else _UNKNOWN_ENVIRONMENT
        self._variables["PATH"] = os.pathsep.join((folder, self._variables.get("PATH", "")))

    def _find_program(self, word: str) -> Path | None:
        if os.path.dirname(word) or UNKNOWN in word:
            path = self._find(word)
            return path if path and path.is_file() else None
        folders = (self._find(each) for each in self._variables.get("PATH", "").split(os.pathsep))
        found = shutil.which(word, path=os.pathsep.join(str(folder) for folder in folders if folder))
        return Path(found) if found else None

    def _find(self, word: str) -> Path | None:
        """Returns the file or folder that a word names.

        An unknown start, as in `$(dirname "$0")/.venv`, is taken to be one of the folders that the job is in.
        """
        path = word.removeprefix(f"{UNKNOWN}/")
        if not path or UNKNOWN in path:
            return None
        starts = [self._root] if os.path.isabs(path) else reversed(self._folders)
        candidates = (self._behind(Path(os.path.abspath(start / path))) for start in starts)
        return next(filter(os.path.exists, candidates), None)

    def _behind(self, path: Path) -> Path:
        """Returns the submitter's file that the job finds at this path."""
        for top in (path, *path.parents) if self._substitutes else ():
            if top in self._substitutes:
                return self._substitutes[top] / path.relative_to(top)
        return path


def _program_of(task: "TaskSetup") -> str:
    """Returns the submitter's file that a task runs, or else the first word of its command."""
    inputs = task.scratch.inputs if task.scratch else ()
    name = task.command[0].removeprefix("./")
    return next((path for path, copy in inputs if copy == name), task.command[0])


def _without_numbers(word: str) -> str:
    return word if word.endswith((".py", ".sh")) else re.sub(r"\d+", "", word)


def _start_of(file: Path, size_bytes: int) -> bytes:
    """Reads a script. One that cannot be read is the job's to complain of."""
    with suppress(OSError):
        if file.is_file():
            with open(file, "rb") as opened:
                return opened.read(size_bytes)
    return b""
