"""Has the follower started at the user's next login, so that it catches up after a reboot with no command.

The entry is for the user's systemd where the machine runs that, and otherwise for XDG autostart.
"""

import os
import re
import sys
import tempfile
from pathlib import Path

from harvester.client.batch_jobs.background import command_for
from harvester.membership.member import MemberFolder
from harvester_checkpoint.store.blobs import digest_of

_SYSTEMD = Path("/run/systemd/system")
_DESCRIPTION = "Harvester: brings back the logs and results of batch jobs"


def is_temporary(path: Path) -> bool:
    return any(path.resolve().is_relative_to(Path(top).resolve()) for top in (tempfile.gettempdir(), "/tmp"))


def add(member: MemberFolder) -> None:
    """Does nothing for a temporary member folder in a lasting home, which the entry would only litter."""
    command = command_for(member)
    unit, link, entry = _paths_for(member)
    if sys.platform != "linux" or not all(map(str.isprintable, command)):
        return
    if is_temporary(member.path) and not is_temporary(unit):
        return
    if _SYSTEMD.is_dir():
        link.parent.mkdir(parents=True, exist_ok=True)
        unit.write_text(_unit_text(command), encoding="utf-8")
        link.unlink(missing_ok=True)
        link.symlink_to(unit)
    else:
        entry.parent.mkdir(parents=True, exist_ok=True)
        entry.write_text(_entry_text(command), encoding="utf-8")


def remove(member: MemberFolder) -> None:
    for path in _paths_for(member):
        path.unlink(missing_ok=True)


def _paths_for(member: MemberFolder) -> tuple[Path, Path, Path]:
    settings = Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"))
    name = f"harvester-follower-{digest_of(bytes(member.path))[:4].hex()}"
    units = settings / "systemd" / "user"
    link = units / "default.target.wants" / f"{name}.service"
    return units / link.name, link, settings / "autostart" / f"{name}.desktop"


def _unit_text(command: list[str]) -> str:
    program, *arguments = (re.sub(r'["\\]', r"\\\g<0>", word).replace("%", "%%") for word in command)
    words = [program, *(word.replace("$", "$$") for word in arguments)]
    return f"[Unit]\nDescription={_DESCRIPTION}\n\n[Service]\nExecStart={_quoted(words)}\nKillMode=process\n"


def _entry_text(command: list[str]) -> str:
    words = [
        re.sub(r'["`$\\]', r"\\\g<0>", word).replace("\\", "\\\\").replace("%", "%%") for word in command
    ]
    return f"[Desktop Entry]\nType=Application\nName={_DESCRIPTION}\nExec={_quoted(words)}\nNoDisplay=true\n"


def _quoted(words: list[str]) -> str:
    return " ".join(f'"{word}"' for word in words)
