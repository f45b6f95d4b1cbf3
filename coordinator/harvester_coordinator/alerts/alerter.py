"""Looks for troubles at the site, and sends the alerts about them."""

import hashlib
import logging
import shutil
from collections.abc import Callable, Iterable
from concurrent.futures import Future

from harvester.model.upgrades import UpgradeState
from harvester_coordinator.alerts import wording
from harvester_coordinator.alerts.debouncing import Debouncer
from harvester_coordinator.core.jobs.notices import RETRY_DELAYS_S
from harvester_coordinator.core.views.site import SiteViews
from harvester_coordinator.notices import send
from harvester_coordinator.notices.destinations import Destination
from harvester_coordinator.notices.senders import Senders, await_briefly
from harvester_coordinator.storage.alert_record import (
    CHECK,
    FAILED_BACKUP,
    FAILED_UPGRADE,
    LOST,
    LOW_DISK,
    AlertRecord,
    Trouble,
    UnsentAlert,
)
from harvester_coordinator.storage.storage import Storage

_LOOK_EVERY_S_MAX = 5.0
_LOOKS_IN_A_HOLD = 4
_LOW_SHARE = 0.05
_LOW_BYTES = 5 << 30
"""The coordinator's disk is low when it has less free than both this, and that share of its size."""
_UNSENT_MAX = 256

_log = logging.getLogger(__name__)


class Alerter:
    """Only the coordinator's loop calls this.

    It sends even while commits fail, since a full disk is one of the things that it must tell of.
    """

    def __init__(
        self,
        views: SiteViews,
        storage: Storage,
        rows: Iterable[object],
        destinations: Callable[[], list[Destination]],
        senders: Senders,
        has_backup_failed: Callable[[], bool] = lambda: False,
    ) -> None:
        self._views = views
        self._storage = storage
        self._record = next((row for row in rows if isinstance(row, AlertRecord)), AlertRecord())
        self._destinations = destinations
        self._senders = senders
        self._has_backup_failed = has_backup_failed
        hold_s = views.lost_after_s / 2
        self._debouncer = Debouncer(self._record, hold_s)
        self._look_every_s = min(hold_s / _LOOKS_IN_A_HOLD, _LOOK_EVERY_S_MAX)
        self._look_at = 0.0
        self._tries: dict[str, tuple[UnsentAlert, str, Future[str]]] = {}
        """Each destination has one try at a time, which keeps its alerts in order."""

    def review(self) -> None:
        self._record_what_has_ended()
        if self._views.now < self._look_at:
            return
        self._look_at = self._views.now + self._look_every_s
        if destinations := {_digest(each): each for each in self._destinations()}:
            self._make_alert(destinations)
            self._send_what_is_due(destinations)

    def close(self) -> None:
        await_briefly(failure for _, _, failure in self._tries.values())
        self._record_what_has_ended()
        self._senders.close()

    def _make_alert(self, destinations: Iterable[str]) -> None:
        record = self._record
        names = {machine.info.name for machine in self._views.own_machines()}
        if gone := {
            each
            for each in record.told
            if each.kind not in (LOW_DISK, FAILED_BACKUP) and each.machine not in names
        }:
            record.told -= gone  # A machine that has been revoked has not recovered.
            self._storage.store(record)
        if news := self._debouncer.review(self._troubles(), self._views.now):
            title = wording.title(news, self._views.site.name)
            _log.warning("alert: %s", title)
            fresh = (UnsentAlert(each, title, wording.lines(news), not news.begun) for each in destinations)
            record.unsent = [*record.unsent, *fresh][-_UNSENT_MAX:]
            self._storage.store(record)

    def _troubles(self) -> set[Trouble]:
        troubles = {Trouble(LOW_DISK, self._views.site.name)} if self._is_disk_low() else set()
        if self._has_backup_failed():
            troubles.add(Trouble(FAILED_BACKUP, self._views.site.name))
        for machine in self._views.own_machines():
            lost = Trouble(LOST, machine.info.name)
            is_missing = self._views.is_missing(machine)
            if is_missing or (is_missing is None and lost in self._record.told):
                troubles.add(lost)
            troubles.update(
                Trouble(CHECK + check, machine.info.name) for check in machine.info.failing_checks
            )
        return troubles | {Trouble(FAILED_UPGRADE, name) for name in self._failed_to_upgrade()}

    def _failed_to_upgrade(self) -> list[str]:
        """A machine that never came back from installing has failed too, though nobody has asked about it."""
        if not (rollout := self._storage.rollout):
            return []
        if rollout.expire(self._views.now):
            self._storage.store(rollout)
        machines = self._views.own_machines()
        return [each.info.name for each in machines if rollout.standing_of(each.id)[0] is UpgradeState.FAILED]

    def _is_disk_low(self) -> bool:
        try:
            disk = shutil.disk_usage(self._storage.folder)
        except OSError:
            return True
        return disk.free < min(_LOW_BYTES, _LOW_SHARE * disk.total)

    def _send_what_is_due(self, destinations: dict[str, Destination]) -> None:
        record = self._record
        record.unsent = [alert for alert in record.unsent if alert.destination in destinations]
        oldest = {alert.destination: alert for alert in reversed(record.unsent)}
        for digest, alert in oldest.items():
            if digest not in self._tries and alert.due_at <= self._views.now:
                destination = destinations[digest]
                message = send.Alert(destination, alert.title, alert.lines, alert.is_good_news)
                self._tries[digest] = alert, destination.origin, self._senders.begin(message)

    def _record_what_has_ended(self) -> None:
        for digest, (alert, origin, outcome) in list(self._tries.items()):
            if not outcome.done():
                continue
            del self._tries[digest]
            if failure := outcome.result():
                _log.warning("an alert could not be sent to %s: %s", origin, failure)
            if failure and alert.failures < len(RETRY_DELAYS_S):
                alert.due_at = self._views.now + RETRY_DELAYS_S[alert.failures]
                alert.failures += 1
            else:
                self._record.unsent = [each for each in self._record.unsent if each is not alert]
            self._storage.store(self._record)


def _digest(destination: Destination) -> str:
    return hashlib.sha256(f"{destination.url} {destination.webhook_path}".encode()).hexdigest()[:16]
