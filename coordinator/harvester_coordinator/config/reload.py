"""Holds a running coordinator's settings. Those of scheduling, notices, waking and modules reload."""

from collections.abc import Callable, Mapping
from dataclasses import fields
from pathlib import Path

from harvester.config import settings
from harvester.config.config_file import ConfigFile
from harvester.config.coordinator import NOTICES, SCHEDULING, WAKE, CoordinatorSettings
from harvester.errors import HarvesterError, RequestError
from harvester.formatting.units import format_duration, format_size
from harvester.model.modules import Module
from harvester.version import __version__
from harvester_coordinator.config import modules, scheduling
from harvester_coordinator.config.resource_probes import ResourceProber
from harvester_coordinator.core.events import ResourceCounted
from harvester_coordinator.notices.destinations import Destination, NoticePolicy
from harvester_coordinator.scheduling.config import SchedulingConfig


class LiveConfig:
    def __init__(self, flags: Mapping[str, object], path: Path) -> None:
        self._flags = flags
        self._path = path
        self.settings, self.scheduling_config, self._notice_policy, self.modules = self._read()
        self.wake = self.settings.wake or ()
        self._prober: ResourceProber | None = None

    def read_afresh(self) -> "LiveConfig":
        """Returns the settings that a start would have now, with those that a reload leaves alone."""
        return LiveConfig(self._flags, self._path)

    def probe_resources(self, post: Callable[[ResourceCounted], None]) -> None:
        """Starts counting the resources of the present settings, and stops counting any earlier ones."""
        self.close()
        self._prober = ResourceProber(self.scheduling_config.resources, post)

    def find_destination(self, url: str) -> Destination:
        """Returns where a URL of `--notify` leads, and raises unless the present settings allow it."""
        return self._notice_policy.destination(url)

    def alert_destinations(self) -> list[Destination]:
        return self._notice_policy.alert_destinations

    def reload(self) -> str:
        """Returns what the admin should know."""
        try:
            new, self.scheduling_config, self._notice_policy, self.modules = self._read()
        except (HarvesterError, OSError) as error:
            raise RequestError(f"{error}; the old settings stay") from None
        self.wake = new.wake or ()
        names = {each.name for each in settings.SETTINGS["coordinator"]} - {
            each.name for each in (*SCHEDULING, *NOTICES, WAKE)
        }
        stale = sorted(
            name
            for name in names
            if getattr(new, key := name.replace("-", "_")) != getattr(self.settings, key)
        )
        return "the settings are reloaded" + (
            f", but {', '.join(stale)} will take a restart" if stale else ""
        )

    def parts(self) -> dict[str, object]:
        """Returns all that a reload can change, by the names under which the audit record tells of it."""
        config = self.scheduling_config
        parts = {each.name.replace("_", "-"): getattr(config, each.name) for each in fields(config)}
        return parts | {"notices": vars(self._notice_policy), "modules": self.modules, "wake": self.wake}

    def summary(self) -> str:
        """Gives the version and the settings that limit what is kept. Others may hold secrets."""
        chosen = self.settings
        return (
            f"version {__version__}, keep-for {format_duration(chosen.keep_for)}, "
            f"keep-audit-for {format_duration(chosen.keep_audit_for)}, quota {format_size(chosen.quota)}"
        )

    def close(self) -> None:
        if self._prober:
            self._prober.close()

    def _read(self) -> tuple[CoordinatorSettings, SchedulingConfig, NoticePolicy, dict[str, Module]]:
        chosen = CoordinatorSettings(
            **settings.resolve_in("coordinator", self._flags, file := ConfigFile(self._path))
        )
        return (
            chosen,
            scheduling.read(file, chosen),
            NoticePolicy(chosen.notify_allow or (), chosen.mail_server, chosen.alert or ()),
            modules.read(file),
        )
