"""Opens the listening socket, and runs the application on uvicorn."""

import ipaddress
import logging
import socket
import ssl
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import uvicorn

from harvester.errors import HarvesterError
from harvester.host.terminal import notice, print_line
from harvester.membership.member import MemberFolder
from harvester.model import Role
from harvester.protocol.address import EVERY_INTERFACE, Address
from harvester.web.app import create_app
from harvester.web.pool import Pool

_LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1")
_SHUTDOWN_S = 1


class Certificate(NamedTuple):
    chain: Path
    key: Path | None


def serve(
    folder: MemberFolder, address: Address, tls: Certificate | None, hostnames: Sequence[str], token: str
) -> None:
    """Prints the page's address, and serves until a signal ends the process."""
    pool = Pool(folder)
    if pool.member.role is Role.AGENT:
        raise HarvesterError("an agent's key cannot see jobs; run `harvester web` as a user or as the admin")
    own_name = socket.gethostname() if address.host in EVERY_INTERFACE else address.host
    names = [name.lower() for name in (*hostnames, own_name, *_LOOPBACK_NAMES)]
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(message)s")
    config = uvicorn.Config(
        create_app(pool, token, names),
        ssl_certfile=tls.chain if tls else None,
        ssl_keyfile=tls.key if tls else None,
        access_log=False,  # The page's address holds the token.
        log_config=None,
        proxy_headers=False,
        server_header=False,
        ws="none",
        timeout_graceful_shutdown=_SHUTDOWN_S,
    )
    try:
        config.load()
    except ssl.SSLError as error:
        raise HarvesterError(
            f"--cert and --key are not a PEM certificate and its own key ({error.reason or error})"
        ) from None
    with _listen(address, has_tls=tls is not None) as listener:
        shown = Address(names[0], listener.getsockname()[1])
        print_line(f"{'https' if tls else 'http'}://{shown}/?token={token}")
        notice(f"whoever has that address can act as {pool.member.name}; Ctrl-C stops the server")
        uvicorn.Server(config).run([listener])


def _listen(address: Address, *, has_tls: bool) -> socket.socket:
    try:
        family, _, _, _, resolved = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)[0]
        if not (has_tls or ipaddress.ip_address(resolved[0]).is_loopback):
            raise HarvesterError(
                f"{address.host} is not loopback, so the token would cross the network unprotected; "
                "give --cert and --key for TLS, or listen on 127.0.0.1 and use `ssh -L`"
            )
        listener = socket.create_server(resolved, family=family)
    except OSError as error:
        raise HarvesterError(
            f"cannot listen on {address}: {error.strerror}; choose another --listen"
        ) from None
    # Connections inherit this. Without it, each answer's body waits 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
