"""Plans what an installed coordinator needs in order to keep its data or backups outside its own folder."""

from collections.abc import Mapping
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from harvester.config import settings
from harvester.config.agent import AgentSettings
from harvester.config.storage_location import StorageLocation
from harvester.errors import HarvesterError
from harvester_agent.install import state
from harvester_agent.install.service_manager import ServiceManager
from harvester_agent.install.steps import Step

_FOLDER_SETTINGS = ("data", "backup_folder")


class SiteStorage:
    def __init__(
        self, manager: ServiceManager, flags: Mapping[str, object], backup: Path | None = None
    ) -> None:
        home = backup or manager.home("coordinator")
        site = settings.resolve("coordinator", flags, home / state.CONFIG)
        location = StorageLocation.remembered(home).changed(site["database"], site["data"])
        if location.database and not find_spec("psycopg"):
            raise HarvesterError(
                "PostgreSQL needs psycopg, which is missing here; install 'idle-harvester[postgres]'"
            )
        self._manager = manager
        self._folders: list[Path] = [each for each in (location.data, site["backup_folder"]) if each]
        self.full_paths = {key: str(site[key]) for key in _FOLDER_SETTINGS if key in flags}
        """These replace the flags, since `~` would be another folder to the service."""

    def make_folders(self, agent: AgentSettings) -> list[Step]:
        """A folder that already holds something keeps its owner, since it may not be only ours."""
        plan = []
        for folder in self._folders:
            if not folder.exists():
                plan.append(Step(f"make {folder}", partial(folder.mkdir, mode=0o700, parents=True)))
            if self._manager.for_everyone and (not folder.exists() or _is_roots_and_empty(folder)):
                plan += self._manager.give(folder, "coordinator", agent)
        return plan

    def allow_folders(self, *, again: bool = False) -> list[Step]:
        """Plans the steps that let the coordinator write to its folders.

        With `again`, they are planned even if it already may, in order to undo a later change.
        """
        return self._manager.let_coordinator_write(self._folders, again=again)


def _is_roots_and_empty(folder: Path) -> bool:
    return folder.stat().st_uid == 0 and not any(folder.iterdir())
