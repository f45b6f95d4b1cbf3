"""Provides environments of Python packages, which it builds with uv on one of the machine's Pythons."""

import contextlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from harvester.host import uv
from harvester.model import EndReason, Environment
from harvester_agent.environments import pythons
from harvester_agent.environments.base import EnvironmentProvider, ProvidedEnvironment, SetupContext
from harvester_agent.environments.pythons import Python
from harvester_agent.environments.uv_commands import UvCommands
from harvester_agent.errors import AttemptAborted


class UvProvider(EnvironmentProvider):
    def __init__(self, context: SetupContext) -> None:
        self._context = context

    def accepts(self, wanted: Environment | None) -> bool:
        return wanted is not None

    @contextlib.contextmanager
    def provide(self, wanted: Environment | None) -> Iterator[ProvidedEnvironment]:
        assert wanted is not None and wanted.python is not None
        python = self._find_python(wanted.python)
        build = partial(self._build, wanted, python)
        identity = (str(python.executable), wanted.package_identity)
        with self._context.cache.pin(identity, build, self._context.setup_runner.check) as folder:
            yield ProvidedEnvironment.of_python(python, self._context.mount_of(folder))

    def _find_python(self, version: str) -> Python:
        managed = self._context.cache.managed_pythons
        if found := pythons.installed(version, managed):
            return found
        result = UvCommands(self._context).run(
            "python", "install", "--no-bin", "--install-dir", managed, version
        )
        if found := pythons.installed(version, managed):
            return found
        raise AttemptAborted(
            EndReason.FAULT, f"it has no Python {version}, and cannot get one: {uv.reason(result.output)}"
        )

    def _build(self, wanted: Environment, python: Python, folder: Path) -> None:
        # An agent that has built nothing does not pay for this import.
        from harvester_agent.environments.virtual_environment import VirtualEnvironmentBuild

        VirtualEnvironmentBuild(self._context, wanted, python, folder).run()
