"""Defines `harvester web`."""

from importlib.util import find_spec
from pathlib import Path

import click

from harvester.cli.options import Parsed
from harvester.errors import HarvesterError
from harvester.membership.member import MemberFolder
from harvester.protocol.address import Address

_EXTRA_MODULES = ("litestar", "prometheus_client", "uvicorn")
_EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


def _address(text: str) -> Address:
    if not text.rpartition(":")[2].strip().isdigit() or ":" not in text:
        raise HarvesterError(f"{text!r} is not HOST:PORT; write it like 127.0.0.1:8080")
    return Address.parse(text)


@click.command()
@click.option(
    "--listen",
    type=Parsed("host:port", _address),
    default="127.0.0.1:0",
    help="Listen here. Any address but loopback needs --cert. Default: a free port of 127.0.0.1.",
)
@click.option("--cert", type=_EXISTING_FILE, help="Serve HTTPS with this PEM certificate chain.")
@click.option("--key", type=_EXISTING_FILE, help="The certificate's key, unless it is in the same file.")
@click.option(
    "--hostname",
    "hostnames",
    type=Parsed("name", lambda text: Address.parse(text).host),
    multiple=True,
    help="Answer to this name too. Default: loopback, and the address of --listen.",
)
@click.option(
    "--token-file",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Keep the token in this file, so that it outlasts a restart. Default: a new token at each start.",
)
def web(
    listen: Address, cert: Path | None, key: Path | None, hostnames: tuple[str, ...], token_file: Path | None
) -> None:
    """Serve the pool's web page, REST API and metrics, and print the page's address."""
    if key and not cert:
        raise click.UsageError("--key needs --cert")
    if missing := [name for name in _EXTRA_MODULES if not find_spec(name)]:
        raise HarvesterError(
            f"`harvester web` needs the web extra, and {missing[0]} is not installed; "
            "run `pip install '.[web]'` in Harvester's checkout"
        )
    from harvester.web import server, tokens

    server.serve(
        MemberFolder.for_commands(),
        listen,
        server.Certificate(cert, key) if cert else None,
        hostnames,
        tokens.kept_in(token_file) if token_file else tokens.new(),
    )
