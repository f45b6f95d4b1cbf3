"""Turns the commands that hold for a single task into its `TaskSetup`."""

import os
from functools import cache, partial
from itertools import repeat
from pathlib import Path
from typing import NamedTuple

from harvester.batch_files.htcondor import transfers
from harvester.batch_files.htcondor.commands import Commands, boolean
from harvester.batch_files.htcondor.executables import Executable, find_executable
from harvester.batch_files.htcondor.job_request import LOCAL_UNIVERSES
from harvester.batch_files.htcondor.macros import Column
from harvester.batch_files.htcondor.quoting import split_arguments, split_environment
from harvester.batch_files.plan import Refused
from harvester.errors import HarvesterError
from harvester.formatting.text import clip
from harvester.model.task_setup import Scratch, TaskSetup

_SCRATCH_VARIABLES = ("_CONDOR_SCRATCH_DIR", "_CONDOR_JOB_IWD", "TMPDIR", "TMP", "TEMP")
_LISTS = ("transfer_input_files", "transfer_output_files", "transfer_output_remaps")
_MODES = {"yes": True, "true": True, "no": False, "false": False, "if_needed": None, "": None}


class Task(NamedTuple):
    setup: TaskSetup
    executable: Executable
    user_log: str


def tasks_of(commands: Commands) -> list[Task]:
    """Returns the tasks of one `queue` statement."""
    folders = commands.each("initialdir", cache(partial(_initial_folder, commands)))
    folder: Column = folders[0] if len(set(folders)) == 1 else folders
    arguments = commands.each("arguments", split_arguments)
    in_scratch = _uses_scratch(commands, arguments[0])
    if commands.column("shell") and not commands.column("executable"):
        executables = [Executable("/bin/sh")] * commands.count
        arguments = commands.each("shell", lambda text: ["-c", text])
    elif _has_image(commands) and not commands.column("executable") and all(arguments):
        executables = [Executable(first) for first, *_ in arguments]
        arguments = [rest for _, *rest in arguments]
    else:
        executables = _executables(commands, folder, in_scratch)
    variables = commands.each("environment", partial(_variables, in_scratch), folder)
    stdins = commands.each("input", partial(_stdin, commands), folder)
    stdouts, stderrs, logs = (commands.each(name, _stream, folder) for name in ("output", "error", "log"))
    scratches: list[Scratch] | list[None] = [None] * commands.count
    if in_scratch:
        scratches = _scratches(commands, folder, executables, stdins)
        if commands.column("transfer_output_remaps"):
            stdouts = list(map(_remapped, stdouts, folders, scratches))
            stderrs = list(map(_remapped, stderrs, folders, scratches))
    words = map(_command, executables, scratches, arguments)
    appends = repeat(False)
    setups = map(TaskSetup, words, variables, folders, stdins, stdouts, stderrs, appends, scratches)
    return list(map(Task, setups, executables, logs))


def _initial_folder(commands: Commands, name: str) -> str:
    submitter = commands.reading.submitter
    folder = os.path.normpath(os.path.join(submitter.folder, name))
    if name and not submitter.files.is_folder(Path(folder)):
        raise HarvesterError(f"there is no folder {clip(name, 200)!r}; make it first")
    return folder


def _transfer_mode(text: str) -> bool | None:
    if text.lower() not in _MODES:
        raise HarvesterError(f"should_transfer_files is YES, NO or IF_NEEDED, and not {clip(text, 80)!r}")
    return _MODES[text.lower()]


def _uses_scratch(commands: Commands, arguments: list[str]) -> bool:
    """Says whether the tasks run among transferred files, or else in their initial folders.

    With `IF_NEEDED`, which is the default, HTCondor decides by whether the pool shares a file system. So this
    looks for signs of the pool that the file was written for.
    """
    when = commands.same_for_all("when_to_transfer_output", str.lower)
    if when not in ("", "on_exit", "on_exit_or_evict", "on_success"):
        raise Refused(
            commands.line("when_to_transfer_output"), "write ON_EXIT, ON_EXIT_OR_EVICT or ON_SUCCESS here"
        )
    lists = [name for name in _LISTS if commands.column(name)]
    mode = commands.same_for_all("should_transfer_files", _transfer_mode)
    if commands.same_for_all("universe", str.lower) in LOCAL_UNIVERSES:
        return False
    if mode is False and lists:
        raise Refused(commands.line(lists[0]), f"{lists[0]} needs should_transfer_files = YES; set that")
    if mode is not None:
        return mode
    if _has_image(commands) or when in ("on_exit_or_evict", "on_success"):
        return True
    if lists != ["transfer_input_files"] or commands.column("preserve_relative_paths"):
        return bool(lists)
    # Such a path would lead nowhere in a scratch folder.
    inputs = commands.each("transfer_input_files", transfers.listed)[0]
    return not any("/" in name.removeprefix("./").rstrip("/") for name in {*inputs} & {*arguments})


def _has_image(commands: Commands) -> bool:
    return bool(commands.column("docker_image") or commands.column("container_image"))


def _is_docker(commands: Commands) -> bool:
    return bool(commands.column("docker_image") and not commands.column("container_image"))


def runs_entrypoint(commands: Commands) -> bool:
    """Docker hands the executable to the image's entrypoint. Apptainer runs that only in place of one."""
    if not (commands.column("executable") or commands.column("shell")):
        return _has_image(commands)
    is_overridden = commands.same_for_all("docker_override_entrypoint", lambda text: boolean(text or "no"))
    return _is_docker(commands) and not is_overridden


def _executables(commands: Commands, folder: Column, in_scratch: bool) -> list[Executable]:
    is_transferred = commands.same_for_all(
        "transfer_executable", lambda text: boolean(text) if text else None
    )
    is_docker = _is_docker(commands)
    line = commands.line("executable")

    @cache
    def find(name: str, folder: str) -> Executable:
        if not name:
            cure = "add one, or arguments for the entrypoint" if _has_image(commands) else "add one above it"
            raise HarvesterError(f"this job has no executable; {cure}")
        if is_docker and is_transferred is None and name.startswith("/"):
            return Executable(name)
        return find_executable(
            name, folder, commands.reading, line, in_scratch=in_scratch, is_transferred=is_transferred
        )

    return commands.each("executable", find, "" if in_scratch else folder)


def _command(executable: Executable, scratch: Scratch | None, arguments: list[str]) -> tuple[str, ...]:
    """An executable that is not transferred as such may still be one of the inputs."""
    return f"./{scratch.executable}" if scratch and scratch.executable else executable.word, *arguments


def _variables(in_scratch: bool, text: str, folder: str) -> dict[str, str]:
    in_place = {} if in_scratch else {"_CONDOR_SCRATCH_DIR": "/tmp", "_CONDOR_JOB_IWD": folder}
    return in_place | split_environment(text)


def _stream(name: str, folder: str) -> str:
    return "" if name in ("", "/dev/null", "NUL") else transfers.local_path(name, folder)


def _stdin(commands: Commands, name: str, folder: str) -> str:
    if (path := _stream(name, folder)) and not commands.reading.submitter.has_input(path):
        raise HarvesterError(f"the input {clip(name, 200)!r} does not exist; correct its name")
    return path


def _remapped(path: str, folder: str, scratch: Scratch) -> str:
    return dict(scratch.remaps).get(path.removeprefix(folder + os.sep), path)


def _scratches(
    commands: Commands, folder: Column, executables: list[Executable], stdins: list[str]
) -> list[Scratch]:
    preserves_paths = commands.same_for_all("preserve_relative_paths", lambda text: boolean(text or "no"))
    read_inputs = partial(transfers.inputs_of, commands.reading.submitter, preserves_paths)
    inputs = commands.each("transfer_input_files", read_inputs, folder)
    outputs = commands.each("transfer_output_files", transfers.outputs_of)
    remaps = commands.each("transfer_output_remaps", transfers.remaps_of, folder)
    if preserves_paths:
        folders = [folder] * commands.count if isinstance(folder, str) else folder
        remaps = list(map(transfers.with_paths_preserved, outputs, remaps, folders))
    scratch = cache(partial(_scratch, _returns_only_on_success(commands)))
    return list(map(scratch, executables, stdins, inputs, outputs, remaps))


def _returns_only_on_success(commands: Commands) -> bool:
    if commands.same_for_all("when_to_transfer_output", str.lower) != "on_success":
        return False
    if not (has_code := bool(commands.column("success_exit_code"))):
        commands.reading.notice(
            commands.line("when_to_transfer_output"),
            "without success_exit_code = 0, a failed job's outputs come back too, as in HTCondor",
        )
    return has_code


def _scratch(
    only_on_success: bool,
    executable: Executable,
    stdin: str,
    inputs: transfers.Pairs,
    outputs: tuple[str, ...] | None,
    remaps: transfers.Pairs,
) -> Scratch:
    program = executable.word.removeprefix("./")
    if stdin:
        inputs = ((stdin, os.path.basename(stdin)), *inputs)
    if executable.path:
        inputs = (*(each for each in inputs if each[1] != program), (executable.path, program))
    elif all(name != program for _, name in inputs):
        program = ""
    return Scratch(
        tuple(dict.fromkeys(inputs)), program, outputs, remaps, _SCRATCH_VARIABLES, only_on_success
    )
