"""Copies an agent's keys, settings and records before a trial, and puts them back if the trial fails.

A new agent may convert them to a format that the old one refuses. The updater runs this module as the agent's
own account, with the copy on stdout or stdin, so no link in the agent's home can lead root astray.
"""

import sys
from pathlib import Path

import msgspec

from harvester_checkpoint.store import disk

_PATTERNS = ("*.json", "*.toml", "agent/*.json", "agent/data/*.json", "agent/runs/*/record")
_OWNERS_FILES = ("agent/logins.json", "agent/pause.json", "agent/rules.json")


class _Header(msgspec.Struct):
    format: int = 1


def save(home: Path) -> bytes:
    return msgspec.msgpack.encode(_read_all(home))


def restore(home: Path, copy: bytes) -> None:
    saved = msgspec.msgpack.decode(copy, type=dict[str, bytes])
    present = _read_all(home)
    for name in sorted(saved.keys() | present.keys()):
        before = saved.get(name)
        now = present.get(name)
        # What the owner chose during the trial stands, provided that the old agent can read it.
        is_owners_choice = name in _OWNERS_FILES and (now is None or _format(now) == _format(before or b"{}"))
        if now == before or is_owners_choice:
            continue
        if before is None:
            (home / name).unlink()
        elif (home / name).parent.is_dir():  # The folder of an attempt that has been delivered is gone.
            disk.write_atomically(home / name, before)


def _read_all(home: Path) -> dict[str, bytes]:
    found = (path for pattern in _PATTERNS for path in home.glob(pattern) if path.is_file())
    return {path.relative_to(home).as_posix(): path.read_bytes() for path in found}


def _format(data: bytes) -> int | None:
    try:
        return msgspec.json.decode(data, type=_Header).format
    except ValueError:
        return None


if __name__ == "__main__":
    if sys.argv[1] == "save":
        sys.stdout.buffer.write(save(Path(sys.argv[2])))
    else:
        restore(Path(sys.argv[2]), sys.stdin.buffer.read())
