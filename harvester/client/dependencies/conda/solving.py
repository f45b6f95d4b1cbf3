"""Chooses the builds that meet a list of conda's specifications, with py-rattler."""

import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from harvester.client.dependencies.conda import installed
from harvester.client.dependencies.conda.channels import DEFAULTS, Channels
from harvester.client.dependencies.conda.contents import Archive
from harvester.client.dependencies.conda.memo import Memo, stamp_of
from harvester.errors import HarvesterError
from harvester.host.conda import without_credentials
from harvester.host.terminal import notice

if TYPE_CHECKING:
    from rattler import Client, GenericVirtualPackage, RepoDataRecord

_SOLUTION_KEPT_S = 7 * 86400


class Problem(NamedTuple):
    file: Path
    specs: tuple[str, ...]
    channels: tuple[str, ...]
    subdir: str
    priority: str
    """This is `strict`, `flexible` or `disabled`, as conda's `channel_priority` is."""
    adds_pip: bool = False
    """conda and mamba install pip along with Python, and pixi does not."""
    system: Mapping[str, str] = {}
    """This gives the versions of virtual packages such as `__cuda`, where they are not this machine's."""
    installed_at: Path | None = None
    """The builds in this environment are preferred, since they are the ones that the user runs."""


class _NoChannel(HarvesterError):
    """A channel cannot be read."""


class Solver:
    def __init__(self, memo: Memo, channels: Channels) -> None:
        self._memo = memo
        self._channels = channels

    def solve(self, problem: Problem) -> tuple[Archive, ...]:
        try:
            return self._solve(problem)
        except _NoChannel:
            others = tuple(channel for channel in problem.channels if channel != DEFAULTS)
            if not others or others == problem.channels:
                raise
        # Many sites block it, and many files name it only out of habit.
        solution = self._solve(problem._replace(channels=others))
        notice(f"the channel {DEFAULTS} cannot be read, so every package comes from the other channels")
        return solution

    def _solve(self, problem: Problem) -> tuple[Archive, ...]:
        folder = problem.file.parent
        addresses = [each for name in problem.channels for each in self._channels.addresses(name, folder)]
        specs = []
        for spec in problem.specs:
            channel, _, rest = spec.rpartition("::")
            if channel:
                channel = channel.removesuffix("/noarch").removesuffix(f"/{problem.subdir}")
                addresses.append(self._channels.addresses(channel, folder)[0])
            specs.append(f"{self._channels.for_download(addresses[-1])}::{rest}" if channel else spec)
        addresses = list(dict.fromkeys(map(self._channels.for_download, addresses)))
        problem = problem._replace(specs=tuple(specs), channels=tuple(addresses))
        # The user may just have published a package to a channel of their own, so that is read every time.
        if not all(map(self._channels.public_name, addresses)):
            return self._run_solver(problem)
        overrides = {name: value for name, value in os.environ.items() if name.startswith("CONDA_OVERRIDE_")}
        preferred = problem.installed_at and stamp_of(problem.installed_at / "conda-meta")
        question = (problem, overrides, preferred, time.time() // _SOLUTION_KEPT_S)
        return self._memo.get(question, tuple[Archive, ...], lambda: self._run_solver(problem))

    def _run_solver(self, problem: Problem) -> tuple[Archive, ...]:
        import asyncio

        import rattler
        from rattler import exceptions

        from harvester.host.conda.archives import reason

        priorities = {"strict": "Strict", "disabled": "VersionFirst"}
        records = installed.records_in(problem.installed_at) if problem.installed_at else ()
        try:
            with self.client() as client:
                solving = rattler.solve(
                    problem.channels,
                    # Strict parsing refuses `name=version=build`, which is what conda itself exports.
                    [rattler.MatchSpec(spec, strict=False) for spec in problem.specs],
                    rattler.Gateway(self._memo.folder / "repodata", client=client),
                    [rattler.Subdir(problem.subdir), rattler.Subdir("noarch")],
                    locked_packages=[rattler.PrefixRecord.from_path(Path(each)) for each in records],
                    virtual_packages=_virtual_packages(problem.system),
                    channel_priority=rattler.ChannelPriority[priorities.get(problem.priority, "Flexible")],
                    add_pip_as_python_dependency=problem.adds_pip,
                )
                solution = asyncio.run(solving)
        except Exception as error:  # py-rattler's errors have no common base.
            kind = _NoChannel if isinstance(error, exceptions.GatewayError) else HarvesterError
            raise kind(f"the packages in {problem.file.name} cannot be had: {reason(error)}") from None
        return tuple(sorted(map(_archive_of, solution), key=lambda archive: archive.file))

    def listed_hashes(self, archives: list[Archive]) -> dict[str, str]:
        """Looks packages up in their channels, which is quicker than downloading them to hash them.

        Returns the SHA-256 by address, of those that their channels list with the MD5 that is known.
        """
        import asyncio

        import rattler

        wanted = {without_credentials(self._channels.for_download(each.url)): each for each in archives}
        channels = {self._channels.for_download(each.url).rsplit("/", 2)[0] for each in archives}
        try:
            with self.client() as client:
                gateway = rattler.Gateway(self._memo.folder / "repodata", client=client)
                subdirs = {rattler.Subdir(archive.subdir) for archive in archives}
                names = {archive.name for archive in archives}
                found = asyncio.run(gateway.query(channels, subdirs, names, recursive=False))
        except Exception:  # An archive may lie in a folder that is no channel.
            return {}
        listed = (_archive_of(record) for records in found for record in records)
        return {
            own.url: each.sha256
            for each in listed
            if (own := wanted.get(each.url)) and each.sha256 and own.md5 in ("", each.md5)
        }

    @contextmanager
    def client(self) -> "Iterator[Client]":
        """Yields a client with conda's proxies and certificates, which py-rattler takes from variables."""
        from rattler import Client

        before = dict(os.environ)
        os.environ.update(self._channels.settings.network_variables())
        try:
            yield Client.default_client()
        finally:
            os.environ.clear()
            os.environ.update(before)


def _archive_of(record: "RepoDataRecord") -> Archive:
    return Archive(
        without_credentials(record.url),
        (record.sha256 or b"").hex(),
        (record.md5 or b"").hex(),
        needs_python=any(needed.split()[0] in ("python", "python_abi") for needed in record.depends),
    )


def _virtual_packages(system: Mapping[str, str]) -> "list[GenericVirtualPackage]":
    import rattler

    detected = rattler.VirtualPackage.detect(rattler.VirtualPackageOverrides.from_env())
    found = {(generic := each.into_generic()).name.normalized: generic for each in detected}
    for name, version in system.items():
        found[name] = rattler.GenericVirtualPackage(
            rattler.PackageName(name), rattler.Version(version), rattler.BuildString("0")
        )
    return list(found.values())
