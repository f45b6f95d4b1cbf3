"""Lists this machine's wired interfaces, and broadcasts Wake-on-LAN's magic packet from them."""

import logging
import os
import re
import socket
from ipaddress import IPv4Network

import psutil

from harvester.model.power import WiredInterface

DEVICES = "/sys/class/net"
PORT = 9
_MAC = re.compile(r"(?!00(:00){5})[0-9a-f]{2}(:[0-9a-f]{2}){5}")
_NOT_A_CABLE = re.compile(r"wl|wi-?fi|wireless|bluetooth|docker|virbr|br-|lxcbr|vmnet|vbox", re.IGNORECASE)
"""These are the usual names of radios, and of bridges that lead only to this machine's own containers."""

_log = logging.getLogger(__name__)


def wired_interfaces() -> dict[WiredInterface, str]:
    """Returns each wired interface that has an IPv4 subnet, with its name."""
    found = {}
    for name, addresses in psutil.net_if_addrs().items():
        links = (each.address for each in addresses if each.family == psutil.AF_LINK)
        mac = next(links, "").lower().replace("-", ":")
        if not _MAC.fullmatch(mac) or _NOT_A_CABLE.match(name) or os.path.isdir(f"{DEVICES}/{name}/wireless"):
            continue
        for each in addresses:
            if each.family == socket.AF_INET and each.netmask:
                network = IPv4Network(f"0.0.0.0/{each.netmask}")
                if network.prefixlen and network.num_addresses > 2:
                    found[WiredInterface(mac, each.address, network.prefixlen)] = name
    return found


def wake(sleeper: WiredInterface) -> None:
    """Broadcasts the magic packet on each of this machine's own subnets that the sleeper is on.

    The sleeper's description only chooses among those, so it cannot aim a packet at any host or port.
    """
    packet = b"\xff" * 6 + bytes.fromhex(sleeper.mac.replace(":", "")) * 16
    for own in filter(sleeper.is_on_the_subnet_of, wired_interfaces()):
        broadcast_address = str(own.subnet.broadcast_address)
        try:
            with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as sender:
                sender.setblocking(False)
                sender.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)
                sender.sendto(packet, (broadcast_address, PORT))
        except OSError as error:
            _log.warning("could not send a Wake-on-LAN packet to %s: %s", broadcast_address, error)
