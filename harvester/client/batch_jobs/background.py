"""Makes sure that a member folder's follower runs. This is on the path of `sbatch`, so it imports little."""

import os
import subprocess
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from harvester.client.batch_jobs.records import Records
from harvester.host import locks
from harvester.host.terminal import notice
from harvester.membership.member import MemberFolder

_started: list["subprocess.Popen[bytes]"] = []
"""These are kept so that a caller that lives long reaps them."""
_told: set[str] = set()


def follower_lock(member: MemberFolder) -> Path:
    return member.path / "follower.lock"


def command_for(member: MemberFolder, *words: str) -> list[str]:
    """With `-P`, no file in the current folder can stand in for a module."""
    return [sys.executable, "-P", "-m", "harvester.client.batch_jobs", str(member.path), *words]


def ensure_running(member: MemberFolder) -> None:
    """Starts the follower unless it runs. It outlives this command, and holds none of its descriptors."""
    with locks.if_free(follower_lock(member)) as is_free:
        if not is_free:
            return
    start_detached(member)


def start_detached(member: MemberFolder, *words: str) -> None:
    flags = 0
    if sys.platform == "win32":
        flags = subprocess.DETACHED_PROCESS | subprocess.CREATE_NEW_PROCESS_GROUP
    process = subprocess.Popen(
        command_for(member, *words),
        cwd=os.path.abspath(os.sep),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
        creationflags=flags,
    )
    _started[:] = [*(each for each in _started if each.poll() is None), process]


def resume(member: MemberFolder) -> None:
    """Tells the user what the follower has left to tell, and restarts it if it has work, as after a reboot.

    Every command calls this. One that must not import it tests `member.following.exists()` first.
    """
    records = Records(member)
    with suppress(OSError):  # The member's disk may be full, which must not stop the command.
        tell_once(records.take_notices())
        if records.entries():
            ensure_running(member)


def tell_once(lines: Iterable[str]) -> None:
    """A command may come across a notice twice: among those left for it, and in the job's own record."""
    for line in lines:
        if line not in _told:
            _told.add(line)
            notice(line)


def follow_again(member: MemberFolder, number: int) -> None:
    """Has the follower take up a job that it has finished with, as after `harvester retry`."""
    Records(member).mark(str(number))
    ensure_running(member)
