"""The plans for installing and uninstalling. All that can be checked is checked before the first step."""

import contextlib
import os
import sys
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

from harvester import settings
from harvester.address import Address
from harvester.client import enrolment
from harvester.errors import HarvesterError
from harvester.member import MemberFolder
from harvester.model import Role
from harvester.settings import AgentSettings
from harvester.tokens import Token
from harvester.version import __version__
from harvester_agent.install import peer, program, state, steps
from harvester_agent.install.manager import DAEMONS, Daemon, Manager
from harvester_agent.install.steps import Step
from harvester_checkpoint import disk


class Wishes(NamedTuple):
    token: Token | None
    """An agent's."""
    coordinator: bool
    site_token: Token | None
    """For a coordinator that joins a pool."""
    peer: bool
    backup: Path | None
    flags: Mapping[str, object]
    """The daemons' own, and only those that were given."""


def daemons_for(manager: Manager, wishes: Wishes) -> list[Daemon]:
    """Those asked for, and those installed already, since they share the one program."""
    asked = {"agent": wishes.token or wishes.peer, "coordinator": wishes.coordinator}
    if not (daemons := [daemon for daemon in DAEMONS if asked[daemon] or manager.home(daemon).exists()]):
        raise HarvesterError(
            "nothing is installed here to upgrade; give an agent's TOKEN, --coordinator or --peer"
        )
    return daemons


def install(manager: Manager, wishes: Wishes) -> list[Step]:
    daemons, folder = daemons_for(manager, wishes), manager.layout.program
    flags = _share_out(wishes, daemons)
    site = settings.resolve(
        "coordinator", flags.get("coordinator", {}), manager.home("coordinator") / state.CONFIG
    )
    agent = _agents_settings(manager, flags.get("agent", {}))
    if "agent" in daemons:
        _check_system(agent)
        flags["agent"] |= _with_full_paths(flags["agent"], agent)

    def copy() -> None:
        manager.files.make_room_for(folder)
        program.build(folder, for_everyone=manager.for_everyone)

    is_new = not program.is_running_from(folder)
    plan = [Step(f"copy Harvester {__version__} to {program.draft_of(folder)}, and try it", copy)] * is_new
    plan += _join(manager, wishes.token, flags.get("agent", {})) + _restore(manager, wishes.backup)
    plan += _join_as_a_site(manager, wishes.site_token) + _pair(manager, wishes, site["listen"], flags)
    plan += (
        step for daemon in daemons if manager.for_everyone for step in manager.make_account(daemon, agent)
    )
    plan += _make_cache(manager, agent) if "agent" in daemons else ()
    plan += (step for daemon in reversed(daemons) for step in manager.stop(daemon))
    plan += [Step(f"move it to {folder}", partial(program.put_in_place, folder))] * is_new
    plan += manager.offer_commands()
    for daemon in daemons:
        plan += _settle(MemberFolder(manager.home(daemon)), daemon, flags[daemon]) + _start(
            manager, daemon, agent
        )
    return plan


def way_back(manager: Manager) -> list[Step]:
    """For if an install fails: what was installed starts again, with the settings that it had before."""
    plan: list[Step] = []
    with contextlib.suppress(HarvesterError):  # Settings that are already wrong are no way back.
        agent = _agents_settings(manager, {})
        for daemon in DAEMONS if manager.layout.program.exists() else ():
            if (file := manager.home(daemon) / state.CONFIG).exists():
                put_back = Step(f"put back {file}", partial(disk.write_atomically, file, file.read_bytes()))
                plan += (*manager.stop(daemon), put_back, *_start(manager, daemon, agent))
    return plan


def uninstall(manager: Manager, *, with_pool: bool, keep_state: bool) -> list[Step]:
    """A pool is deleted only when that is asked for. Otherwise its coordinator runs on."""
    pool_stays = manager.home("coordinator").exists() and not (with_pool or keep_state)
    daemons: list[Daemon] = ["agent"] if pool_stays else ["agent", "coordinator"]
    if pool_stays and not manager.home("agent").exists():
        raise HarvesterError("only a coordinator is installed; --coordinator deletes it, with its whole pool")
    if not any(map(os.path.lexists, (manager.layout.program, *map(manager.home, daemons)))):
        raise HarvesterError(
            f"nothing is installed here for {'everyone' if manager.for_everyone else 'this user'}"
        )
    plan = [step for daemon in daemons for step in (*manager.stop(daemon), *manager.withdraw(daemon))]
    if not keep_state:
        with contextlib.suppress(HarvesterError):
            if (cache := _agents_settings(manager, {}).cache_folder) and manager.files.has_made(cache):
                plan += steps.remove(cache)
        plan += steps.remove(*map(manager.home, daemons))
        plan += (
            step for daemon in daemons if manager.for_everyone for step in manager.remove_accounts(daemon)
        )
    return plan if pool_stays else plan + manager.remove_program()


def _agents_settings(manager: Manager, flags: Mapping[str, object]) -> AgentSettings:
    return AgentSettings(**settings.resolve("agent", flags, manager.home("agent") / state.CONFIG))


def _check_system(agent: AgentSettings) -> None:
    if sys.platform != "linux" and agent.isolation != "none":
        raise HarvesterError(
            "this system has no sandbox, so a guest can reach all that the agent's account can; "
            "add --isolation none to accept that"
        )
    if sys.platform == "win32" and (
        sys.version_info < (3, 11, 10) or (3, 12) <= sys.version_info < (3, 12, 4)
    ):
        raise HarvesterError("this Python cannot make a private folder on Windows; use 3.12.4 or later")


def _with_full_paths(flags: Mapping[str, object], agent: AgentSettings) -> dict[str, object]:
    """To the service, `~` would be another folder."""
    shares = tuple(agent.share or ()) if "share" in flags else ()
    if missing := [share.path for share in shares if not share.path.is_dir()]:
        raise HarvesterError(f"--share: there is no folder {missing[0]}")
    full = {"share": tuple(map(str, shares)), "cache_folder": str(agent.cache_folder)}
    return {key: value for key, value in full.items() if key in flags}


def _make_cache(manager: Manager, agent: AgentSettings) -> list[Step]:
    if not (cache := agent.cache_folder) or cache.exists():
        return []
    make = Step(f"make {cache}", partial(manager.files.make_room_for, cache / "locks"))
    return [make, *(manager.give(cache, "agent", agent) if manager.for_everyone else ())]


def _start(manager: Manager, daemon: Daemon, agent: AgentSettings) -> list[Step]:
    given = manager.give(manager.home(daemon), daemon, agent) if manager.for_everyone else []
    return given + manager.start(daemon, agent)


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
        is_for_the_site = wishes.coordinator and not (wishes.token or wishes.peer)
        for taker in [takers[0 if is_for_the_site else -1]] if key == "name" else takers:
            shares[taker][key] = value
    return shares


def _join(manager: Manager, token: Token | None, flags: Mapping[str, object]) -> list[Step]:
    if token is None:
        return []
    folder = MemberFolder(manager.home("agent"))
    if token.role is not Role.AGENT:
        raise HarvesterError(
            "that is a user's token, which needs only `harvester join`; a desktop takes an agent's"
        )
    _check_pool(folder, token, "`harvester uninstall`")

    def join() -> None:
        manager.files.make_room_for(folder.path)
        state.enrol(folder, token, str(flags["name"]) if "name" in flags else None)

    what = "keep this machine's key" if folder.has_joined else "make this machine's key"
    return [Step(f"{what} in {folder.path}, for the pool at {token.address}", join)]


def _check_pool(folder: MemberFolder, token: Token, way_out: str) -> None:
    if folder.has_joined and (present := folder.membership()).pool_key != token.pool_key:
        raise HarvesterError(
            f"this machine is in another pool, at {present.address}; {way_out} leaves that one"
        )


def _join_as_a_site(manager: Manager, token: Token | None) -> list[Step]:
    if token is None:
        return []
    _check_pool(
        folder := MemberFolder(manager.home("coordinator")), token, "`harvester uninstall --coordinator`"
    )

    def join() -> None:
        manager.files.make_room_for(folder.path)
        folder.save(enrolment.enrol(token))

    what = f"make the coordinator's key in {folder.path}, for the pool at {token.address}"
    return [] if folder.has_joined else [Step(what, join)]


def _pair(
    manager: Manager, wishes: Wishes, listen: Address | None, flags: dict[Daemon, dict[str, object]]
) -> list[Step]:
    site, agent = MemberFolder(manager.home("coordinator")), MemberFolder(manager.home("agent"))
    if wishes.peer:
        peer.check(site, agent, wishes.site_token)
    elif not (peer.are_paired(site, agent) and site.membership().agent_beside):
        return []
    address, name = peer.fixed(listen, site), flags["agent"].get("name")
    flags["coordinator"] |= {"listen": str(address)} if listen and listen != address else {}

    def pair() -> None:
        manager.files.make_room_for(agent.path)
        peer.pair(site, agent, wishes.site_token, str(name) if name else None, address)

    pool = "" if site.has_joined or wishes.site_token else "a new pool, and "
    plan = [] if agent.has_joined else [Step(f"make {pool}the agent's key in {agent.path}", pair)]
    return [*plan, Step(f"have the agent call {address.from_here}", partial(peer.point_at, agent, address))]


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
