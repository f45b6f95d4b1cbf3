"""Decides which environment a command means, and gives the job what else the command needs."""

import os
import re
from pathlib import Path

import msgspec

from harvester.client.commands import stand_ins
from harvester.client.commands.call import UNKNOWN, Call
from harvester.client.commands.places import (
    behind_shim,
    conda_prefix_named,
    environment_of,
    is_part_of_system,
)
from harvester.client.commands.sending import Sender
from harvester.client.commands.survey import PythonRun, Survey
from harvester.client.dependencies.usage import Usage
from harvester.client.input_files import InputSelection
from harvester.errors import HarvesterError
from harvester.formatting.text import some_of
from harvester.host.paths import is_conda_prefix, python_in
from harvester.host.terminal import notice
from harvester.jobs.request import JobRequest
from harvester.membership.member import MemberFolder
from harvester.model import STAND_INS, Environment, Programs, is_python

_USUAL_PROGRAMS = frozenset(
    """
    [ awk basename bash bzip2 cat chmod cmp comm cp cut dash date dd df diff dirname du echo env expr false
    find free getent grep gunzip gzip head hostname id join kill ln locale ls md5sum mkdir mkfifo mktemp mv
    nice nl nohup nproc od paste printenv printf ps pwd readlink realpath rm rmdir sed seq setsid sh sha1sum
    sha256sum shuf sleep sort split stat stdbuf sync tac tail tar taskset tee test time timeout touch tr
    true truncate uname uniq unzip wc whoami xargs xz yes zcat zip
    """.split()  # noqa: SIM905
)
"""Nobody needs to be told that the job uses the desktop's copy of these."""
_OPEN_MPI = "libmpi.so.40"
_USUAL_PATH = ("/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin")
_BETWEEN_REQUIREMENTS = r",(?!\s*[<>=!~]|[^\[]*\])"
"""This is a comma, unless it stands between two bounds or among extras, as in `a[x,y]>=1,<2`."""
_UNFOLLOWED_OPTIONS = (
    *("--all-extras", "--python", "-p", "--project", "--package", "--with-requirements", "--with-editable"),
    *("--no-project", "--isolated", "--manifest-path", "--group", "--only-group", "--all-groups"),
)


class JobCommand:
    """Reads a job's command. `usage` then chooses its environment, and `programs` adds the rest."""

    def __init__(self, request: JobRequest, selection: InputSelection, project: Path) -> None:
        self._request = request
        self._selection = selection
        self._project = project
        self._is_python = is_python(selection.command) and not selection.tasks
        self._survey = Survey(selection, request.env, dict(request.entry_points))
        self._findings = self._survey.findings
        self._pixi_environment: str | None = None
        self._scripts: dict[str, str] = {}
        """These are the stand-ins by name."""
        if self._is_python:
            self._findings.python_runs.append(PythonRun(selection.command, _script_of(selection)))
        elif selection.tasks:
            self._survey.follow_tasks(selection.tasks)
            self._read_runners()
        else:
            self._survey.follow(Call(selection.command))
            self._read_runners()
        self._conda = self._choose_conda()
        self._venv = self._choose_venv()

    @property
    def usage(self) -> Usage:
        findings = self._findings
        first, *others = findings.python_runs or [PythonRun((), None)]
        options = [option for call in findings.tools.get("uv", ()) for option in stand_ins.options_of(call)]
        extras = (name for option, value in options if option == "--extra" for name in value.split(","))
        lists = (value for option, value in options if option in ("--with", "-w") and UNKNOWN not in value)
        added = [line.strip() for value in lists for line in re.split(_BETWEEN_REQUIREMENTS, value)]
        has_pip = findings.uses_pip and self._venv and (self._venv / "bin/pip").exists()
        return Usage(
            first.command,
            first.script,
            self._selection.interpreter or (str(python_in(self._venv)) if self._venv else None),
            self._conda,
            self._pixi_environment,
            tuple(dict.fromkeys((*self._request.extras, *extras))),
            (*added, *(["pip"] if has_pip else [])),
            _imported_by([*others, *findings.console_scripts], self._selection.root),
            tuple(self._conda_programs),
            "uv" in findings.tools and (self._project / "pyproject.toml").exists(),
        )

    @property
    def _conda_programs(self) -> list[Path]:
        return [path for path in self._findings.conda_programs if path.name not in _USUAL_PROGRAMS]

    def programs(self, environment: Environment | None, member: MemberFolder) -> Programs | None:
        """Sends the user's own programs and the stand-ins, and says what the job needs of its machine."""
        findings = self._findings
        sender = Sender(self._selection, member)
        own = list(dict.fromkeys(findings.own_programs))
        files = {str(each): sender.add_program(each, is_on_path=each in findings.on_path) for each in own}
        conda = environment.conda if environment else None
        prefixes = [conda.prefix] if conda and conda.prefix else []
        files |= self._add_stand_ins(sender, prefixes)
        libraries, glibc = sender.add_libraries([*own, *findings.folder_programs], findings.library_folders)
        if any(library.is_required and library.name == _OPEN_MPI for library in libraries):
            # A copy of that library is of no use without its plug-ins, which lie beside this program.
            self._survey.follow(Call(("ompi_info",)))
        files |= sender.libraries_in(filter(self._is_absent_from_job, findings.library_folders))
        self._report(own, has_conda=bool(conda))
        self._report_other_environments(prefixes)
        self._report_scripts(environment)
        named_venvs = [*findings.named_venvs, *filter(None, [self._venv])] if environment else []
        fields = {
            "system": sorted(findings.required),
            "path": [str(folder) for folder in _search_path("PATH") if self._belongs_on_path(folder)],
            "library_path": list(map(str, filter(self._is_in_folder, _search_path("LD_LIBRARY_PATH")))),
            "libraries": libraries,
            "has_libraries": sender.has_libraries,
            "glibc": glibc,
            "files": files,
            "virtual_environments": [] if self._is_python else self._not_created(named_venvs),
            "prefixes": [] if self._is_python else prefixes,
        }
        if not (any(fields.values()) or findings.tools or self._selection.stand_ins):  # PATH must change.
            return None
        try:
            active = os.environ.get("VIRTUAL_ENV")
            is_active = bool(active and self._venv and Path(active).resolve() == self._venv.resolve())
            return msgspec.convert(fields | {"home": str(Path.home()), "is_active": is_active}, Programs)
        except ValueError as error:
            raise HarvesterError(f"the job's programs cannot be sent: {error}") from None

    def _read_runners(self) -> None:
        """Follows `pixi run` into its tasks, and chooses a stand-in for it and for each tool like it."""
        tools = self._findings.tools
        if "pyenv" in tools:
            self._scripts["pyenv"] = stand_ins.for_pyenv(tools["pyenv"])
        for name in tools.keys() - {*stand_ins.CONDAS, "pyenv"}:
            self._scripts[name] = stand_ins.for_runner()
            options = (option for call in tools[name] for option, _ in stand_ins.options_of(call))
            if unfollowed := sorted(set(options).intersection(_UNFOLLOWED_OPTIONS)):
                notice(f"{some_of(unfollowed)} of {name} has no effect in a job")
        if not (calls := list(tools.get("pixi", ()))):
            return
        from harvester.client.commands.pixi_tasks import PixiTasks

        options_by_call = (dict(stand_ins.options_of(call)) for call in calls)
        names = [each.get("-e") or each.get("--environment") or "default" for each in options_by_call]
        self._pixi_environment = _only_one(names, "pixi environments")
        tasks = PixiTasks(self._selection.root, self._pixi_environment or "default")
        self._scripts["pixi"] = stand_ins.for_runner(tasks.functions(), tasks.cases())
        for words in filter(None, map(stand_ins.command_of, calls)):
            for code in tasks.commands_of(words[0]):
                self._survey.follow_script(code.encode(), ())

    def _choose_conda(self) -> str | None:
        """Scripts often activate `base` only in order to activate another environment."""
        from_job = self._findings.conda_environments
        if len(from_job) < 2:
            return next(iter(from_job), None) or self._conda_on_path()
        from harvester.client.dependencies.conda.installed import is_base

        by_prefix = {str(conda_prefix_named(name) or name): name for name in reversed(from_job)}
        others = [name for prefix, name in by_prefix.items() if name != "base" and not is_base(Path(prefix))]
        return _only_one(others, "conda environments") or from_job[0]

    def _conda_on_path(self) -> str | None:
        """Returns an environment that is not active, but in which PATH finds one of the job's programs."""
        active = os.environ.get("CONDA_PREFIX")
        used = [environment_of(path) for path in (*self._conda_programs, *self._findings.pythons)]
        others = [path.parents[1] for path in self._conda_programs if str(path.parents[1]) != active]
        if not others:
            return None
        from harvester.client.dependencies.conda.installed import is_base

        chosen = min(others, key=is_base)
        if active and (is_base(chosen) or (Path(active) in used and not is_base(Path(active)))):
            return None
        return str(chosen)

    def _choose_venv(self) -> Path | None:
        findings = self._findings
        if self._selection.interpreter:
            return None
        named = [
            Path(each) for each in self._not_created(findings.named_venvs) if python_in(Path(each)).exists()
        ]
        by_real_path = {os.path.realpath(prefix): prefix for prefix in named}
        if chosen := _only_one(list(by_real_path), "virtual environments"):
            return by_real_path[chosen]
        if self._pixi_environment:
            return None
        if self._conda and findings.conda_environments:
            # A job may take only tools from conda, and its Python from the active virtual environment.
            used = {*map(environment_of, findings.pythons), *findings.implied_venvs}
            active = Path(os.environ.get("VIRTUAL_ENV", ""))
            return active if used == {active} and conda_prefix_named(self._conda) else None
        candidates = (
            [self._project / ".venv"] if self._scripts.keys() & {"uv", "poetry", "pdm", "pipenv"} else []
        )
        candidates += map(Path, filter(None, [os.environ.get("VIRTUAL_ENV")]))
        candidates += findings.implied_venvs
        return next((prefix.absolute() for prefix in candidates if python_in(prefix).exists()), None)

    def _not_created(self, venvs: list[Path]) -> list[str]:
        return [str(each) for each in dict.fromkeys(venvs) if each not in self._findings.created_venvs]

    def _add_stand_ins(self, sender: Sender, conda_prefixes: list[str]) -> dict[str, str]:
        """Returns the places of those that the job finds at paths of the submitter's, by those paths."""
        findings = self._findings
        scripts = {**self._selection.stand_ins, **self._scripts}
        if findings.replaced_files or findings.tools.keys() & stand_ins.CONDAS:
            calls = (call for name in stand_ins.CONDAS for call in findings.tools.get(name, ()))
            written = {name.rstrip("/") for name in map(stand_ins.conda_environment_of, calls) if name}
            chosen = self._conda or os.environ.get("CONDA_DEFAULT_ENV") or "what was active at submission"
            names = {name for name in (*written, chosen, *conda_prefixes) if UNKNOWN not in name}
            scripts |= dict.fromkeys(stand_ins.CONDAS, stand_ins.for_conda(names, chosen))
            scripts["activate"] = stand_ins.ACTIVATE
            for name in ("conda.sh", "mamba.sh"):
                sender.add_script(
                    f"{os.path.dirname(STAND_INS)}/etc/profile.d/{name}", stand_ins.ACTIVATE.encode()
                )
        for name, text in scripts.items():
            sender.add_script(f"{STAND_INS}/{name}", os.fsencode(text))
        return {str(path): f"{STAND_INS}/{name}" for path, name in findings.replaced_files.items()}

    def _belongs_on_path(self, folder: Path) -> bool:
        """Says whether the job has this folder of the user's PATH too, and would not search it by itself."""
        is_used = any(program.parent == folder for program in self._findings.on_path)
        return self._is_in_folder(folder) or (
            is_used and is_part_of_system(folder) and str(folder) not in _USUAL_PATH
        )

    def _is_absent_from_job(self, folder: Path) -> bool:
        is_provided = is_part_of_system(folder) or folder.is_relative_to(self._selection.root)
        return not (is_provided or any(map(is_conda_prefix, folder.parents)))

    def _is_in_folder(self, path: Path) -> bool:
        return path == self._selection.root or self._selection.has(path)

    def _report(self, own: list[Path], *, has_conda: bool) -> None:
        findings = self._findings
        if own:
            programs = some_of(list(map(str, own)))
            notice(f"these programs travel with the job, but the rest of their folders does not: {programs}")
        if unsent := list(dict.fromkeys(map(str, findings.unsent_files))):
            how = "in the batch file" if self._selection.tasks else "with --env"
            notice(f"the job cannot read {some_of(unsent)}; pass the variables that it needs {how}")
        names = {path.name for path in findings.system_programs.values()}
        unusual = sorted({"Open MPI" if name == "ompi_info" else name for name in names - _USUAL_PROGRAMS})
        if unusual:
            where = "its conda environment or else the desktop" if has_conda else "the desktop"
            notice(
                f"the job takes {some_of(unusual)} from {where}, perhaps at another version than yours; "
                "a conda environment or --image fixes versions"
            )

    def _report_other_environments(self, conda_prefixes: list[str]) -> None:
        """Names each program that would come from another environment here than in the job."""
        findings = self._findings
        if others := sorted(map(str, set(findings.implied_venvs) - {self._venv})):
            notice(f"a job has one environment, so it lacks the programs of {some_of(others)}")
        if findings.runs_python_deactivated:
            notice(
                "the job runs Python after `deactivate`; it has one environment, so that may be the desktop's"
            )
        provided = set(map(os.path.realpath, conda_prefixes))
        left = {
            str(path) for path in self._conda_programs if os.path.realpath(path.parents[1]) not in provided
        }
        if left:
            notice(f"the job does not get {some_of(sorted(left))}; it may find other versions, or none")
        with_python = (Path(each) for each in conda_prefixes if python_in(Path(each)).exists())
        if chosen := self._venv or next(with_python, None):
            pythons = {behind_shim(path) or path for path in set(findings.pythons)}
            others = sorted(str(path) for path in pythons if path.parents[1].resolve() != chosen.resolve())
            if others:
                notice(f"a job has one Python, so that of {chosen} runs in place of {some_of(others)}")

    def _report_scripts(self, environment: Environment | None) -> None:
        findings = self._findings
        if scripts := sorted(set(map(os.path.relpath, findings.windows_scripts))):
            notice(
                f"a shell takes Windows line endings for part of each line; save {some_of(scripts)} with LF"
            )
        has_modules = any(not place.startswith(".") for place in self._selection.packages)
        if findings.replaces_python_path and (has_modules or (environment and environment.paths)):
            notice(
                "the job replaces PYTHONPATH, through which it finds your editable packages; "
                "add to it instead, as in PYTHONPATH=src:$PYTHONPATH"
            )


def _search_path(variable: str) -> list[Path]:
    folders = filter(None, os.environ.get(variable, "").split(os.pathsep))
    return list(dict.fromkeys(Path(os.path.abspath(folder)) for folder in folders))


def _only_one(names: list[str], kind: str) -> str | None:
    if len(set(names)) > 1:
        raise HarvesterError(
            f"the job uses several {kind} ({some_of(sorted(set(names)))}), and can have only one; "
            "make a job of each part, and chain them with --after"
        )
    return next(iter(names), None)


def _imported_by(runs: list[PythonRun], root: Path) -> tuple[str, ...]:
    if not runs:
        return ()
    from harvester.client.dependencies import imports

    used = (imports.of_command(root, run.script, run.command) for run in dict.fromkeys(runs))
    return tuple(sorted({name for each in used for name in each.third_party}))


def _script_of(selection: InputSelection) -> Path | None:
    """Returns the command's script, which may follow the interpreter's flags, as in `python -u train.py`."""
    first, *rest = selection.command
    word = first if first.endswith(".py") else next((word for word in rest if not word.startswith("-")), "")
    found = selection.found.get(os.path.normpath(word))
    if not (found and found.is_file and word.endswith(".py")):
        return None
    return Path(selection.originals.get(found.path, found.source))
