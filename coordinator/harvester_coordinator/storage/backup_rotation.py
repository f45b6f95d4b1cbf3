"""Keeps a folder of a site's latest backups. The coordinator runs this module as a process of its own."""

import contextlib
import os
import re
import shutil
import signal
import sys
import time
from datetime import UTC, datetime
from pathlib import Path

from harvester.config.storage_location import StorageLocation
from harvester.errors import HarvesterError
from harvester.formatting.units import format_size
from harvester.host import locks
from harvester.membership.member import MemberFolder
from harvester_checkpoint.store import disk
from harvester_coordinator.storage.backup import write_backup

_STAMP = "%Y-%m-%dT%H%M%SZ"
_RESERVE_BYTES_MAX = 5 << 30
_RESERVE_SHARE = 0.1
_NEARLY_FULL_SHARE = 0.1
"""With less than this share of the reserve free, the coordinator's own disk counts as nearly full."""


class BackupRotation:
    """Each site has a folder of its own for its backups, in which each is named by its time."""

    def __init__(self, member: MemberFolder, parent: Path) -> None:
        self._member = member
        self.folder = parent / f"site-{member.membership().public_key.hex()[:8]}"

    def backups(self) -> list[Path]:
        """Returns them oldest first."""
        names = os.listdir(self.folder) if self.folder.exists() else []
        return [self.folder / name for name in sorted(names) if re.fullmatch(r"\d{4}-\d\d-\d\dT\d{6}Z", name)]

    def newest_made_at(self) -> float | None:
        if not (backups := self.backups()):
            return None
        return datetime.strptime(backups[-1].name, _STAMP).replace(tzinfo=UTC).timestamp()

    def add(self, keep: int) -> Path:
        """Makes a backup, and only then deletes the oldest ones beyond `keep`."""
        self.folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.folder.mkdir(mode=0o700, exist_ok=True)
        with locks.once_free(self.folder / ".lock"):
            for leftover in self.folder.glob(".*.part"):
                disk.remove(leftover)
            # The names must keep their order even if the clock has been set back.
            made_at = max(time.time(), (self.newest_made_at() or 0) + 1)
            target = self.folder / datetime.fromtimestamp(made_at, UTC).strftime(_STAMP)
            previous = next(reversed(self.backups()), None)
            write_backup(
                self._member, target, links_chunks=True, previous=previous, make_room=self._make_room
            )
            for old in self.backups()[:-keep]:
                _delete(old)
        return target

    def shares_a_disk_with_the_site(self) -> bool:
        files = StorageLocation.remembered(self._member.path).files
        existing = next(path for path in (self.folder, *self.folder.parents) if path.exists())
        return existing.stat().st_dev in (files.stat().st_dev, self._member.path.stat().st_dev)

    def is_in_the_way(self) -> bool:
        """Says whether the site's own disk is short of room, and holds backups."""
        return bool(self.backups()) and self.shares_a_disk_with_the_site() and self._spare_bytes() < 0

    def give_way(self) -> list[Path]:
        """Deletes backups while the disk is short of room, and returns them.

        The last one goes only if the disk is nearly full, and it holds chunks that the site has deleted.
        """
        with locks.once_free(self.folder / ".lock"):
            deleted = self._delete_older_for(0)
            usage = shutil.disk_usage(self.folder)
            for last in (
                self.backups() if usage.free < _NEARLY_FULL_SHARE * _reserve_bytes(usage.total) else ()
            ):
                if self._holds_deleted_chunks(last):
                    _delete(last)
                    deleted.append(last)
        return deleted

    def _holds_deleted_chunks(self, backup: Path) -> bool:
        live = StorageLocation.remembered(self._member.path).files / "chunks"
        kept = StorageLocation(backup).files / "chunks"
        if not live.is_dir():  # The backup may be all that is left of the site's files.
            return False
        return not all((live / path.relative_to(kept)).exists() for path in kept.glob("*/*"))

    def _make_room(self, size: int) -> None:
        self._delete_older_for(size)
        if self._spare_bytes() < size:
            reserve = format_size(_reserve_bytes(shutil.disk_usage(self.folder).total))
            raise HarvesterError(
                f"it would leave less than {reserve} free for {self.folder}; "
                "free some space, or set backup-folder to another disk"
            )

    def _delete_older_for(self, size: int) -> list[Path]:
        deleted = []
        while self._spare_bytes() < size and (older := self.backups()[:-1]):
            _delete(older[0])
            deleted.append(older[0])
        return deleted

    def _spare_bytes(self) -> int:
        usage = shutil.disk_usage(self.folder)
        return usage.free - _reserve_bytes(usage.total)


def _reserve_bytes(disk_bytes: int) -> int:
    return min(_RESERVE_BYTES_MAX, int(_RESERVE_SHARE * disk_bytes))


def _delete(backup: Path) -> None:
    """A backup that is partly deleted must not pass for a whole one, so its keys go first."""
    MemberFolder(backup).membership_file.unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # A full disk may have no room for another name.
        backup = backup.rename(disk.scratch_beside(backup))
    disk.remove(backup)


def main() -> None:
    """Takes a member's folder, the backups' folder, and how many to keep. With no number, it makes room."""
    member, parent, *keep = sys.argv[1:]
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    if sys.platform != "win32":
        os.nice(19)
    try:
        rotation = BackupRotation(MemberFolder(Path(member)), Path(parent))
        paths = [rotation.add(int(keep[0]))] if keep else rotation.give_way()
    except (HarvesterError, OSError) as error:
        sys.exit(str(error))
    sys.stdout.write(", ".join(path.name for path in paths))


if __name__ == "__main__":
    main()
