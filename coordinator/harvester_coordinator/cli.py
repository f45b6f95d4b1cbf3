"""`harvester coordinator`."""

import click

from harvester import service, settings
from harvester.cli.options import daemon_options
from harvester.member import MemberFolder


@click.command()
@daemon_options("coordinator")
def coordinator(**flags: str | None) -> None:
    """Run the pool's coordinator. The first start makes the pool."""
    from harvester_coordinator.daemon import Daemon, Settings

    folder = MemberFolder.locate()
    chosen = Settings(**settings.resolve("coordinator", flags, folder.path / "config.toml"))
    service.prepare_process()
    with folder.exclusively("coordinator") as data:
        daemon = Daemon(folder, data, chosen)
        service.on_stop(daemon.stop)
        daemon.run()
