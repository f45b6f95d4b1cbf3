"""Encodes an invitation as one word that survives being pasted."""

import base64
import zlib
from typing import NamedTuple

from harvester.errors import HarvesterError
from harvester.model import Role
from harvester.protocol.address import Addresses

PREFIX = "hv1_"
_KEY_BYTES = 32
_CHECKSUM_BYTES = 4


class Token(NamedTuple):
    pool_key: bytes
    coordinator_key: bytes
    seed: bytes
    role: Role
    """This is only a hint for choosing a name. The role that counts is in the signed invitation."""
    addresses: Addresses

    def __str__(self) -> str:
        body = self.pool_key + self.coordinator_key + self.seed + f"{self.role} {self.addresses}".encode()
        return PREFIX + base64.urlsafe_b64encode(body + _checksum(body)).decode().rstrip("=")

    @classmethod
    def parse(cls, text: str) -> "Token":
        word = "".join(text.split())  # Mail programs fold long lines.
        if not word.startswith(PREFIX):
            raise HarvesterError(f"that is not a token; one from `harvester invite` starts with {PREFIX}")
        damaged = HarvesterError("the token is mistyped or cut short; copy all of it again")
        try:
            data = base64.urlsafe_b64decode(word.removeprefix(PREFIX) + "==")
            body = data[:-_CHECKSUM_BYTES]
            pool_key, coordinator_key, seed = (body[n * _KEY_BYTES : (n + 1) * _KEY_BYTES] for n in range(3))
            role, addresses = body[3 * _KEY_BYTES :].decode().split()
            token = cls(pool_key, coordinator_key, seed, Role(role), Addresses.parse(addresses))
        except (ValueError, HarvesterError):
            raise damaged from None
        if str(token) != word:
            raise damaged
        return token


def _checksum(body: bytes) -> bytes:
    return zlib.crc32(body).to_bytes(_CHECKSUM_BYTES)
