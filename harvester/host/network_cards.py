"""Lists this machine's own network cards, which identify it even after its disk has been wiped."""

import contextlib
import sys
from pathlib import Path

_LOCALLY_ASSIGNED = 2
_ON_EVERY_MACHINE = ("ac:de:48", "00:50:56:c0")
"""These prefixes are a Mac's link to its T2 chip, and VMware's adapters on a host."""


def addresses() -> frozenset[str]:
    """Returns the hardware addresses that the cards' makers gave them."""
    if sys.platform == "linux":
        real = (card.parent for card in Path("/sys/class/net").glob("*/device"))
        return frozenset(_read(card / "address") for card in real if _read(card / "addr_assign_type") == "0")
    import psutil

    every = (address for addresses in psutil.net_if_addrs().values() for address in addresses)
    cards = {each.address for each in every if each.family == psutil.AF_LINK and each.address.strip("0:-")}
    return frozenset(card for card in cards if _is_unique(card))


def _is_unique(card: str) -> bool:
    return not (
        int(card[:2], 16) & _LOCALLY_ASSIGNED or card.lower().replace("-", ":").startswith(_ON_EVERY_MACHINE)
    )


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text().strip()
    return ""
