"""A Windows desktop under Wine, with a Windows Python."""

import fcntl
import json
import os
import shutil
import subprocess

from harness.screen import Screen
from harness.systems import SYSTEMS, in_debian
from harvester.model import Role

PYTHON = SYSTEMS / "windows/python.exe"
_TEMPLATE = SYSTEMS / "wine-prefix"
_QUIET = {"WINEDEBUG": "-all", "WINEDLLOVERRIDES": "mscoree,mshtml,winemenubuilder.exe=", "LANG": "C.UTF-8"}
_MOVE_MOUSE = "ctypes.windll.user32.mouse_event(1, 3, 3, 0, 0)"
_THROUGH_PIPES = 'set -o pipefail; { { : | wine "$@" 2>&4 | cat >&5; } 4>&1 | cat >&2; } 5>&1'
"""Wine's Python cannot use a file that it inherits."""


def windows_path(path):
    return "Z:" + str(path).replace("/", "\\")


class Wine:
    def __init__(self, lab, harvester):
        """`harvester` is a folder that `unpack_harvester` has filled."""
        self._lab = lab
        self.screen = Screen("640x480x24")
        lab.cleanup.callback(self.screen.close)
        self.prefix = lab.root / "wine"
        libraries = (harvester, SYSTEMS / "windows-packages")
        self._env = _QUIET | {
            "DISPLAY": self.screen.name,
            "PYTHONPATH": ";".join(map(windows_path, libraries)),
        }
        self._enter = in_debian(SYSTEMS, lab.root, harvester)
        with open(SYSTEMS / "wine.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not _TEMPLATE.exists():
                self._shell(
                    "wine wineboot --init && wineserver --wait", staging := _TEMPLATE.with_suffix(".new")
                )
                staging.rename(_TEMPLATE)
        subprocess.run(["cp", "--archive", _TEMPLATE, self.prefix], check=True)
        self._env["WINEPREFIX"] = str(self.prefix)
        lab.cleanup.callback(shutil.rmtree, self.prefix)
        lab.cleanup.callback(self._shell, "wineserver --kill; wineserver --wait", self.prefix)
        self._shell("wineserver --persistent && wine wineboot", self.prefix)

    def start(self, *argv, home=None, cwd=None):
        variables = self._env | ({"HARVESTER_HOME": windows_path(home.folder.path)} if home else {})
        command = (*self._enter, "bash", "-c", _THROUGH_PIPES, "-", *argv)
        return self._lab.start("wine", *command, env=variables, cwd=cwd or self._lab.project)

    def python(self, *args, **options):
        return self.start(PYTHON, *args, **options)

    def harvester(self, *args, **options):
        return self.python("-m", "harvester", *args, **options)

    def remote_run(self, *args, **options):
        return self.python("-c", "from harvester.cli.remote_run import main; main()", *args, **options)

    def status(self, agent):
        return json.loads(self.harvester("status", "--json", home=agent).finish().out)

    def agent(self, name, *flags, state="available"):
        agent = self._lab.agents[name] = self._lab.enrol(name, Role.AGENT)
        quick = ("--isolation", "none", "--idle-after", "2s", "--max-load", "1000", "--save-after", "200ms")
        agent.daemon = self.harvester("agent", *quick, *flags, home=agent)
        self._lab.await_machine(name, state)
        return agent

    def move_mouse(self):
        self.python("-c", f"import ctypes; {_MOVE_MOUSE}").finish()

    def keep_moving_mouse(self):
        """After a single movement, the owner may count as gone again before a slow save has ended."""
        self.python("-c", f"import ctypes, time\nwhile True: {_MOVE_MOUSE}; time.sleep(0.2)")

    def _shell(self, script, prefix):
        variables = os.environ | self._env | {"WINEPREFIX": str(prefix)}
        quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        subprocess.run([*self._enter, "sh", "-c", script], env=variables, check=True, **quiet)
