"""Builds the order from which a supervisor starts a command of `harvester exec`."""

import marshal
import os

from harvester.errors import RequestError
from harvester.model.streams import Exec
from harvester_agent.isolation.sandbox import found_by_shell, inherited_variables
from harvester_agent.processes.tree import ExecSetting
from harvester_checkpoint.control import IMAGE_ROOT

_SHELL = ("/bin/sh", "-c", "command -v bash >/dev/null && exec bash; exec /bin/sh")
"""This is no login shell, since `/etc/profile` would replace the job's `PATH`."""


def order(target: Exec, window: tuple[int, int] | None, setting: ExecSetting) -> dict[str, object]:
    if any(b"\0" in word for word in target.command):
        raise RequestError("the command holds a character that no process can be given")
    command = list(map(os.fsdecode, target.command)) or list(_SHELL)
    variables = dict(setting.variables)
    if target.terminal:
        # A shell's history in the job's home would come back among the job's files.
        variables |= {"TERM": target.terminal.kind, "HISTFILE": ""}
    place = {"folder": str(setting.folder), "window": window}
    if not setting.enter_image:
        return {
            **place,
            "root": "",
            "command": found_by_shell(command),
            "variables": variables,
            "image_command": None,
        }
    return {
        **place,
        "root": IMAGE_ROOT,
        "command": found_by_shell(setting.enter_image),
        "variables": inherited_variables(1),
        "image_command": marshal.dumps((command, variables)),
    }
