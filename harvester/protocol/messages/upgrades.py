"""The messages about upgrades.

A coordinator answers those in `IN_EVERY_PROTOCOL` whatever protocol a frame names, so that an agent which is
too old for all else can still be upgraded. They and their replies may only gain fields that have defaults.
"""

from typing import Annotated

from msgspec import Meta

from harvester.model import LongText, Positive, ShortText
from harvester.model.upgrades import RolloutView, UpgradeState
from harvester.protocol.messages.base import Reply, Request
from harvester_checkpoint.store.blobs import Blob, Digest

SIGNED_RELEASE_BYTES_MAX = 256 << 10
SignedRelease = Annotated[bytes, Meta(max_length=SIGNED_RELEASE_BYTES_MAX)]


class StartUpgrade(Request, frozen=True):
    """Begins a rollout, in place of the last one. The reply is `Upgrade`."""

    release: SignedRelease
    version: ShortText
    manifest: Blob
    """The caller has uploaded this manifest, whose only file is the release's archive."""
    label: ShortText | None
    batch: Positive


class StopUpgrade(Request, frozen=True):
    """Lets no further machine begin. The reply is `Upgrade`."""


class ShowUpgrade(Request, frozen=True):
    """Asks how far the latest rollout has got. The reply is `Upgrade`."""


class Upgrade(Reply, frozen=True):
    rollout: RolloutView


class AskForRelease(Request, frozen=True):
    """Asks whether there is a release for the caller's machine. The reply is `OfferedRelease`."""


class OfferedRelease(Reply, frozen=True):
    release: SignedRelease | None
    protocol: int
    """An agent of another protocol cannot move its guests, and so does not wait for that."""


class ReportUpgrade(Request, frozen=True):
    """Tells where the machine stands, or asks for a turn with `PREPARING`. The reply is `UpgradeTurn`."""

    release_id: ShortText
    state: UpgradeState
    detail: LongText = ""


class UpgradeTurn(Reply, frozen=True):
    may_go_on: bool


class GetReleaseChunk(Request, frozen=True):
    """Asks for one chunk of the release's archive. The reply is `ReleaseChunk`."""

    digest: Digest


class ReleaseChunk(Reply, frozen=True):
    data: bytes


IN_EVERY_PROTOCOL = (AskForRelease, ReportUpgrade, GetReleaseChunk)
