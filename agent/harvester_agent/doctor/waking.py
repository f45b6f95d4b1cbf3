"""Checks that a machine which the pool may wake could be woken."""

import contextlib
from pathlib import Path

from harvester.host import wake_on_lan
from harvester.model.views import Finding


def check(*, is_wakeable: bool, is_known_to_refuse: bool) -> list[Finding]:
    """The cards are checked whatever the owner's rules say, so that the admin learns nothing of those."""
    if not is_wakeable:
        return []
    findings = _check_cards()
    if is_known_to_refuse:
        detail = "the pool does not wake this machine, as keep-awake is off or it is on battery"
        findings.append(Finding("waking", True, detail))
    return findings


def _check_cards() -> list[Finding]:
    cards = {name: interface.mac for interface, name in wake_on_lan.wired_interfaces().items()}
    if not cards:
        detail = "the pool cannot wake this machine, as it has no wired interface with an IPv4 address"
        return [Finding("waking", True, detail, is_warning=True)]
    return [_check_card(name, mac) for name, mac in cards.items()]


def _check_card(name: str, mac: str) -> Finding:
    """Reads what the card's driver has told the kernel, since only root may ask the card itself."""
    setting = ""
    with contextlib.suppress(OSError):
        setting = Path(wake_on_lan.DEVICES, name, "device/power/wakeup").read_text().strip()
    if setting == "enabled":
        return Finding("waking", True, f"{name} ({mac}) is set to wake this machine")
    if setting == "disabled":
        cure = (
            f"run `ethtool -s {name} wol g` as root, make that last in the network's settings, "
            "and allow Wake-on-LAN in the firmware"
        )
        return Finding("waking", False, f"{name} ({mac}) is not set to wake this machine", cure)
    detail = f"the system does not say whether {name} ({mac}) is set to wake this machine"
    return Finding("waking", True, detail, is_warning=True)
