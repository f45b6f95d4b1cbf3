"""Lists who is logged in to this machine."""

import contextlib
import os
import sys
from pathlib import Path
from typing import NamedTuple

SESSIONS = Path("/run/systemd/sessions")
UNKNOWN_DESKTOP = "started from a console"
_GRAPHICAL = ("x11", "wayland", "mir")


class Login(NamedTuple):
    id: str
    account: str
    user: str
    desktop: str | None
    """This is the kind of desktop, or None if the login is only a terminal."""
    has_seat: bool
    """This is true if the login is at the machine itself."""
    is_active: bool = True
    """This is false once somebody has switched away from the login."""
    began: str = ""
    """This is the system's own note of when the login began, if it keeps one."""

    @property
    def identity(self) -> str:
        """Tells this login from a later one that has its id, since ids start again after a reboot."""
        return f"{self.id} {self.account} {self.began}"


def logins() -> list[Login] | None:
    """Returns the logins, without the login screen, or None if the system keeps no list."""
    if sys.platform == "win32":
        from harvester_agent.sensors import windows

        return windows.logins()
    if sys.platform == "darwin":
        from harvester_agent.sensors import macos

        return macos.logins()
    try:
        # The names with a dot are those of pipes and of temporary files.
        names = [name for name in os.listdir(SESSIONS) if "." not in name]
    except FileNotFoundError:
        return None
    return [login for name in sorted(names) if (login := _from_logind(name))]


def own_account() -> str:
    if sys.platform == "win32":
        from harvester.host.win32 import own_session

        return str(own_session())
    return str(os.getuid())


def _from_logind(name: str) -> Login | None:
    with contextlib.suppress(FileNotFoundError):
        lines = (SESSIONS / name).read_text(errors="replace").splitlines()
        session = dict(line.partition("=")[::2] for line in lines)
        is_a_person = session.get("CLASS", "").startswith("user")
        if is_a_person and session.get("STATE") != "closing":
            # Only a display server takes control of a login's devices.
            unnamed = UNKNOWN_DESKTOP if session.get("CONTROLLER") else None
            desktop = session["TYPE"] if session.get("TYPE") in _GRAPHICAL else unnamed
            who = session.get("UID", ""), session.get("USER", "")
            is_active = session.get("ACTIVE") == "1"
            return Login(
                name, *who, desktop, bool(session.get("SEAT")), is_active, session.get("REALTIME", "")
            )
    return None
