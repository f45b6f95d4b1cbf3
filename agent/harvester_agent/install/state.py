"""An installed daemon's own folder: its key, its settings and its data."""

import os
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path

from msgspec.structs import replace

from harvester import messages
from harvester.client import enrolment
from harvester.client.calling import connect
from harvester.errors import Cause, HarvesterError, Refusal, Unreachable
from harvester.member import MemberFolder, Membership
from harvester.tokens import Token
from harvester_agent import identity
from harvester_checkpoint import disk

CONFIG = "config.toml"


def enrol(folder: MemberFolder, token: Token, name: str | None) -> None:
    """A machine that has a key keeps it, unless the pool no longer takes that key."""
    kept = _still_good(folder.membership(), token) if folder.has_joined else None
    made_on = identity.made_on(folder) if kept else None
    folder.save(kept or enrolment.enrol(token, name))
    identity.remember(folder, token, made_on or identity.fingerprint())


def rename(folder: MemberFolder, name: str) -> None:
    """Not in `config.toml`, where a cloned disk would carry the name along."""
    folder.save(replace(folder.membership(), name=name))


def write_settings(folder: MemberFolder, daemon: str, flags: Mapping[str, object]) -> None:
    """Into the file as it stands, with its comments."""
    import tomlkit

    file = folder.make() / CONFIG
    heading = f"# `harvester {daemon} --help` lists the keys. `harvester install` applies a change.\n"
    document = tomlkit.parse(file.read_text(encoding="utf-8-sig") if file.exists() else heading)
    table = document[daemon] if isinstance(document.get(daemon), dict) else document
    assert isinstance(table, dict)
    for key, value in flags.items():
        written = key if key in table else key.replace("_", "-")
        table[written] = list(value) if isinstance(value, tuple) else value
    disk.write_atomically(file, tomlkit.dumps(document).encode())


def check_backup(backup: Path) -> None:
    if not (MemberFolder(backup).has_joined and (backup / "coordinator").is_dir()):
        raise HarvesterError(f"{backup} is not a folder that `harvester backup` made")


def restore(folder: MemberFolder, backup: Path) -> None:
    draft = disk.scratch_beside(folder.path)
    try:
        shutil.copytree(backup, draft)
        draft.chmod(0o700)
        draft.rename(folder.path)
    finally:
        disk.remove(draft)


def hand_over(folder: Path, account: str) -> None:
    """No link is followed, since the account may have made it."""
    if sys.platform != "win32":
        import pwd

        entry = pwd.getpwnam(account)
        for _, folders, files, descriptor in os.fwalk(folder):
            for name in (".", *folders, *files):
                if os.lstat(name, dir_fd=descriptor).st_uid != entry.pw_uid:
                    os.chown(name, entry.pw_uid, entry.pw_gid, dir_fd=descriptor, follow_symlinks=False)


def _still_good(membership: Membership, token: Token) -> Membership | None:
    """With the token's address, which may be a new one."""
    moved = replace(membership, address=str(token.address))
    try:
        with connect(moved.endpoint) as channel:
            channel.call(messages.AskTime(), messages.Time)
    except Unreachable:
        if moved != membership:
            raise
    except Refusal as refusal:
        return None if refusal.cause in (Cause.REVOKED, Cause.DENIED) else moved
    return moved
