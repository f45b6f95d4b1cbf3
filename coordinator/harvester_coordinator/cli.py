"""The commands that run on the coordinator's machine."""

from pathlib import Path

import click

from harvester.cli.options import daemon_options
from harvester.errors import HarvesterError
from harvester.formatting.units import count
from harvester.host import service
from harvester.host.terminal import notice
from harvester.membership.member import MemberFolder


@click.command()
@daemon_options("coordinator")
def coordinator(**flags: str | None) -> None:
    """Run a coordinator. The first start makes a pool, unless a coordinator's token was joined with."""
    from harvester.config.storage_location import StorageLocation
    from harvester_coordinator.config.reload import LiveConfig
    from harvester_coordinator.daemon import Daemon
    from harvester_coordinator.standby import Standby

    folder = MemberFolder.locate()
    live_config = LiveConfig(flags, folder.path / "config.toml")
    service.prepare_process()
    with folder.exclusively("coordinator"):
        settings = live_config.settings
        location = StorageLocation.remembered(folder.path).changed(settings.database, settings.data)
        daemon = (Standby if location.database else Daemon)(folder, location, live_config)
        service.on_stop(daemon.stop)
        service.on_hangup(daemon.reload_soon)
        daemon.run()


@click.command()
@click.argument("target", type=Path, metavar="DIR")
def backup(target: Path) -> None:
    """Copy this machine's coordinator, running or not, into a new folder."""
    from harvester_coordinator.storage.backup import back_up

    jobs = back_up(MemberFolder.for_commands(as_admin=True), target)
    notice(f"{target} now holds the pool, with {count(jobs, 'job')} and its keys; keep it private")


@click.command("move-storage")
@click.option("--database", metavar="URL", help="An empty database: postgresql://USER@HOST/DATABASE.")
@click.option("--data", metavar="DIR", help="An empty folder for jobs' files and output.")
def move_storage(**flags: str | None) -> None:
    """Move this machine's stopped coordinator to PostgreSQL, or its files to another folder.

    What is not given here is taken from config.toml. If the move is interrupted, run it again.
    """
    from harvester.config import settings
    from harvester.config.storage_location import StorageLocation
    from harvester_coordinator.storage import move

    folder = MemberFolder.for_commands(as_admin=True)
    if not (folder.has_joined and folder.membership().has_own_coordinator):
        raise HarvesterError(
            f"{folder.path} holds no coordinator; run this on its machine, as its account or as root"
        )
    chosen = settings.resolve("coordinator", flags, folder.path / "config.toml")
    if not (chosen["database"] or chosen["data"]):
        raise click.UsageError("say where to, with --database URL, --data DIR or both")
    target = StorageLocation.remembered(folder.path).changed(chosen["database"], chosen["data"])
    move.act_as_the_owner(target)
    move.move_storage(folder, target)
    notice(f"the site's records are in {target.database or 'SQLite'}, and its files in {target.files}")
    if target.database and not chosen["backup_every"]:
        notice("with PostgreSQL, the coordinator makes scheduled backups only if backup-every is set")
    if (old_copy := target.own_folder / move.OLD_COPY).exists():
        notice(f"once the coordinator has started there, you may delete {old_copy}")
