"""Gives a job `module` and `ml`. What they do inside the job is in `modules.sh`."""

import os
import re
import shlex
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from harvester.batch_files.plan import Line
from harvester.batch_files.slurm.command_line import shown
from harvester.batch_files.slurm.context import Pool
from harvester.batch_files.slurm.script import Script
from harvester.formatting.text import some_of
from harvester.host.lmod import PROFILE_SCRIPTS
from harvester.model.modules import Module

_FUNCTIONS = "harvester-modules.sh"
START_MODULES = f"""\
HARVESTER_MODULES=$(command -v {_FUNCTIONS})
export HARVESTER_MODULES BASH_ENV="${{BASH_ENV:-$HARVESTER_MODULES}}"
"""
"""The shell that starts a job runs this, so that each bash of the job has the functions."""
_PROGRAM = f"""\
#!/bin/sh
. "${{0%/*}}/{_FUNCTIONS}"
_harvester_is_a_program=1
"${{0##*/}}" "$@"
"""
_SHELLS = ("sh", "bash", "dash", "ksh", "zsh")
_LINE_LENGTH_MAX = 1000
_MAY_MATTER = re.compile("[^#]*?(?:mod|ml|/etc/profile)", re.IGNORECASE)
_COMMAND_START = r"(?:^|[;&|({]|\b(?:then|else|do)\b)[ \t]*"
_USE = re.compile(rf"{_COMMAND_START}(module|ml)(?=\s|$)([^;&|<>#)]*)")
_SETTING_UP = re.compile(
    rf"({_COMMAND_START})(?=(?:source|\.)[ \t]+[\"']?(?=[/$])"
    r"(?:\S*profile\.d/[\w.-]*(?:module|lmod)[\w.-]*\.sh|(?=\S*(?:module|lmod))\S*/init/\w+"
    r"|/etc/profile(?![\w./-])))",
    re.IGNORECASE,
)
"""This finds a command that sets up a cluster's modules.

Few machines have `/etc/profile.d/modules.sh`, and `/etc/profile` may replace the job's `PATH`.
"""
_LOADING = ("load", "add", "try-load", "try-add", "restore")
_OTHER_ACTIONS = (
    *("list", "unload", "rm", "del", "swap", "sw", "purge", "reset", "save", "use", "unuse", "av", "avail"),
    *("spider", "show", "whatis", "help", "keyword", "is-avail", "is-loaded"),
)


class Modules(NamedTuple):
    content: bytes
    """This is the script, in which a line may have had a few words added."""
    stand_ins: dict[str, str]
    may_load: bool
    """Some machine may be able to load some module."""
    notices: tuple[str, ...]


def provide_modules(script: Script, source: str, pool: Pool) -> Modules:
    """A module that no machine can load is told of now. Only the job itself can tell of any other."""
    lines = script.content.decode(errors="surrogateescape").split("\n")
    is_a_shell = any(os.path.basename(word) in _SHELLS for word in " ".join(script.interpreter).split())
    missing: dict[str, int] = {}
    uses_modules = False
    for place, text in enumerate(lines if is_a_shell else ()):
        if len(text) > _LINE_LENGTH_MAX or not _MAY_MATTER.match(text):
            continue
        lines[place] = _SETTING_UP.sub(r"\1module ", text)
        uses_modules |= bool(_USE.search(lines[place]))
        for name in () if pool.has_lmod else _loaded_by(text):
            if not any(fnmatchcase(name, pattern) for pattern, _ in _patterns(pool.modules)):
                missing.setdefault(name, place + 1)
    if uses_modules and not _keeps_bash_env(script.interpreter):
        first = next(place for place, text in enumerate(lines) if text.strip()[:1] not in ("", "#"))
        lines[first] = f'. "$HARVESTER_MODULES"; {lines[first]}'
    functions = _functions(pool.modules, is_announced=bool(missing))
    return Modules(
        "\n".join(lines).encode(errors="surrogateescape"),
        {_FUNCTIONS: functions, "module": _PROGRAM, "ml": _PROGRAM},
        pool.has_lmod or any(module.folders for module in pool.modules.values()),
        (_notice(missing, source),) if missing else (),
    )


def _keeps_bash_env(interpreter: tuple[str, ...]) -> bool:
    """Only bash reads BASH_ENV, and the profile of a login shell may set it to another file."""
    words = [os.path.basename(word) for word in " ".join(interpreter).split()]
    return "bash" in words and not any(word.startswith("-") and "l" in word for word in words)


def _loaded_by(text: str) -> Iterator[str]:
    """Yields the names of the modules that a line loads, unless a variable gives them."""
    for command, rest in _USE.findall(text):
        words = [word.strip("\"'") for word in rest.split() if not word.startswith("-")]
        if words and (words[0] in _LOADING or (command == "ml" and words[0] not in _OTHER_ACTIONS)):
            names = words[1:] if words[0] in _LOADING else words
            yield from (name for name in names if re.fullmatch(r"(?![0-9]$)\w[\w.+/@-]*", name))


def _patterns(modules: Mapping[str, Module]) -> list[tuple[str, Module]]:
    """Lists the patterns of names that find each module, in the order in which they are tried.

    A module with no version stands for every version, and a name with none finds the first that is listed.
    """
    return [
        *modules.items(),
        *((f"{name}/*", module) for name, module in modules.items()),
        *((os.path.dirname(name), module) for name, module in modules.items() if "/" in name),
    ]


def _functions(modules: Mapping[str, Module], *, is_announced: bool) -> str:
    """`_harvester_describe NAME ON_FOLDER ON_VARIABLE` calls those two functions for a module's settings."""
    cases = []
    for pattern, module in _patterns(modules):
        calls = [
            f'"$2" {variable} {shlex.quote(folder)}'
            for variable, folders in module.folders.items()
            for folder in reversed(folders)
        ]
        calls += [f'"$3" {variable} {shlex.quote(value)}' for variable, value in module.variables.items()]
        cases.append(f"        ({pattern}) {'; '.join((*calls, 'true'))} ;;\n")
    text = Path(__file__).with_suffix(".sh").read_text(encoding="utf-8")
    return (
        text.replace("@PROFILE_SCRIPTS@", PROFILE_SCRIPTS)
        + f"\n_harvester_describe() {{\n    case $1 in\n{''.join(cases)}        *) false ;;\n    esac\n}}\n"
        + f"\n_harvester_is_announced() {{ {'true' if is_announced else 'false'}; }}\n"
    )


def _notice(missing: Mapping[str, int], source: str) -> str:
    return (
        f"{Line(source, min(missing.values()))}: nothing is loaded for the module "
        f"{some_of([shown(name) for name in missing])}: the pool has neither Lmod nor such a module, "
        "so the job goes on with the programs that it has"
    )
