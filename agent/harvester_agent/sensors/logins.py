"""Notices a graphical login that no other sensor is watching, from logind's records."""

import contextlib
import os
from pathlib import Path

from harvester_agent.sensors.sensor import Blind


class LoginSensor:
    name = "login"

    def __init__(self, *, x11_is_watched: bool, sessions: Path = Path("/run/systemd/sessions")) -> None:
        self._x11_is_watched = x11_is_watched
        self._sessions = sessions

    def poll(self, closely: bool) -> bool:
        for path in self._sessions.iterdir() if self._sessions.is_dir() else ():
            if not path.suffix:  # The others are pipes.
                with contextlib.suppress(FileNotFoundError):
                    self._check(dict(line.partition("=")[::2] for line in path.read_text().splitlines()))
        return False

    def _check(self, session: dict[str, str]) -> None:
        kind = session.get("TYPE")
        at_the_screen = (
            kind in ("x11", "wayland") and session.get("CLASS") == "user" and session.get("ACTIVE") == "1"
        )
        is_watched = kind == "x11" and self._x11_is_watched and session.get("UID") == str(os.getuid())
        if at_the_screen and not is_watched:
            raise Blind(f"{session.get('USER')} is at a desktop ({kind}) that this agent is not watching")
