"""Gives a job the variables that a login shell would have set: the submitter's, where those can be had."""

import os
import socket
import sys
from pathlib import Path

from harvester.host.paths import SYSTEM_FOLDERS
from harvester.model import LOCALE_VARIABLES
from harvester.protocol.messages import Assignment
from harvester_agent.isolation.sandbox import inherited_variables

_DEFAULT_UMASK = 0o022
_GROUP_AND_OTHERS = 0o077


def variables(assignment: Assignment, folder: Path) -> dict[str, str]:
    """Returns the login's variables. The agent's own fill in where the submitter's do not replace them."""
    spec = assignment.spec
    given = inherited_variables(spec.cpus)
    given |= dict.fromkeys(("USER", "LOGNAME"), assignment.user)
    given["HOSTNAME"] = socket.gethostname()
    submitters = spec.login.variables if spec.login else {}
    if sys.platform == "win32":  # Its C library would misread a POSIX time zone or locale.
        return given | {name: submitters[name] for name in ("USER", "LOGNAME") if name in submitters}
    if spec.login and spec.os != "win32":  # A submitter who has set no locale works in the C one.
        given = {name: value for name, value in given.items() if name not in LOCALE_VARIABLES}
    shell = submitters.get("SHELL", "")
    return {
        "TERM": "dumb",
        **given,
        **submitters,
        "SHELL": shell if _is_a_system_program(shell) else "/bin/sh",
        "PWD": str(folder),
    }


def umask(assignment: Assignment) -> int:
    """Returns the job's umask.

    Its own account always keeps its rights, or the agent could not read its files.
    """
    login = assignment.spec.login
    return _DEFAULT_UMASK if login is None or login.umask is None else login.umask & _GROUP_AND_OTHERS


def _is_a_system_program(path: str) -> bool:
    is_visible = any(Path(os.path.normpath(path)).is_relative_to(folder) for folder in SYSTEM_FOLDERS)
    return is_visible and os.access(path, os.X_OK)
