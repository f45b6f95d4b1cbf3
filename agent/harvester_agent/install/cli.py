"""Defines `harvester install` and `harvester uninstall`."""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import click

from harvester.cli.options import Parsed, daemon_options
from harvester.errors import HarvesterError
from harvester.formatting.text import decode_typed
from harvester.host import paths
from harvester.host.terminal import notice, print_line
from harvester.ipc import messages
from harvester.ipc.client import ask_agent
from harvester.membership import releases
from harvester.membership.connect import connect
from harvester.membership.member import MemberFolder
from harvester.membership.tokens import Token
from harvester.model import Role
from harvester.protocol.messages import AskTime, Time
from harvester.version import __version__
from harvester_agent.install import plans, program
from harvester_agent.install.service_manager import Daemon, ServiceManager
from harvester_agent.install.steps import Step
from harvester_agent.metrics import disk_space
from harvester_checkpoint.store import disk

_START_S = 30.0
_CONNECT_S = 8.0
_TOKEN_BYTES_MAX = 1 << 16

_user_option = click.option("--user", is_flag=True, help="For this account alone, without root.")
_dry_run_option = click.option("--dry-run", is_flag=True, help="Print the plan, and change nothing.")


@click.command()
@click.argument("token", nargs=-1, metavar="[TOKEN]")
@click.option(
    "--coordinator", is_flag=True, help="Install the pool's coordinator. Its first start makes the pool."
)
@click.option("--peer", is_flag=True, help="Install both: this desktop is its own coordinator.")
@click.option("--from", "backup", type=Path, metavar="DIR", help="Install the coordinator from a backup.")
@click.option(
    "--allow-upgrades",
    "release_keys",
    type=Parsed("key", releases.parse_key),
    multiple=True,
    help="Take releases signed with this key, which `harvester upgrade key` prints. May be repeated.",
)
@click.option("--no-upgrades", is_flag=True, help="Take no more releases.")
@_user_option
@_dry_run_option
@daemon_options("agent", "coordinator", without=("socket",))
def install(
    token: tuple[str, ...],
    coordinator: bool,
    peer: bool,
    backup: Path | None,
    release_keys: tuple[bytes, ...],
    no_upgrades: bool,
    user: bool,
    dry_run: bool,
    **flags: object,
) -> None:
    """Install an agent, given a token, or a coordinator. Run it from a newer copy to upgrade.

    A coordinator founds a new pool, unless it is given a coordinator's token. With - for TOKEN, it is read
    from stdin, where `ps` does not show it.

    The other options are the daemons' settings, and go into their config.toml.
    """
    given = {key: value for key, value in flags.items() if value not in (None, ())}
    if release_keys and no_upgrades:
        raise click.UsageError("give either --allow-upgrades or --no-upgrades")
    options = _options(_read_token(token), coordinator, peer, backup, given)
    if release_keys or no_upgrades:
        options = options._replace(release_keys=release_keys)
    manager = _manager(user, dry_run)
    installation = plans.Installation(manager, options)
    forecast = installation.preparation + installation.activation(is_prepared=False)
    for daemon in filter(manager.is_turned_off, installation.daemons):
        notice(f"the {daemon} was turned off by hand, and stays off")
    if not forecast:
        notice(f"Harvester {__version__} is installed with these settings already; nothing was changed")
        return
    if dry_run:
        _show(forecast)
        return
    is_first = not manager.layout.program.exists()
    rollback = plans.rollback(manager)
    begun: list[Step] = []
    try:
        _carry_out(installation.preparation, [])
        _carry_out(installation.activation(is_prepared=True), begun)
        started = (daemon for daemon in installation.restarted if not manager.is_turned_off(daemon))
        news = [_await_start(manager, daemon) for daemon in started]
    except (HarvesterError, OSError, KeyboardInterrupt):
        undoing = [step for daemon in installation.restarted for step in rollback.get(daemon, ())]
        if {step.what for step in begun} & {step.what for step in undoing}:
            notice("that failed, so the earlier settings are put back")
            _carry_out(undoing, [])
        raise
    finally:
        disk.remove(program.staging_folder(manager.layout.program))
        manager.files.remember()
        manager.files.remove_empty_folders()
    for line in news:
        notice(line)
    if installation.lacks_bubblewrap:
        notice(
            "bubblewrap is missing or blocked, so guests are isolated by an account of their own; "
            "once it works, `harvester install` switches to it"
        )
    if is_first and options.coordinator and not options.site_token:
        role, whom = ("coordinator", "one more peer") if peer else ("agent", "the desktops")
        notice(f"`harvester invite --role {role}`, run as you ran this, prints a token for {whom}")
    if options.token or peer:
        notice("the tray and the watcher start with each new login")
    notice(f"Harvester {__version__} is installed; its command is {program.command(manager.layout.program)}")


@click.command()
@click.option("--coordinator", is_flag=True, help="Delete the coordinator too, with its whole pool.")
@click.option("--keep-state", is_flag=True, help="Leave the keys, settings and data for a later install.")
@_user_option
@_dry_run_option
def uninstall(coordinator: bool, keep_state: bool, user: bool, dry_run: bool) -> None:
    """Remove all that `harvester install` made. Guests are saved and sent on first."""
    is_own = len(paths.installations()) > 1 and not (_is_root() and paths.for_everyone().program.exists())
    manager = _manager(user or is_own, dry_run)
    plan = plans.uninstall(manager, with_pool=coordinator, keep_state=keep_state)
    if dry_run:
        _show(plan)
        return
    _carry_out(plan, [])
    manager.files.remove_empty_folders()
    if keep_state:
        notice("removed, but for its state; `harvester install` takes that up again")
    elif coordinator:
        notice("removed")
    else:
        notice("the agent is removed; its pool lists it as lost until the admin runs `harvester revoke NAME`")
        if manager.home("coordinator").exists():
            notice("the coordinator runs on; --coordinator deletes it, with its whole pool")


def _read_token(words: tuple[str, ...]) -> Token | None:
    if words == ("-",):
        return Token.parse(decode_typed(sys.stdin.buffer.read(_TOKEN_BYTES_MAX)))
    return Token.parse("".join(words)) if words else None


def _options(
    token: Token | None, coordinator: bool, peer: bool, backup: Path | None, flags: dict[str, object]
) -> plans.InstallOptions:
    site_token = token if token and token.role is Role.COORDINATOR else None
    if peer and token and not site_token:
        raise HarvesterError(
            "--peer takes a token from `harvester invite --role coordinator`, or none for a new pool"
        )
    if backup and (peer or site_token):
        raise click.UsageError(
            "--from restores a coordinator as it was; give it neither --peer nor such a token"
        )
    has_coordinator = bool(coordinator or peer or backup or site_token)
    return plans.InstallOptions(
        None if site_token else token, has_coordinator, site_token, peer, backup, flags
    )


def _manager(user: bool, dry_run: bool) -> ServiceManager:
    layout = paths.for_everyone()
    shares_home = False
    if user:
        outside = paths.for_this_user(outside_home=True)
        shares_home = sys.platform != "win32" and (
            paths.is_this_users(outside.program.parent)
            or disk_space.is_on_the_network(paths.usual_member_folder())
        )
        layout = paths.for_this_user(outside_home=shares_home)
        if os.path.lexists(top := layout.program.parent) and not paths.is_this_users(top):
            raise HarvesterError(f"{top} belongs to another account; have it removed")
    elif not _is_root() and (not dry_run or layout.program.exists()):
        needed = "an administrator's prompt" if sys.platform == "win32" else "root"
        purpose = ", to read what is installed" if dry_run else ""
        raise HarvesterError(f"that takes {needed}{purpose}; --user does what it can without")
    if sys.platform == "win32":
        from harvester_agent.install.task_scheduler import WindowsTaskScheduler as Native
    elif sys.platform == "darwin":
        from harvester_agent.install.launchd import Launchd as Native
    else:
        from harvester_agent.install.systemd import Systemd as Native
    return Native(layout, for_everyone=not user, shares_home=shares_home)


def _is_root() -> bool:
    if sys.platform == "win32":
        import ctypes

        return bool(ctypes.windll.shell32.IsUserAnAdmin())
    return os.geteuid() == 0


def _show(plan: Sequence[Step]) -> None:
    for step in plan:
        print_line(step.what)
        for line in step.content.expandtabs(2).splitlines():
            print_line(f"    {line}")


def _carry_out(plan: Sequence[Step], begun: list[Step]) -> None:
    os.umask(0o022)
    for step in plan:
        notice(step.what)
        begun.append(step)
        step.do()


def _await_start(manager: ServiceManager, daemon: Daemon) -> str:
    if not manager.can_start_now:
        return f"the {daemon} starts with systemd, at the next {'boot' if manager.for_everyone else 'login'}"
    look: Callable[[ServiceManager], str] = _look_at_agent if daemon == "agent" else _look_at_coordinator
    deadline = time.monotonic() + _START_S
    while time.monotonic() < deadline:
        with contextlib.suppress(HarvesterError):
            return look(manager)
        time.sleep(0.2)
    raise HarvesterError(
        f"the {daemon} is installed, but has not started; {manager.where_is_the_log(daemon)} says why"
    )


def _look_at_agent(manager: ServiceManager) -> str:
    deadline = time.monotonic() + _CONNECT_S
    while True:
        view = ask_agent(messages.GetStatus(), messages.Status, manager.layout.socket).view
        if view.connected:
            return f"the agent runs: {view.name}: {view.state} ({view.reason})"
        if time.monotonic() > deadline:
            return f"the agent runs, but is NOT connected: {view.connection}; see `harvester doctor`"
        time.sleep(0.1)


def _look_at_coordinator(manager: ServiceManager) -> str:
    if not (member := MemberFolder(manager.home("coordinator")).membership()).has_own_coordinator:
        raise HarvesterError("it has not started")
    with connect(member.endpoint) as channel:
        channel.call(AskTime(), Time)
    return "the coordinator runs"
