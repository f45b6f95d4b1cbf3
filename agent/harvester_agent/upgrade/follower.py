"""Follows the coordinator's rollout: fetches a release, empties the machine, and calls the updater."""

import logging
import math
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from harvester.errors import ErrorCode, HarvesterError, RequestError
from harvester.formatting.text import clip
from harvester.membership import releases
from harvester.membership.releases import Release
from harvester.model import LONG_TEXT_MAX
from harvester.model.upgrades import UpgradeState
from harvester.protocol import messages
from harvester.protocol.codec import PROTOCOL
from harvester.protocol.rpc import RpcClient
from harvester.protocol.transport import Endpoint
from harvester_agent import clock
from harvester_agent.core import events
from harvester_agent.upgrade import admission
from harvester_agent.upgrade.folder import ARCHIVE, REQUEST, UpgradeFolder
from harvester_checkpoint.store import disk
from harvester_checkpoint.store.blobs import digest_of

EMPTYING_S_MAX = 900.0
REST_S = 2700.0
"""A machine whose guests would not leave takes work for this long before it asks for another turn."""
UPDATER_SILENCE_S = 1800.0
_USUAL_PAUSE_S = 20.0
_BUSY_PAUSE_S = 1.0

_log = logging.getLogger(__name__)


class Occupancy(NamedTuple):
    is_free: bool
    """The owner is away, and nothing of theirs forbids lending."""
    has_guests: bool


class _Standing(NamedTuple):
    state: UpgradeState
    detail: str = ""


class Follower:
    """Asks the machine's own coordinator, and never a borrower, for a release now and then."""

    def __init__(
        self,
        folder: UpgradeFolder,
        home: Path,
        post: Callable[[events.Upgrading], None],
        occupancy: Callable[[], Occupancy],
    ) -> None:
        """`occupancy` answers once every event that has been posted has been handled."""
        self._folder = folder
        self._request = home / REQUEST
        self._archive = home / ARCHIVE
        self._post = post
        self._occupancy = occupancy
        self._release_id = ""
        self._verdict: _Standing | None = None
        """This is set if the agent has turned the release down by itself."""
        self._is_fetched = False
        self._emptying_since: float | None = None
        self._handed_over_at: float | None = None
        self._rests_until = -math.inf
        self._is_holding = False
        self._hold_guests_off()  # An agent that is on trial must take no guest, from its first report on.

    def start(self, endpoint: Callable[[], Endpoint]) -> None:
        threading.Thread(target=self._run, args=(endpoint,), name="upgrades", daemon=True).start()

    def step(self, channel: RpcClient, now: float) -> None:
        """Asks for the release, does what is due, and reports where the machine stands."""
        try:
            self._follow(channel, now)
        except (HarvesterError, OSError):
            self._emptying_since = None
            raise
        finally:
            self._hold_guests_off()

    def _run(self, endpoint: Callable[[], Endpoint]) -> None:
        while True:
            try:
                with RpcClient(endpoint(), _give_up) as channel:
                    self.step(channel, clock.now())
            except (HarvesterError, OSError) as error:
                _log.debug("could not ask for a release: %s", error)
            time.sleep(_BUSY_PAUSE_S if self._is_holding else _USUAL_PAUSE_S)

    def _follow(self, channel: RpcClient, now: float) -> None:
        self._check_on_updater(now)
        offer = channel.call(messages.AskForRelease(), messages.OfferedRelease)
        release_id = releases.id_of(offer.release) if offer.release else ""
        if release_id != self._release_id and self._handed_over_at is None:
            self._release_id = release_id
            self._verdict = None
            self._drop_archive()
        if not offer.release or release_id != self._release_id:
            return
        if standing := self._settled_standing():
            self._report(channel, standing)
            return
        try:
            self._prepare(channel, offer.release, now, can_move_guests=offer.protocol == PROTOCOL)
        except admission.Declined as refusal:
            self._give_verdict(UpgradeState.DECLINED, str(refusal))
        except OSError as error:
            self._give_verdict(UpgradeState.DECLINED, f"it could not be stored: {error.strerror}")
        except RequestError as refusal:
            if refusal.cause is not ErrorCode.DAMAGED:
                raise
            self._give_verdict(UpgradeState.FAILED, f"the coordinator's copy is damaged: {refusal}")
        if self._verdict:
            self._report(channel, self._verdict)

    def _settled_standing(self) -> _Standing | None:
        """Returns where the machine stands, if the agent has nothing more to do for this release."""
        outcome = self._folder.outcome()
        if outcome.release_id == self._release_id:
            return _Standing(outcome.state, outcome.detail)
        if outcome.state is UpgradeState.INSTALLING:
            return _Standing(UpgradeState.WAITING, "it is still trying an earlier release")
        if self._handed_over_at is not None:
            return _Standing(UpgradeState.INSTALLING, "building the release")
        return self._verdict

    def _check_on_updater(self, now: float) -> None:
        if self._handed_over_at is None:
            return
        if self._folder.outcome().release_id == self._release_id:
            self._handed_over_at = None
            self._drop_archive()
        elif now - self._handed_over_at > UPDATER_SILENCE_S:
            self._handed_over_at = None
            self._request.unlink(missing_ok=True)
            why = "the updater has not answered; `journalctl -t harvester-upgrade` there may say why"
            self._give_verdict(UpgradeState.FAILED, why)

    def _prepare(self, channel: RpcClient, signed: bytes, now: float, *, can_move_guests: bool) -> None:
        outcome = self._folder.outcome()
        release = admission.admit(signed, self._folder.permission(), outcome)
        if release.content_id == outcome.content_id:
            self._give_verdict(UpgradeState.UPGRADED, "it had these files already")
            return
        if obstacle := self._obstacle(now):
            self._emptying_since = None
            self._report(channel, _Standing(UpgradeState.WAITING, obstacle))
            return
        doing = "moving its guests" if self._is_fetched else "fetching the release"
        if not self._report(channel, _Standing(UpgradeState.PREPARING, doing)):
            self._emptying_since = None
        elif self._emptying_since is None:
            self._fetch(channel, release)
            self._emptying_since = now
        elif not (can_move_guests and self._occupancy().has_guests):
            disk.write_atomically(self._request, signed)
            _log.info("handed release %s to the updater", release.version)
            self._emptying_since = None
            self._handed_over_at = now
            self._report(channel, _Standing(UpgradeState.INSTALLING, "building the release"))

    def _obstacle(self, now: float) -> str:
        if self._emptying_since is not None and now - self._emptying_since > EMPTYING_S_MAX:
            self._rests_until = now + REST_S
        if now < self._rests_until:
            return "a guest cannot move without losing work; it will try again later"
        return "" if self._occupancy().is_free else "it is in use, or is not lending now"

    def _fetch(self, channel: RpcClient, release: Release) -> None:
        if self._is_fetched:
            return
        admission.require_room(self._archive.parent, release.archive.size)
        with self._archive.open("wb") as file:
            for digest in release.archive.chunks:
                data = channel.call(messages.GetReleaseChunk(digest), messages.ReleaseChunk).data
                if digest_of(data) != digest:
                    raise RequestError("it is not what the admin signed", ErrorCode.DAMAGED)
                file.write(data)
        self._is_fetched = True

    def _give_verdict(self, state: UpgradeState, detail: str) -> None:
        _log.info("the offered release: %s: %s", state, detail)
        self._verdict = _Standing(state, detail)
        self._drop_archive()

    def _drop_archive(self) -> None:
        self._emptying_since = None
        self._is_fetched = False
        self._archive.unlink(missing_ok=True)

    def _report(self, channel: RpcClient, standing: _Standing) -> bool:
        report = messages.ReportUpgrade(
            self._release_id, standing.state, clip(standing.detail, LONG_TEXT_MAX)
        )
        return channel.call(report, messages.UpgradeTurn).may_go_on

    def _hold_guests_off(self) -> None:
        is_on_trial = self._folder.outcome().state is UpgradeState.INSTALLING
        must_hold = is_on_trial or self._emptying_since is not None or self._handed_over_at is not None
        if must_hold != self._is_holding:
            self._is_holding = must_hold
            self._post(events.Upgrading(must_hold))


def _give_up(error: HarvesterError, lasted_s: float) -> None:
    raise error
