"""Starts a coordinator's scheduled backups. They run in another process, so that its loop never waits."""

import logging
import math
import os
import subprocess
import sys
import threading
import time
from contextlib import suppress

from harvester.config.coordinator import CoordinatorSettings
from harvester.config.storage_location import StorageLocation
from harvester.errors import HarvesterError
from harvester.formatting.units import format_duration
from harvester.host.service import PRIVATE_POOL
from harvester.membership.member import MemberFolder
from harvester_coordinator.storage import backup_rotation
from harvester_coordinator.storage.backup_rotation import BackupRotation

_USUAL_INTERVAL_S = 86400.0
_SOONEST_S = 3600.0
"""A backup that is overdue at the start, or has failed, is made after this long, or after one interval."""
_ROOM_CHECK_S = 60.0
_FAILURES = (HarvesterError, OSError, ValueError)

_log = logging.getLogger(__name__)


class BackupSchedule:
    """Has a thread of its own from its creation until `close`."""

    def __init__(
        self, member: MemberFolder, location: StorageLocation, settings: CoordinatorSettings
    ) -> None:
        is_on_by_default = location.database is None and not os.environ.get(PRIVATE_POOL)
        self._interval_s = settings.backup_every or (_USUAL_INTERVAL_S if is_on_by_default else math.inf)
        self._keep = settings.backup_keep
        self._member = member
        self._rotation = BackupRotation(member, settings.backup_folder or member.path / "backups")
        self._is_closed = threading.Event()
        self._process: subprocess.Popen[str] | None = None
        self._has_failed = False
        if math.isfinite(self._interval_s):
            threading.Thread(target=self._run, name="backups", daemon=True).start()

    def has_failed(self) -> bool:
        """Says whether the latest backup since the start has failed."""
        return self._has_failed

    def close(self) -> None:
        self._is_closed.set()
        if process := self._process:
            process.terminate()

    def _run(self) -> None:
        soonest_s = min(_SOONEST_S, self._interval_s)
        due_at = time.monotonic() + soonest_s
        with suppress(*_FAILURES):  # The first backup will meet the same trouble, and report it.
            self._announce()
            left_s = (self._rotation.newest_made_at() or 0) + self._interval_s - time.time()
            due_at = max(due_at, time.monotonic() + min(left_s, self._interval_s))
        while not self._is_closed.wait(min(_ROOM_CHECK_S, due_at - time.monotonic())):
            with suppress(*_FAILURES):
                self._give_way()
            if time.monotonic() >= due_at:
                self._back_up()
                due_at = time.monotonic() + (soonest_s if self._has_failed else self._interval_s)

    def _announce(self) -> None:
        plan = f"a backup goes to {self._rotation.folder} every {format_duration(self._interval_s)}"
        if self._rotation.shares_a_disk_with_the_site():
            plan += "; it would be lost with this disk, so set backup-folder to another one"
        _log.info("%s", plan)

    def _back_up(self) -> None:
        try:
            name = self._in_another_process(str(self._keep))
        except _FAILURES as error:
            if not self._is_closed.is_set():
                self._has_failed = True
                _log.warning("the scheduled backup failed: %s", error)
        else:
            self._has_failed = False
            _log.info("made the backup %s", self._rotation.folder / name)

    def _give_way(self) -> None:
        if self._rotation.is_in_the_way() and (deleted := self._in_another_process()):
            _log.warning("the disk is short of room, so these backups were deleted: %s", deleted)

    def _in_another_process(self, *arguments: str) -> str:
        program = (sys.executable, "-P", "-m", backup_rotation.__name__)
        with subprocess.Popen(
            (*program, self._member.path, self._rotation.folder.parent, *arguments),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            errors="replace",
        ) as process:
            self._process = process
            if self._is_closed.is_set():
                process.terminate()
            said, complaint = process.communicate()
        if process.returncode:
            raise HarvesterError(complaint.strip().rpartition("\n")[2] or f"exit code {process.returncode}")
        return said
