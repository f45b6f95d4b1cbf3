"""Plans installing and uninstalling. All that can be checked is checked before the first step."""

import contextlib
import os
import sys
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

from harvester.config import settings
from harvester.config.agent import AgentSettings
from harvester.errors import HarvesterError
from harvester.membership import enrolment
from harvester.membership.member import MemberFolder
from harvester.membership.tokens import Token
from harvester.model import Role
from harvester.protocol.address import Address
from harvester.version import __version__
from harvester_agent.install import applied, peer, program, state, steps
from harvester_agent.install.service_manager import DAEMONS, Daemon, ServiceManager
from harvester_agent.install.site_storage import SiteStorage
from harvester_agent.install.steps import Step
from harvester_checkpoint.store import disk


class InstallOptions(NamedTuple):
    """What the user has asked `harvester install` for."""

    token: Token | None
    """This is an agent's token."""
    coordinator: bool
    site_token: Token | None
    """This is the token of a coordinator that joins a pool."""
    peer: bool
    backup: Path | None
    flags: Mapping[str, object]
    """These are the daemons' settings that were given as flags."""
    release_keys: tuple[bytes, ...] | None = None
    """The agent is to take releases that are signed with these. None leaves that as it is."""


def daemons_for(manager: ServiceManager, options: InstallOptions) -> list[Daemon]:
    """Returns the daemons that were asked for, and those installed already, since they share one program."""
    asked = {"agent": options.token or options.peer, "coordinator": options.coordinator}
    if not (daemons := [daemon for daemon in DAEMONS if asked[daemon] or manager.home(daemon).exists()]):
        raise HarvesterError(
            "nothing is installed here to upgrade; give an agent's TOKEN, --coordinator or --peer"
        )
    return daemons


class Installation:
    """The plan for one `harvester install`. It holds only the steps that would change something.

    It has two parts, because whether bubblewrap works is known only once the first has been carried out.
    `preparation` disturbs no running daemon. `activation` restarts those for which something has changed.
    """

    def __init__(self, manager: ServiceManager, options: InstallOptions) -> None:
        self._manager = manager
        self.daemons = daemons_for(manager, options)
        self.restarted: list[Daemon] = []
        """The latest `activation` restarts these."""
        self.lacks_bubblewrap = False
        """The latest `activation` found that bubblewrap fails, and chose the account level."""
        self._flags = flags = _divide_flags(options, self.daemons)
        site = settings.resolve(
            "coordinator", flags.get("coordinator", {}), manager.home("coordinator") / state.CONFIG
        )
        self._agent = _agents_settings(manager, flags.get("agent", {}))
        if "agent" in self.daemons:
            _check_system(self._agent)
            flags["agent"] |= _with_full_paths(flags["agent"], self._agent)

        self._storage = SiteStorage(manager, flags.get("coordinator", {}), options.backup)
        if "coordinator" in self.daemons:
            flags["coordinator"] |= self._storage.full_paths

        if options.release_keys and "coordinator" in self.daemons:
            raise HarvesterError(
                "--allow-upgrades is for a machine with only an agent, because a coordinator cannot go back; "
                "upgrade this one with `harvester install`"
            )
        self._copy = _copy_program(manager)
        self._upgrades = manager.set_up_upgrades(options.release_keys, has_new_program=bool(self._copy))
        joining = _join(manager, options.token, flags.get("agent", {}))
        founding = _restore(manager, options.backup) + _join_as_a_site(manager, options.site_token)
        pairing = _pair(manager, options, site["listen"], flags)
        self._has_new_keys = {"agent": bool(joining or pairing), "coordinator": bool(founding or pairing)}
        self._renaming = _rename(manager, flags.get("agent", {}).get("name"))
        self._sandboxing = manager.prepare_sandbox() if "agent" in self.daemons else []
        keys = joining or _keep_token(manager, options.token)
        self.preparation = self._copy + keys + founding + pairing + self._sandboxing

    def activation(self, *, is_prepared: bool) -> list[Step]:
        """Plans the second part.

        Before the preparation has been carried out, as in a dry run, it is a forecast.
        """
        manager = self._manager
        agent = self._agent
        has_agent = "agent" in self.daemons
        if has_agent:
            agent = manager.choose_isolation(agent, is_prepared=is_prepared or not self._sandboxing)
        self.lacks_bubblewrap = agent.isolation != self._agent.isolation
        changes = {daemon: self._changes_to(daemon) for daemon in self.daemons}
        self.restarted = [each for each in self.daemons if changes[each] or self._is_outdated(each, agent)]

        plan: list[Step] = []
        planned = {step.what for step in self._sandboxing}  # It may make the agent's account too.
        for daemon in self.daemons if manager.for_everyone else ():
            plan += (step for step in manager.make_account(daemon, agent) if step.what not in planned)
        plan += _make_cache(manager, agent) if has_agent else ()
        plan += self._storage.make_folders(agent) if "coordinator" in self.restarted else ()
        for daemon in reversed(self.restarted):
            plan += manager.stop(daemon)
        if self._copy:
            folder = manager.layout.program
            plan.append(Step(f"move it to {folder}", partial(program.put_in_place, folder)))
        plan += manager.offer_commands()
        plan += manager.update_desktop_files() if has_agent else ()
        for daemon in self.restarted:
            plan += changes[daemon] + _start(manager, daemon, agent)
        return plan

    def _changes_to(self, daemon: Daemon) -> list[Step]:
        folder = MemberFolder(self._manager.home(daemon))
        if daemon == "coordinator":
            return _write_settings(folder, daemon, self._flags[daemon]) + self._storage.allow_folders()
        flags = {key: value for key, value in self._flags[daemon].items() if key != "name"}
        return _write_settings(folder, daemon, flags) + self._renaming + self._upgrades

    def _is_outdated(self, daemon: Daemon, agent: AgentSettings) -> bool:
        if self._copy or self._has_new_keys[daemon]:
            return True
        manager = self._manager
        return not (applied.is_current(manager, daemon, agent) and manager.is_started(daemon, agent))


def rollback(manager: ServiceManager) -> dict[Daemon, list[Step]]:
    """Plans the undoing of a failed install: each installed daemon starts again with today's settings."""
    plans = {}
    with contextlib.suppress(HarvesterError):  # Settings that are already wrong are not worth going back to.
        agent = _agents_settings(manager, {})
        for daemon in DAEMONS if manager.layout.program.exists() else ():
            if (file := manager.home(daemon) / state.CONFIG).exists():
                if daemon == "agent":
                    agent = manager.choose_isolation(agent, is_prepared=True)
                put_back = Step(f"put back {file}", partial(disk.write_atomically, file, file.read_bytes()))
                folders = (
                    SiteStorage(manager, {}).allow_folders(again=True) if daemon == "coordinator" else []
                )
                plans[daemon] = [*manager.stop(daemon), put_back, *folders, *_start(manager, daemon, agent)]
    return plans


def uninstall(manager: ServiceManager, *, with_pool: bool, keep_state: bool) -> list[Step]:
    """Plans an uninstall. A pool is deleted only on request, and otherwise its coordinator runs on."""
    pool_stays = manager.home("coordinator").exists() and not (with_pool or keep_state)
    daemons: list[Daemon] = ["agent"] if pool_stays else ["agent", "coordinator"]
    if pool_stays and not manager.home("agent").exists():
        raise HarvesterError("only a coordinator is installed; --coordinator deletes it, with its whole pool")
    if not any(map(os.path.lexists, (manager.layout.program, *map(manager.home, daemons)))):
        raise HarvesterError(
            f"nothing is installed here for {'everyone' if manager.for_everyone else 'this user'}"
        )
    plan = manager.remove_upgrades()  # An updater that is at work would start the agent again.
    plan += (step for daemon in daemons for step in (*manager.stop(daemon), *manager.withdraw(daemon)))
    if not keep_state:
        with contextlib.suppress(HarvesterError):
            if (cache := _agents_settings(manager, {}).cache_folder) and manager.files.has_made(cache):
                plan += steps.remove(cache)
        plan += steps.remove(*map(manager.home, daemons))
        plan += (
            step for daemon in daemons if manager.for_everyone for step in manager.remove_accounts(daemon)
        )
    return plan if pool_stays else plan + manager.remove_program()


def _agents_settings(manager: ServiceManager, flags: Mapping[str, object]) -> AgentSettings:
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
    """Gives the folders in these flags full paths, since `~` would be another folder to the service."""
    shares = tuple(agent.share or ()) if "share" in flags else ()
    if missing := [share.path for share in shares if not share.path.is_dir()]:
        raise HarvesterError(f"--share: there is no folder {missing[0]}")
    full = {"share": tuple(map(str, shares)), "cache_folder": str(agent.cache_folder)}
    return {key: value for key, value in full.items() if key in flags}


def _make_cache(manager: ServiceManager, agent: AgentSettings) -> list[Step]:
    if not (cache := agent.cache_folder) or cache.exists():
        return []
    make = Step(f"make {cache}", partial(manager.files.make_room_for, cache / "locks"))
    return [make, *(manager.give(cache, "agent", agent) if manager.for_everyone else ())]


def _copy_program(manager: ServiceManager) -> list[Step]:
    folder = manager.layout.program
    if program.is_installed_at(folder):
        return []

    def copy() -> None:
        manager.files.make_room_for(folder)
        program.build(folder, for_everyone=manager.for_everyone)

    return [Step(f"copy Harvester {__version__} to {program.staging_folder(folder)}, and try it", copy)]


def _start(manager: ServiceManager, daemon: Daemon, agent: AgentSettings) -> list[Step]:
    plan = []
    if manager.for_everyone:
        plan += manager.give(manager.home(daemon), daemon, agent)
        # The agent's account changes with its level of isolation.
        if daemon == "agent" and agent.cache_folder and manager.files.has_made(agent.cache_folder):
            plan += manager.give(agent.cache_folder, daemon, agent) if agent.cache_folder.exists() else ()
    return [*plan, *manager.start(daemon, agent), applied.record(manager, daemon, agent)]


def _divide_flags(options: InstallOptions, daemons: list[Daemon]) -> dict[Daemon, dict[str, object]]:
    """Divides the flags among the daemons.

    `--name` is the agent's, unless only a coordinator is asked for.
    """
    shares: dict[Daemon, dict[str, object]] = {daemon: {} for daemon in daemons}
    for key, value in options.flags.items():
        name = key.replace("_", "-")
        takers = [
            daemon for daemon in daemons if any(each.name == name for each in settings.SETTINGS[daemon])
        ]
        if not takers:
            raise HarvesterError(f"--{name} is a setting of a daemon that is not installed here")
        is_for_the_site = options.coordinator and not (options.token or options.peer)
        for taker in [takers[0 if is_for_the_site else -1]] if key == "name" else takers:
            shares[taker][key] = value
    return shares


def _join(manager: ServiceManager, token: Token | None, flags: Mapping[str, object]) -> list[Step]:
    if token is None:
        return []
    folder = MemberFolder(manager.home("agent"))
    if token.role is not Role.AGENT:
        raise HarvesterError(
            "that is a user's token, which needs only `harvester join`; a desktop takes an agent's"
        )
    _check_pool(folder, token, "`harvester uninstall`")
    if state.has_working_key(folder, token):
        return []

    def join() -> None:
        manager.files.make_room_for(folder.path)
        state.enrol(folder, token, str(flags["name"]) if "name" in flags else None)

    what = "renew this machine's key or address" if folder.has_joined else "make this machine's key"
    return [Step(f"{what} in {folder.path}, for the pool at {token.addresses}", join)]


def _keep_token(manager: ServiceManager, token: Token | None) -> list[Step]:
    folder = MemberFolder(manager.home("agent"))
    if token is None or state.has_kept(folder, token):
        return []
    return [Step(f"keep the new token in {folder.path}", partial(state.keep_token, folder, token))]


def _check_pool(folder: MemberFolder, token: Token, way_out: str) -> None:
    if folder.has_joined and (present := folder.membership()).pool_key != token.pool_key:
        raise HarvesterError(
            f"this machine is in another pool, at {present.address}; {way_out} leaves that one"
        )


def _join_as_a_site(manager: ServiceManager, token: Token | None) -> list[Step]:
    if token is None:
        return []
    _check_pool(
        folder := MemberFolder(manager.home("coordinator")), token, "`harvester uninstall --coordinator`"
    )

    def join() -> None:
        manager.files.make_room_for(folder.path)
        folder.save(enrolment.enrol(token))

    what = f"make the coordinator's key in {folder.path}, for the pool at {token.addresses}"
    return [] if folder.has_joined else [Step(what, join)]


def _pair(
    manager: ServiceManager,
    options: InstallOptions,
    listen: Address | None,
    flags: dict[Daemon, dict[str, object]],
) -> list[Step]:
    site = MemberFolder(manager.home("coordinator"))
    agent = MemberFolder(manager.home("agent"))
    if options.peer:
        peer.check(site, agent, options.site_token)
    elif not (peer.are_paired(site, agent) and site.membership().agent_beside):
        return []
    address = peer.fixed(listen, site)
    name = flags["agent"].get("name")
    flags["coordinator"] |= {"listen": str(address)} if listen and listen != address else {}

    def pair() -> None:
        manager.files.make_room_for(agent.path)
        peer.pair(site, agent, options.site_token, str(name) if name else None, address)

    pool = "" if site.has_joined or options.site_token else "a new pool, and "
    plan = [] if agent.has_joined else [Step(f"make {pool}the agent's key in {agent.path}", pair)]
    if agent.has_joined and agent.membership().address == str(address.from_here):
        return []
    return [*plan, Step(f"have the agent call {address.from_here}", partial(peer.point_at, agent, address))]


def _restore(manager: ServiceManager, backup: Path | None) -> list[Step]:
    if backup is None:
        return []
    state.check_backup(backup)
    if (home := manager.home("coordinator")).exists():
        raise HarvesterError(f"{home} holds a pool already; stop its coordinator and move that folder aside")
    return [Step(f"copy {backup} to {home}", partial(state.restore, MemberFolder(home), backup))]


def _write_settings(folder: MemberFolder, daemon: Daemon, flags: Mapping[str, object]) -> list[Step]:
    if state.has_settings(folder, daemon, flags):
        return []
    file = folder.path / state.CONFIG
    keys = ", ".join(key.replace("_", "-") for key in flags)
    what = f"set {keys} in {file}" if keys else f"make {file}"
    return [Step(what, partial(state.write_settings, folder, daemon, flags))]


def _rename(manager: ServiceManager, name: object) -> list[Step]:
    folder = MemberFolder(manager.home("agent"))
    if not name or not folder.has_joined or folder.membership().name == name:
        return []
    return [Step(f"call this machine {name}", partial(state.rename, folder, str(name)))]
