"""Lets the updater stop, start and watch the installed agent."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from harvester.errors import HarvesterError
from harvester_agent.install import program, stored_files
from harvester_agent.install.steps import call
from harvester_agent.upgrade.folder import UpgradeFolder

_ANSWER_S = 60.0


class Sighting(NamedTuple):
    """What one look at the agent has found."""

    pid: int
    """This is 0 if no agent runs."""
    trouble: str
    """This is empty if the agent answers, and is connected to its coordinator."""


class AgentService:
    def __init__(self, folder: UpgradeFolder) -> None:
        permission = folder.permission()
        self._program = folder.program
        self._home = Path(permission.home)
        self._unit = permission.service
        self._scope = "--system" if permission.for_everyone else "--user"

    def stop(self) -> None:
        call("systemctl", self._scope, "stop", self._unit)

    def start(self) -> None:
        call("systemctl", self._scope, "start", self._unit)

    def look(self) -> Sighting:
        """Asks through the new program's own command, since the local socket may have changed with it."""
        show = ["systemctl", self._scope, "show", "--value", "--property=MainPID", self._unit]
        pid = int(subprocess.run(show, capture_output=True).stdout or 0)
        try:
            status = json.loads(self._run_as_agent([str(program.command(self._program)), "status", "--json"]))
            return Sighting(
                pid, "" if status["connected"] else f"it is not connected: {status['connection']}"
            )
        except (HarvesterError, OSError, ValueError, KeyError, TypeError) as error:
            return Sighting(pid, f"it does not answer: {error}")

    def last_error(self) -> str:
        """Returns the agent's last line, if that is an error on its way out.

        The admin will read it. An ordinary line of the log starts with the date, and may tell of the owner.
        """
        tag = "--identifier=harvester-agent"
        read = ["journalctl", self._scope, tag, "--lines=1", "--output=cat", "--quiet"]
        line = subprocess.run(read, capture_output=True, text=True, errors="replace").stdout.strip()
        return "" if line[:4].isdecimal() else line

    def save_files(self) -> bytes:
        return self._run_as_agent(
            [sys.executable, "-I", "-m", stored_files.__name__, "save", str(self._home)]
        )

    def restore_files(self, copy: bytes) -> None:
        command = [sys.executable, "-I", "-m", stored_files.__name__, "restore", str(self._home)]
        self._run_as_agent(command, copy)

    def _run_as_agent(self, command: list[str], given: bytes = b"") -> bytes:
        owner = self._home.lstat()
        is_another = sys.platform != "win32" and owner.st_uid != os.geteuid()
        try:
            done = subprocess.run(
                command,
                input=given,
                capture_output=True,
                cwd="/",
                env={"HARVESTER_HOME": str(self._home), "PATH": os.defpath},
                user=owner.st_uid if is_another else None,
                group=owner.st_gid if is_another else None,
                extra_groups=[] if is_another else None,
                timeout=_ANSWER_S,
            )
        except subprocess.TimeoutExpired:
            raise HarvesterError("the time ran out") from None
        if done.returncode:
            last_line = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise HarvesterError(last_line or f"exit code {done.returncode}")
        return done.stdout
