"""Plans the systemd units and the pinned keys by which a desktop allows upgrades."""

import time
from pathlib import Path

import msgspec

from harvester.errors import HarvesterError
from harvester.host.paths import InstallPaths, python_in
from harvester_agent.install import units
from harvester_agent.install.steps import Files, Step, call, remove, run
from harvester_agent.upgrade.folder import REQUEST, Outcome, Permission, UpgradeFolder

MODULE = "harvester_agent.install.updater"
_SCRIPT = (
    f'if [ -e "$1" ]; then exec "$2" -I -m {MODULE} recover "$3"; fi; '
    f'if [ -e "$4" ] || [ -e "$5" ]; then exec "$6" -I -m {MODULE} prepare "$3"; fi'
)
"""At a boot with no upgrade under way, this starts no Python."""


class UpdaterUnits:
    """A path unit starts the updater when the agent leaves a request. A boot starts it too, to recover."""

    def __init__(
        self, layout: InstallPaths, files: Files, agents_unit: Path, *, for_everyone: bool, is_live: bool
    ) -> None:
        """`is_live` says whether systemd is running, and can be told of the changes."""
        self._layout = layout
        self._folder = UpgradeFolder(layout.program)
        self._files = files
        self._agents_unit = agents_unit
        self._service = agents_unit.with_name(agents_unit.name.replace("agent", "upgrade"))
        self._trigger = self._service.with_suffix(".path")
        self._for_everyone = for_everyone
        self._is_live = is_live
        self._systemctl = ("systemctl", "--system" if for_everyone else "--user")

    def check_is_idle(self) -> None:
        is_busy = self._is_live and self._folder.work.exists()
        if is_busy and call(*self._systemctl, "is-active", self._service.name, may_fail=True):
            raise HarvesterError(
                "an upgrade is under way here; wait for it, or end it with "
                f"`{' '.join(self._systemctl)} stop {self._service.name}` and install from a kit"
            )

    def update(self, keys: tuple[bytes, ...] | None, *, has_new_program: bool) -> list[Step]:
        """Plans what is missing. With None, the keys that are pinned already stay, if there are any."""
        folder = self._folder
        is_allowed = folder.permission_file.exists()
        if keys is None:
            keys = folder.permission().keys if is_allowed else ()
        if not keys:
            return self.withdraw()
        plan: list[Step] = []
        if has_new_program or not is_allowed or folder.work.exists():
            # A release that is on offer now must not replace a program that has just been put here by hand.
            plan += remove(folder.work)
            plan.append(self._files.write(folder.outcome_file, _as_json(Outcome(time.time()))))
        homes = str(self._layout.agent), str(self._layout.coordinator)
        permission = Permission(keys, *homes, self._agents_unit.name, self._for_everyone)
        plan += self._files.update(folder.permission_file, _as_json(permission))
        for unit, text in ((self._service, self._service_text()), (self._trigger, self._trigger_text())):
            plan += self._files.update(unit, text) + self._files.link(self._enabling_link(unit), unit)
        if plan and self._is_live:
            plan += (
                run(*self._systemctl, "daemon-reload"),
                run(*self._systemctl, "start", self._trigger.name),
            )
        return plan

    def withdraw(self) -> list[Step]:
        both = (self._trigger, self._service)
        plan = remove(*map(self._enabling_link, both), *both, self._folder.path)
        if not (plan and self._is_live):
            return plan
        stop = run(*self._systemctl, "stop", *(unit.name for unit in both), may_fail=True)
        return [stop, *plan, run(*self._systemctl, "daemon-reload")]

    def _service_text(self) -> str:
        folder = self._folder
        arguments = (
            folder.fallback,
            python_in(folder.fallback),
            folder.program,
            folder.work,
            self._layout.agent / REQUEST,
            python_in(folder.program),
        )
        command = ["/bin/sh", "-c", _SCRIPT, "sh", *map(str, arguments)]
        return units.updater(command, for_everyone=self._for_everyone)

    def _trigger_text(self) -> str:
        return units.updater_trigger(self._layout.agent / REQUEST, for_everyone=self._for_everyone)

    def _enabling_link(self, unit: Path) -> Path:
        return units.enabling_link(unit, for_everyone=self._for_everyone)


def _as_json(record: Permission | Outcome) -> str:
    return msgspec.json.encode(record).decode()
