"""Parses and prints a coordinator's HOST:PORT, and lists of those."""

import re
from typing import NamedTuple

from harvester.errors import HarvesterError

DEFAULT_PORT = 7461
EVERY_INTERFACE = ("0.0.0.0", "::")
_ADDRESSES_MAX = 8


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        match = re.fullmatch(
            r"(?:\[([0-9a-fA-F:.]+)\]|(\w[\w.-]{0,252}))(?::(\d{1,5}))?", text.strip(), re.ASCII
        )
        if not match or int(match[3] or 0) > 65535:
            raise HarvesterError(f"{text!r} is not an address; write it like lab-server:{DEFAULT_PORT}")
        return cls(match[1] or match[2], int(match[3] or DEFAULT_PORT))

    @property
    def is_ipv6(self) -> bool:
        return ":" in self.host

    @property
    def is_numeric(self) -> bool:
        return self.is_ipv6 or self.host.replace(".", "").isdigit()

    @property
    def from_here(self) -> "Address":
        """Returns the address at which the same machine can call what listens here."""
        if self.host not in EVERY_INTERFACE:
            return self
        return Address("::1" if self.is_ipv6 else "127.0.0.1", self.port)

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if self.is_ipv6 else f"{self.host}:{self.port}"


class Addresses(tuple[Address, ...]):
    """The addresses at which one site may be found. As text they are separated by commas."""

    @classmethod
    def parse(cls, text: str) -> "Addresses":
        addresses = cls(dict.fromkeys(map(Address.parse, text.split(","))))
        if len(addresses) > _ADDRESSES_MAX:
            raise HarvesterError(f"{len(addresses)} addresses are too many; give at most {_ADDRESSES_MAX}")
        return addresses

    def __str__(self) -> str:
        return ",".join(map(str, self))
