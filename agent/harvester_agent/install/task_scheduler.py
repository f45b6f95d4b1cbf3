"""Installs on Windows, with scheduled tasks that start at boot or at logon."""

import contextlib
import getpass
import os
import subprocess
import time
from functools import partial
from pathlib import Path
from xml.sax.saxutils import escape

import psutil

from harvester.config.agent import AgentSettings
from harvester.errors import HarvesterError
from harvester.host.paths import python_in, socket_of
from harvester.ipc import messages
from harvester.ipc.client import ask_agent
from harvester_agent.install import program
from harvester_agent.install.service_manager import COMPANIONS, DAEMONS, Daemon, ServiceManager
from harvester_agent.install.steps import Step, call, remove, run, write_whole

_ACCOUNTS = {"agent": "S-1-5-19", "coordinator": "S-1-5-20"}
"""These are Local Service and Network Service, which Windows has for the purpose."""
_ADMINISTRATORS = "S-1-5-32-544"
_USERS = "S-1-5-32-545"
_SAVING_S = 40.0
_UPLOADS_S = 2.0
_STOP_WITHIN = "5s"
"""Windows waits only this long as a session ends."""

_STARTER = """\
import os, sys
if home := {home!a}:
    os.environ["HARVESTER_HOME"] = home
log = open({log!a}, "a", encoding="utf-8")
for number in (1, 2):
    os.dup2(log.fileno(), number)
sys.stdout = sys.stderr = log
from harvester.cli.main import main
main()
"""
"""A task has no variables and no console, so this script provides them."""

_TASK = """\
<?xml version="1.0" encoding="UTF-16"?>
<Task version="1.2" xmlns="http://schemas.microsoft.com/windows/2004/02/mit/task">
  <Triggers>{triggers}</Triggers>
  <Principals><Principal id="it">{principal}</Principal></Principals>
  <Settings>
    <MultipleInstancesPolicy>{instances}</MultipleInstancesPolicy>
    <DisallowStartIfOnBatteries>false</DisallowStartIfOnBatteries>
    <StopIfGoingOnBatteries>false</StopIfGoingOnBatteries>
    <ExecutionTimeLimit>PT0S</ExecutionTimeLimit>
    <Priority>5</Priority>
  </Settings>
  <Actions Context="it"><Exec><Command>{command}</Command><Arguments>{arguments}</Arguments></Exec></Actions>
</Task>
"""
_EACH_MINUTE = (
    "<TimeTrigger><Repetition><Interval>PT1M</Interval></Repetition>"
    "<StartBoundary>2020-01-01T00:00:00</StartBoundary></TimeTrigger>"
)
"""This starts a daemon again if it has ended."""


class WindowsTaskScheduler(ServiceManager):
    def make_account(self, daemon: Daemon, agent: AgentSettings) -> list[Step]:
        return []

    def give(self, folder: Path, daemon: Daemon, agent: AgentSettings) -> list[Step]:
        grants = (f"*{who}:(OI)(CI)F" for who in (_ACCOUNTS[daemon], _ADMINISTRATORS))
        return [
            run("icacls", folder, "/setowner", f"*{_ADMINISTRATORS}", "/t", "/q"),
            run("icacls", folder, "/inheritance:r", "/grant:r", *grants),
            # Otherwise a private folder inside would inherit nothing. It fails if there is none.
            run("icacls", folder / "*", "/reset", "/t", "/q", may_fail=True),
        ]

    def stop(self, daemon: Daemon) -> list[Step]:
        words = [daemon, *(COMPANIONS if daemon == "agent" else ())]
        if not (words := [word for word in words if self._starter(word).exists()]):
            return []
        steps = [run("schtasks", "/delete", "/f", "/tn", self._name(word), may_fail=True) for word in words]
        if daemon == "agent":
            steps.append(Step("save the guests, and send them away", self._clear_guests))
        return [*steps, Step(f"end the processes of {', '.join(words)}", partial(self._end, words))]

    def start(self, daemon: Daemon, agent: AgentSettings) -> list[Step]:
        flags = [*self.agent_flags(), "--stop-within", _STOP_WITHIN] if daemon == "agent" else []
        starter = _STARTER.format(home=str(self.home(daemon)), log=self.where_is_the_log(daemon))
        steps = self._schedule(daemon, flags, starter)
        # A user's own agent runs inside the login, and needs no watcher.
        for word in () if daemon != "agent" else COMPANIONS if self.for_everyone else ["tray"]:
            steps += self._schedule(word, [], _STARTER.format(home="", log=os.devnull))
        return steps

    def is_started(self, daemon: Daemon, agent: AgentSettings) -> bool:
        """Returns whether the daemon runs from this copy.

        Its task depends on no setting, so that is enough.
        """
        return bool(self._processes_of([daemon]))

    def withdraw(self, daemon: Daemon) -> list[Step]:
        return []  # `stop` has deleted the tasks, or they would have started the daemons again.

    def remove_accounts(self, daemon: Daemon) -> list[Step]:
        return []

    def where_is_the_log(self, daemon: Daemon) -> str:
        return str(self.home(daemon) / f"{daemon}.log")

    def offer_commands(self) -> list[Step]:
        return []

    def remove_program(self) -> list[Step]:
        if not program.is_running_from(folder := self.layout.program):
            return remove(program.staging_folder(folder), folder)
        later = 'cmd /d /c ping -n 4 127.0.0.1 >nul & rmdir /s /q "%HARVESTER_PROGRAM%"'
        variables = os.environ | {"HARVESTER_PROGRAM": str(folder)}
        return [
            Step(
                f"remove {folder}, once this command has ended",
                partial(subprocess.Popen, later, env=variables, cwd=folder.anchor),
            )
        ]

    def _name(self, word: str) -> str:
        return f"Harvester {word}" + ("" if self.for_everyone else f" for {getpass.getuser()}")

    def _starter(self, word: str) -> Path:
        return self.layout.program / f"{word}.pyw"

    def _schedule(self, word: str, flags: list[str], starter: str) -> list[Step]:
        if not self.for_everyone:
            user = f"<UserId>{escape(psutil.Process().username())}</UserId>"
            trigger = f"<LogonTrigger>{user}</LogonTrigger>"
            principal = f"{user}<LogonType>InteractiveToken</LogonType>"
        elif word in DAEMONS:
            trigger = "<BootTrigger/>"
            principal = f"<UserId>{_ACCOUNTS[word]}</UserId>"
        else:
            trigger = "<LogonTrigger/>"
            principal = f"<GroupId>{_USERS}</GroupId>"
        task = _TASK.format(
            triggers=trigger + _EACH_MINUTE if word in DAEMONS else trigger,
            principal=principal,
            instances="Parallel" if self.for_everyone and word not in DAEMONS else "IgnoreNew",
            command=escape(str(python_in(self.layout.program).with_name("pythonw.exe"))),
            arguments=escape(subprocess.list2cmdline(["-I", str(self._starter(word)), word, *flags])),
        )

        def create() -> None:
            file = self._starter(word).with_suffix(".xml")
            write_whole(file, task.encode("utf-16"))
            call("schtasks", "/create", "/f", "/tn", self._name(word), "/xml", file)

        return [
            self.files.write(self._starter(word), starter),
            Step(f"create the task {self._name(word)}", create, task),
            run("schtasks", "/run", "/tn", self._name(word), may_fail=True),
        ]

    def _clear_guests(self) -> None:
        deadline = time.monotonic() + _SAVING_S
        # An administrator who is not at the screen may clear the machine only through this socket.
        socket = socket_of(self.home("agent"))
        with contextlib.suppress(HarvesterError):
            if ask_agent(messages.GetStatus(), messages.Status, socket).view.guests:
                while (
                    ask_agent(messages.Clear(), messages.Status, socket).view.guests
                    and time.monotonic() < deadline
                ):
                    time.sleep(0.2)
                time.sleep(_UPLOADS_S)  # What is still unsent then waits on disk for the next start.

    def _processes_of(self, words: list[str]) -> list[psutil.Process]:
        starters = {str(self._starter(word)) for word in words}
        return [
            each
            for each in psutil.process_iter(["cmdline"])
            if starters.intersection((each.info["cmdline"] or ())[2:3])
        ]

    def _end(self, words: list[str]) -> None:
        ours = self._processes_of(words)
        for process in ours:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(ours, _SAVING_S)
