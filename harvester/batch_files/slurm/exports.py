"""Chooses the submitter's variables that a job gets, as `--export` and `--export-file` say."""

import re
from pathlib import Path
from typing import NamedTuple

from harvester.batch_files.slurm.command_line import shown
from harvester.batch_files.slurm.context import Submitter
from harvester.batch_files.slurm.settings import Settings
from harvester.errors import HarvesterError
from harvester.formatting.redaction import may_hold_a_secret
from harvester.formatting.text import some_of
from harvester.model import COMMAND_BYTES_MAX

_STAY_BEHIND = (
    # The job's machine sets these, some of them from the submitter's login.
    "HOME PWD OLDPWD SHLVL _ HOSTNAME HOST TMPDIR TMP TEMP SHELL TZ LANG LC_* USER LOGNAME MAIL",
    "CUDA_VISIBLE_DEVICES ROCR_VISIBLE_DEVICES GPU_DEVICE_ORDINAL NVIDIA_* HARVESTER_* SLURM_CONF*",
    # The job's environment is built from these, and sets them to its own paths.
    "PATH LD_LIBRARY_PATH LD_PRELOAD DYLD_* PYTHONPATH PYTHONHOME PYTHONUSERBASE VIRTUAL_ENV*",
    "CONDA_* _CONDA_* _CE_* MAMBA_* PYENV_* PIXI_* BASH_FUNC_conda* BASH_FUNC___conda*",
    # These say which modules the submitter has loaded. The job starts with none.
    "BASH_ENV ENV MODULEPATH_* MODULESHOME MODULES_* LOADEDMODULES _LMFILES_ __LMOD_* _ModuleTable*",
    "__MODULES_* BASH_FUNC_module* BASH_FUNC__module* BASH_FUNC_ml%%",
    # These lead to the submitter's screen, sockets and agents.
    "DISPLAY WAYLAND_DISPLAY XAUTHORITY XDG_* DBUS_* SSH_* GPG_AGENT_INFO GPG_TTY KRB5CCNAME SESSION_MANAGER",
    "TMUX* STY VSCODE_* GIT_ASKPASS NOTIFY_SOCKET",
)
_NAMES = frozenset(name for line in _STAY_BEHIND for name in line.split())
_PREFIXES = tuple(name.removesuffix("*") for name in _NAMES if name.endswith("*"))
_ITEM = r"""(?:"[^"]*"|'[^']*'|[^,])+"""
"""Items are parted by commas, except for those between quotes. As in Slurm, the quotes stay in the value."""


class Exports(NamedTuple):
    variables: dict[str, str]
    notices: tuple[str, ...]


def choose_exports(settings: Settings, submitter: Submitter, script: bytes) -> Exports:
    """A variable that cannot be right on another machine travels only if the option gives it a value.

    Desktops belong to other people, so a secret travels only if it is named or `ALL` is written out.
    """
    own = {
        name: value
        for name, value in submitter.variables.items()
        if name not in _NAMES and not name.startswith(_PREFIXES) and _can_travel(name, value)
    }
    listed = settings.text("export") or ("NONE" if "export-file" in settings else "ALL")
    items = re.findall(_ITEM, listed)
    keywords = {item.upper() for item in items}
    if len(items) > 1 and keywords & {"NONE", "NIL"}:
        raise settings.refusal("export", "NONE cannot go with other variables; list only those that you want")
    chosen = {name: value for name, value in own.items() if "ALL" in keywords or name.startswith("SLURM_")}
    secrets = _unnamed_secrets(chosen, script + b" " + listed.encode())
    notices: tuple[str, ...] = ()
    if secrets and settings.text("export") and "ALL" in keywords:
        settings.note(
            "export", f"sends {_listed(secrets)} too, which the owner of the job's machine can read"
        )
    elif secrets:
        chosen = {name: value for name, value in chosen.items() if name not in secrets}
        notices = (
            f"the job does not get {_listed(secrets)}, since the owner of its machine could read a secret; "
            "to send one, name it in the script, or write --export=ALL to send them all",
        )
    chosen |= settings.read("export-file", lambda name: _variables_in(submitter.folder / name)) or {}
    for item in items:
        name, has_value, value = item.partition("=")
        if not name:
            raise settings.refusal("export", "a value has no name; write it like --export=ALL,NAME=value")
        if has_value or name in own:
            chosen[name] = value if has_value else own[name]
    return Exports(chosen | _notes_for_steps(settings.text("export")), notices)


def _unnamed_secrets(variables: dict[str, str], text: bytes) -> list[str]:
    """Lists the variables that may hold secrets, and whose names are not among the words of this text."""
    return sorted(
        name
        for name, value in variables.items()
        if may_hold_a_secret(name, value) and not re.search(rb"\b%b\b" % re.escape(name.encode()), text)
    )


def _listed(names: list[str]) -> str:
    return some_of([shown(name) for name in names])


def _notes_for_steps(listed: str) -> dict[str, str]:
    if listed.upper() in ("", "ALL"):
        return {}
    if listed.upper() == "NIL":
        return {"SLURM_EXPORT_ENV": listed}
    return {"SLURM_EXPORT_ENV": listed, "SLURM_GET_USER_ENV": "1"}


def _can_travel(name: str, value: str) -> bool:
    """Python reads bytes that are not UTF-8 as lone surrogates, which no message can carry."""
    return bool(name) and "=" not in name and not re.search("[\ud800-\udfff]", name + value)


def _variables_in(file: Path) -> dict[str, str]:
    try:
        with open(file, "rb") as opened:
            content = opened.read(COMMAND_BYTES_MAX + 1)
        items = [item.partition("=") for item in content.decode().split("\0")]
    except (OSError, UnicodeDecodeError):
        raise HarvesterError("this cannot be read; name a UTF-8 file of NAME=value, parted by NULs") from None
    if len(content) > COMMAND_BYTES_MAX:
        raise HarvesterError(f"a job's variables have at most {COMMAND_BYTES_MAX >> 10} KiB; leave some out")
    return {name: value for name, has_value, value in items if name and has_value}
