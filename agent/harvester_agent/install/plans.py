"""The plans for installing and uninstalling. All that can be checked is checked before the first step."""

import os
import sys
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

from harvester import settings
from harvester.errors import HarvesterError
from harvester.member import MemberFolder
from harvester.model import Role
from harvester.tokens import Token
from harvester.version import __version__
from harvester_agent.install import program, state, steps
from harvester_agent.install.manager import DAEMONS, Daemon, Manager
from harvester_agent.install.steps import Step


class Wishes(NamedTuple):
    token: Token | None
    coordinator: bool
    backup: Path | None
    flags: Mapping[str, object]
    """The daemons' own, and only those that were given."""


def daemons_for(manager: Manager, wishes: Wishes) -> list[Daemon]:
    """Those asked for, and those installed already, since they share the one program."""
    asked = {"agent": wishes.token, "coordinator": wishes.coordinator}
    if not (daemons := [daemon for daemon in DAEMONS if asked[daemon] or manager.home(daemon).exists()]):
        raise HarvesterError("nothing is installed here to upgrade; give an agent's TOKEN, or --coordinator")
    return daemons


def install(manager: Manager, wishes: Wishes) -> list[Step]:
    daemons, folder = daemons_for(manager, wishes), manager.layout.program
    flags = _share_out(wishes, daemons)
    for daemon in daemons:
        settings.resolve(daemon, flags[daemon], manager.home(daemon) / state.CONFIG)
    agent = settings.AgentSettings(
        **settings.resolve("agent", flags.get("agent", {}), manager.home("agent") / state.CONFIG)
    )
    if "agent" in daemons and sys.platform != "linux" and agent.isolation != "none":
        raise HarvesterError(
            "this system has no sandbox, so a guest can reach all that the agent's account can; "
            "add --isolation none to accept that"
        )

    def copy() -> None:
        manager.files.make_room_for(folder)
        program.build(folder, for_everyone=manager.for_everyone)

    is_new = not program.is_running_from(folder)
    plan = [Step(f"copy Harvester {__version__} to {program.draft_of(folder)}, and try it", copy)] * is_new
    plan += _join(manager, wishes.token, flags.get("agent", {})) + _restore(manager, wishes.backup)
    plan += (step for daemon in reversed(daemons) for step in manager.stop(daemon))
    plan += [Step(f"move it to {folder}", partial(program.put_in_place, folder))] * is_new
    plan += manager.offer_commands()
    for daemon in daemons:
        plan += _settle(MemberFolder(manager.home(daemon)), daemon, flags[daemon])
        plan += manager.give_account(daemon, agent) if manager.for_everyone else ()
        plan += manager.start(daemon, agent)
    return plan


def uninstall(manager: Manager, *, keep_state: bool) -> list[Step]:
    homes = list(map(manager.home, DAEMONS))
    if not any(map(os.path.lexists, (manager.layout.program, *homes))):
        raise HarvesterError(
            f"nothing is installed here {'for everyone' if manager.for_everyone else 'for this user'}"
        )
    plan = [step for daemon in reversed(DAEMONS) for step in manager.stop(daemon)] + manager.withdraw()
    if not keep_state:
        plan += steps.remove(*homes) + (manager.remove_accounts() if manager.for_everyone else [])
    return plan + manager.remove_program()


def _share_out(wishes: Wishes, daemons: list[Daemon]) -> dict[Daemon, dict[str, object]]:
    """Both daemons have a `--name`. It is the agent's, unless only a coordinator is asked for."""
    shares: dict[Daemon, dict[str, object]] = {daemon: {} for daemon in daemons}
    for key, value in wishes.flags.items():
        name = key.replace("_", "-")
        takers = [
            daemon for daemon in daemons if any(each.name == name for each in settings.SETTINGS[daemon])
        ]
        if not takers:
            raise HarvesterError(f"--{name} is a setting of a daemon that is not installed here")
        shares[takers[0 if wishes.coordinator and not wishes.token else -1]][key] = value
    return shares


def _join(manager: Manager, token: Token | None, flags: Mapping[str, object]) -> list[Step]:
    if token is None:
        return []
    folder = MemberFolder(manager.home("agent"))
    if token.role is not Role.AGENT:
        raise HarvesterError(
            "that is a user's token, which needs only `harvester join`; a desktop takes an agent's"
        )
    if folder.has_joined and (present := folder.membership()).pool_key != token.pool_key:
        raise HarvesterError(
            f"this machine is in another pool, at {present.address}; `harvester uninstall` leaves that one"
        )

    def join() -> None:
        manager.files.make_room_for(folder.path)
        state.enrol(folder, token, str(flags["name"]) if "name" in flags else None)

    what = "keep this machine's key" if folder.has_joined else "make this machine's key"
    return [Step(f"{what} in {folder.path}, for the pool at {token.address}", join)]


def _restore(manager: Manager, backup: Path | None) -> list[Step]:
    if backup is None:
        return []
    state.check_backup(backup)
    if (home := manager.home("coordinator")).exists():
        raise HarvesterError(f"{home} holds a pool already; stop its coordinator and move that folder aside")
    return [Step(f"copy {backup} to {home}", partial(state.restore, MemberFolder(home), backup))]


def _settle(folder: MemberFolder, daemon: Daemon, flags: dict[str, object]) -> list[Step]:
    written = {key: value for key, value in flags.items() if (daemon, key) != ("agent", "name")}
    keys = ", ".join(key.replace("_", "-") for key in written)
    what = (
        f"set {keys} in {folder.path / state.CONFIG}"
        if keys
        else f"keep the settings in {folder.path / state.CONFIG}"
    )
    plan = [Step(what, partial(state.write_settings, folder, daemon, written))]
    if written != flags and folder.has_joined:
        plan.append(
            Step(f"call this machine {flags['name']}", partial(state.rename, folder, str(flags["name"])))
        )
    return plan
