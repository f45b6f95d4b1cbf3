"""Keeps built environments, named by what they hold.

Several agents may share the folder, so locks are files.
"""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from harvester.config.agent import AgentSettings
from harvester.host import locks, uv
from harvester_agent.metrics import disk_space
from harvester_checkpoint.store import disk
from harvester_checkpoint.store.blobs import digest_of

_LAYOUT = 2


class EnvironmentCache:
    def __init__(self, folder: Path, settings: AgentSettings) -> None:
        self.folder = folder
        self.managed_pythons = folder / "pythons"
        self.conda_mirror = settings.conda_mirror
        self.conda_downloads = folder / "conda"
        self._uv_downloads = folder / "uv"
        self._built = folder / "environments"
        self._locks = folder / "locks"
        self._downloads_lock = self._locks / "downloads"
        self.use_settings(settings)
        for each in (self._built, self._locks):
            each.mkdir(parents=True, exist_ok=True)

    def use_settings(self, settings: AgentSettings) -> None:
        self.guest_bytes_max = settings.max_disk
        self.reserve_bytes = settings.reserve_disk
        self._settings = settings

    @property
    def package_index(self) -> str:
        return self._settings.package_index or uv.default_index()

    def uv_variables(self) -> dict[str, str]:
        chosen = {
            "UV_DEFAULT_INDEX": self._settings.package_index,
            "UV_PYTHON_INSTALL_MIRROR": self._settings.python_mirror,
        }
        variables = uv.variables(self.folder) | {name: value for name, value in chosen.items() if value}
        return variables | {"UV_CACHE_DIR": str(self._uv_downloads), "UV_CONCURRENT_INSTALLS": "1"}

    @contextlib.contextmanager
    def pin(
        self, identity: object, build: Callable[[Path], None], check: Callable[[], None]
    ) -> Iterator[Path]:
        """Yields an environment's folder, which is built if need be, and is kept until the context ends.

        The `repr` of `identity` names the environment. It must cover all that decides which files it holds,
        so that one user's package never serves as another's. `build` is given the final path, at which there
        is nothing yet. `check` is called while another attempt builds the same environment.
        """
        name = digest_of(repr((_LAYOUT, identity)).encode())[:12].hex()
        folder = self._built / name
        with locks.once_free(self._locks / name, shared=True, check=check):
            if not self._is_complete(folder):
                with (
                    locks.once_free(self._locks / f"{name}.build", check=check),
                    locks.once_free(self._downloads_lock, shared=True, check=check),
                ):
                    if not self._is_complete(folder):
                        self._build(folder, build)
                with contextlib.suppress(OSError):  # Another agent may be building or trimming too.
                    self._trim()
            os.utime(folder)
            yield folder

    def _incomplete_marker(self, folder: Path) -> Path:
        """This file exists from before a build starts until one has succeeded, and so outlives a crash."""
        return self._locks / f"{folder.name}.incomplete"

    def _is_complete(self, folder: Path) -> bool:
        return folder.exists() and not self._incomplete_marker(folder).exists()

    def _build(self, folder: Path, build: Callable[[Path], None]) -> None:
        self._incomplete_marker(folder).touch()
        disk.remove(folder)
        try:
            build(folder)
        except BaseException:
            disk.remove(folder)
            raise
        self._incomplete_marker(folder).unlink()

    def _trim(self) -> None:
        """Deletes the oldest environments, and then the downloads, until the cache is within its limit.

        What is in use stays.
        """
        by_age = sorted(self._built.iterdir(), key=lambda folder: folder.stat().st_mtime)
        downloads = (self.conda_downloads, self._uv_downloads)
        for folder in (*by_age, *downloads):
            if (disk_space.taken_by(self._built, *downloads) or 0) <= self._settings.cache_size:
                return
            lock = self._downloads_lock if folder in downloads else self._locks / folder.stem
            with locks.if_free(lock) as is_unused:
                if is_unused and folder.exists():
                    # Renamed first, so that a crash cannot leave half of an environment under its name.
                    disk.remove(folder.rename(self._built / f"{os.urandom(8).hex()}.gone"))
