"""Signs releases, and keeps the key that signs them.

It is not the pool's key. That one lies in the first coordinator's folder, where a daemon that listens to the
network can read it, and whoever signs a release can run code as root on the desktops.
"""

import re
from pathlib import Path

from msgspec import Struct

from harvester.errors import HarvesterError
from harvester.host import paths
from harvester.host.versioned_file import VersionedFile
from harvester.membership import certificates
from harvester.model import Amount, Key, Seconds, ShortText
from harvester_checkpoint.store.blobs import Blob, digest_of

_PREFIX = "hvkey_"
_CHECKSUM_BYTES = 2


class Release(certificates.Statement, frozen=True):
    """All that a desktop is told about a release. Old updaters read it, so a field may only be added."""

    version: ShortText
    signed_at: Seconds
    """A desktop takes only a release that was signed after its last one, whatever their versions."""
    archive: Blob
    unpacked_bytes: Amount
    python: ShortText
    wheel_tags: tuple[tuple[str, ...], ...]
    """A desktop's Python must accept one tag of each group."""
    trial_s: Seconds
    """The new agent must run for this long after it has reached its coordinator."""

    @property
    def content_id(self) -> str:
        """This is the same for the same files, however often they are signed."""
        return digest_of(b"".join(self.archive.chunks)).hex()


class _KeyFile(Struct):
    seed: Key


def id_of(signed: bytes) -> str:
    """Returns the name of one signing of a release. It needs no key, so a forgery has a name too."""
    return digest_of(signed).hex()


def usual_key_file() -> Path:
    """Returns a path of this account's own, which `HARVESTER_HOME` cannot move into a daemon's folder."""
    return paths.usual_member_folder() / "release-key.json"


def make_key(path: Path) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    VersionedFile(path, _KeyFile).write(_KeyFile(certificates.new_seed()))


def read_seed(path: Path) -> bytes:
    if not (stored := VersionedFile(path, _KeyFile, remedy="restore it from a copy").read()):
        raise HarvesterError(
            f"there is no release key in {path}; use the account that ran `harvester upgrade key`, "
            "or name its file with --key-file"
        )
    return stored.seed


def format_key(key: bytes) -> str:
    return _PREFIX + (key + digest_of(key)[:_CHECKSUM_BYTES]).hex()


def parse_key(text: str) -> bytes:
    word = "".join(text.split())
    found = re.match(f"{_PREFIX}([0-9a-f]{{64}})", word)
    if not found or format_key(key := bytes.fromhex(found[1])) != word:
        raise HarvesterError("that is not a whole release key; `harvester upgrade key` prints one")
    return key
