"""Finds out which of its sources of packages this machine cannot reach, and keeps the pool informed.

Submitters then send those packages with their jobs. To add a kind of source, list its check in `_CHECKS`.
"""

import logging
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path

from harvester.errors import HarvesterError
from harvester.host import package_sources, uv
from harvester.host.conda import condarc, without_credentials
from harvester.model import CONDA_CHANNELS, CONDA_FORGE, PUBLIC_CHANNELS, PYTHON_INDEX, PackageSources
from harvester_agent.environments import conda, pythons
from harvester_agent.environments.cache import EnvironmentCache
from harvester_agent.processes.priority import lower_this_thread

_FIRST_CHECK_S = 3.0
RECHECK_S = 3600.0
"""A check costs more cpu time than all else that an idle agent does. A job's fault brings it forward."""
_RECHECKS_AFTER_TROUBLE_S = (30.0, 270.0, 900.0)
_ANSWER_S = 4
_CHECK_S_MAX = 6

_log = logging.getLogger(__name__)


def _why_python_index_fails(cache: EnvironmentCache) -> str:
    """Has uv look up one small package, so that the check uses the logins and certificates of a build."""
    flags = ("--quiet", "--only-binary", ":all:", "--refresh-package", "pip", "--python", sys.executable)
    impatient = {"UV_HTTP_RETRIES": "0"}
    impatient |= dict.fromkeys(("UV_HTTP_TIMEOUT", "UV_HTTP_CONNECT_TIMEOUT"), str(_ANSWER_S))
    done = subprocess.run(
        [uv.program(), "pip", "compile", *flags, "-"],
        input=b"pip",
        capture_output=True,
        cwd=cache.folder,
        env=cache.uv_variables() | impatient,
        timeout=_CHECK_S_MAX,
        creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
    )
    return uv.why_index_failed(done.returncode, done.stderr.decode(errors="replace"))


def _why_conda_forge_fails(cache: EnvironmentCache) -> str:
    settings = condarc.read().with_mirror(cache.conda_mirror)
    done = subprocess.run(
        [sys.executable, "-I", Path(conda.__file__).with_name("probe.py"), str(_ANSWER_S)],
        input=(settings.address_of(CONDA_FORGE) or CONDA_FORGE).encode(),
        capture_output=True,
        env=os.environ | settings.network_variables(),
        timeout=_CHECK_S_MAX,
        creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
    )
    return "py-rattler does not start" if done.returncode else done.stdout.decode(errors="replace").strip()


def _python_index(cache: EnvironmentCache) -> str:
    try:
        return package_sources.index_digest(cache.package_index)
    except (OSError, HarvesterError):  # The check reports it.
        return ""


def _conda_mirrors(cache: EnvironmentCache) -> tuple[str, ...]:
    try:
        settings = condarc.read().with_mirror(cache.conda_mirror)
    except (OSError, HarvesterError):  # The check reports it.
        return ()
    addresses = filter(None, map(settings.address_of, PUBLIC_CHANNELS))
    return tuple(package_sources.index_digest(without_credentials(address)) for address in addresses)


_CHECKS: dict[str, Callable[[EnvironmentCache], str]] = {
    PYTHON_INDEX: _why_python_index_fails,
    CONDA_CHANNELS: _why_conda_forge_fails,
}
"""Each check says why its kind of source cannot be used, or returns nothing if it can.

It contacts only the source that the agent's settings name, and does so in a subprocess, so that an idle agent
stays small.
"""


def find_troubles(cache: EnvironmentCache) -> dict[str, str]:
    """Returns the kinds of source that cannot be used just now, each with the reason."""
    troubles = {kind: _trouble_with(kind, cache) for kind in _CHECKS}
    return {kind: trouble for kind, trouble in troubles.items() if trouble}


def _trouble_with(kind: str, cache: EnvironmentCache) -> str:
    try:
        return _CHECKS[kind](cache)
    except subprocess.TimeoutExpired:
        return "it does not answer"
    except (OSError, HarvesterError) as error:
        return str(error)


class SourceMonitor:
    """Checks the sources now and then on a thread of its own, and passes on each result."""

    def __init__(self, cache: EnvironmentCache, on_result: Callable[[PackageSources], None]) -> None:
        self._cache = cache
        self._on_result = on_result
        self._troubles = dict.fromkeys(_CHECKS, "it has not answered yet")
        self._has_checked = threading.Event()
        self._is_due = threading.Event()

    def start(self) -> None:
        """Waits briefly for the first result. A source counts as out of reach until it has answered."""
        self._on_result(self._sources())
        threading.Thread(target=self._keep_checking, name="sources", daemon=True).start()
        self._has_checked.wait(_FIRST_CHECK_S)

    def check_soon(self) -> None:
        self._is_due.set()

    def check(self) -> dict[str, str]:
        """Checks at once, and returns what `find_troubles` does."""
        for kind in _CHECKS:
            trouble = _trouble_with(kind, self._cache)
            if trouble and (kind not in self._troubles or not self._has_checked.is_set()):
                _log.info("its source of %s packages is out of reach: %s", kind, trouble)
            # Each result is passed on by itself, so that a source that is slow to fail holds back no other.
            troubles = self._troubles | {kind: trouble}
            self._troubles = {each: troubles[each] for each in _CHECKS if troubles.get(each)}
            self._on_result(self._sources())
        self._has_checked.set()
        return self._troubles

    def _keep_checking(self) -> None:
        pauses_s = iter(_RECHECKS_AFTER_TROUBLE_S)
        while True:
            if self.check():
                self._is_due.wait(next(pauses_s, RECHECK_S))
            else:
                pauses_s = iter(_RECHECKS_AFTER_TROUBLE_S)
                self._is_due.wait(RECHECK_S)
            self._is_due.clear()
            lower_this_thread()  # The agent's start waits for the first check, so that one is not held back.

    def _sources(self) -> PackageSources:
        return PackageSources(
            unreachable=tuple(self._troubles),
            python_index=_python_index(self._cache),
            own_packages=package_sources.installed_digest(pythons.OWN.version, sys.path),
            conda_mirrors=_conda_mirrors(self._cache),
        )
