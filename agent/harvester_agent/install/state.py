"""Manages an installed daemon's own folder: its key, its settings and its data."""

import os
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path

from msgspec.structs import replace

from harvester.config.config_file import as_text
from harvester.errors import ErrorCode, HarvesterError, RequestError, Unreachable
from harvester.membership import enrolment
from harvester.membership.connect import connect
from harvester.membership.member import MemberFolder, Membership
from harvester.membership.tokens import Token
from harvester.protocol import messages
from harvester_agent import identity
from harvester_checkpoint.store import disk

CONFIG = "config.toml"


def has_working_key(folder: MemberFolder, token: Token) -> bool:
    """Says whether `enrol` would leave the machine's key and address as they are."""
    if not folder.has_joined:
        return False
    membership = folder.membership()
    return membership.address == str(token.addresses) and _still_good(membership, token) is not None


def has_kept(folder: MemberFolder, token: Token) -> bool:
    file = folder.path / identity.FILE
    return file.exists() and f'"{token}"'.encode() in file.read_bytes()


def keep_token(folder: MemberFolder, token: Token) -> None:
    identity.remember(folder, token, identity.made_on(folder) or identity.fingerprint())
    _give_back(folder)


def enrol(folder: MemberFolder, token: Token, name: str | None) -> None:
    """Joins the pool.

    A machine that has a key keeps it, and a revoked one needs a token that was made since.
    """
    former = folder.membership() if folder.has_joined else None
    kept = _still_good(former, token) if former else None
    made_on = identity.made_on(folder)
    is_a_clone = made_on is not None and not made_on.is_of_the_same_machine(identity.fingerprint())
    if kept:
        folder.save(kept)
    else:
        former_key = former.public_key if former and not is_a_clone else None
        installation = identity.installation_of(folder)
        folder.save(
            enrolment.enrol(
                token, name, installation=installation, former_key=former_key, is_a_copy=is_a_clone
            )
        )
        made_on = None
    identity.remember(folder, token, made_on or identity.fingerprint())
    _give_back(folder)


def rename(folder: MemberFolder, name: str) -> None:
    """Stores the machine's name with its key. In `config.toml`, a cloned disk would carry the name along."""
    folder.save(replace(folder.membership(), name=name))


def has_settings(folder: MemberFolder, daemon: str, flags: Mapping[str, object]) -> bool:
    file = folder.path / CONFIG
    return file.exists() and _with_settings(file, daemon, flags) == file.read_text(encoding="utf-8-sig")


def write_settings(folder: MemberFolder, daemon: str, flags: Mapping[str, object]) -> None:
    file = folder.make() / CONFIG
    disk.write_atomically(file, _with_settings(file, daemon, flags).encode())


def _with_settings(file: Path, daemon: str, flags: Mapping[str, object]) -> str:
    """Returns the file's text with these settings in it. Its comments and its other lines stay."""
    import tomlkit

    heading = f"# `harvester {daemon} --help` lists the keys. `harvester install` applies a change.\n"
    document = tomlkit.parse(file.read_text(encoding="utf-8-sig") if file.exists() else heading)
    table = document[daemon] if isinstance(document.get(daemon), dict) else document
    assert isinstance(table, dict)
    for key, value in flags.items():
        written = key if key in table else key.replace("_", "-")
        if written not in table or as_text(table[written]) != as_text(value):
            table[written] = list(value) if isinstance(value, tuple) else value
    return tomlkit.dumps(document)


def check_backup(backup: Path) -> None:
    if not (MemberFolder(backup).has_joined and (backup / "coordinator").is_dir()):
        raise HarvesterError(f"{backup} is not a folder that `harvester backup` made")


def restore(folder: MemberFolder, backup: Path) -> None:
    scratch = disk.scratch_beside(folder.path)
    try:
        shutil.copytree(backup, scratch)
        scratch.chmod(0o700)
        scratch.rename(folder.path)
    finally:
        disk.remove(scratch)


def hand_over(folder: Path, account: str) -> None:
    """Gives a whole folder to an account. No link is followed, since the account may have made it."""
    if sys.platform != "win32":
        import pwd

        entry = pwd.getpwnam(account)
        for _, folders, files, descriptor in os.fwalk(folder):
            for name in (".", *folders, *files):
                if os.lstat(name, dir_fd=descriptor).st_uid != entry.pw_uid:
                    os.chown(name, entry.pw_uid, entry.pw_gid, dir_fd=descriptor, follow_symlinks=False)


def _give_back(folder: MemberFolder) -> None:
    folder.give_back(folder.membership_file)
    folder.give_back(folder.path / identity.FILE)


def _still_good(membership: Membership, token: Token) -> Membership | None:
    """Returns the membership with the token's address, or None if the key is refused there."""
    moved = replace(membership, address=str(token.addresses))
    try:
        with connect(moved.endpoint) as channel:
            channel.call(messages.AskTime(), messages.Time)
    except Unreachable:
        if moved != membership:
            raise
    except RequestError as refusal:
        return None if refusal.cause in (ErrorCode.REVOKED, ErrorCode.DENIED) else moved
    return moved
