"""Provides environments of Python packages, which it builds with uv.

No package's code runs outside a guest's sandbox. The agent's own uv only fetches and unpacks wheels, into an
environment that is still empty. A source package is fetched likewise, and then built as a guest would run.
"""

import contextlib
import os
import re
import tempfile
import tomllib
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from harvester.host import uv
from harvester.host.paths import python_in
from harvester.model import EndReason, Environment
from harvester_agent.environments import pythons, sources
from harvester_agent.environments.base import EnvironmentProvider, ProvidedEnvironment, SetupContext
from harvester_agent.environments.pythons import Python
from harvester_agent.environments.setup_commands import CommandResult
from harvester_agent.errors import AttemptAborted
from harvester_agent.isolation.sandbox import (
    SYSTEM_PATH,
    LaunchCommand,
    Mount,
    SandboxSpec,
    in_place,
    inherited_variables,
    scratch_variables,
)
from harvester_checkpoint.store import disk

_NO_SOLUTION = 1
"""uv exits with this when the packages are at fault. With any other code, the machine or the network is."""
_ACCESS_DENIED = re.compile("401 Unauthorized|403 Forbidden")
_HASH_MISMATCH = re.compile("Hash mismatch for `([^`]+)`")


class UvProvider(EnvironmentProvider):
    def __init__(self, context: SetupContext) -> None:
        self._context = context
        self._cache = context.cache
        self._isolation = context.isolation
        self._setup_runner = context.setup_runner
        self._workspace = context.scratch

    def accepts(self, wanted: Environment | None) -> bool:
        return wanted is not None

    @contextlib.contextmanager
    def provide(self, wanted: Environment | None) -> Iterator[ProvidedEnvironment]:
        assert wanted is not None and wanted.python is not None
        python = self._find_python(wanted.python)
        build = partial(self._build, python=python, wanted=wanted)
        files = [wanted.hashes.get(pin) or wanted.contents.get(pin.partition("==")[0]) for pin in wanted.pins]
        identity = (str(python.executable), wanted.pins, files)
        with self._cache.pin(identity, build, self._setup_runner.check) as folder:
            yield ProvidedEnvironment.of_python(python, self._context.mount_of(folder))

    def _find_python(self, version: str) -> Python:
        managed = self._cache.managed_pythons
        if found := pythons.installed(version, managed):
            return found
        result = self._uv("python", "install", "--no-bin", "--install-dir", managed, version)
        if found := pythons.installed(version, managed):
            return found
        raise AttemptAborted(
            EndReason.FAULT, f"it has no Python {version}, and cannot get one: {uv.reason(result.output)}"
        )

    def _build(self, folder: Path, python: Python, wanted: Environment) -> None:
        self._require_success(
            self._uv("venv", "--relocatable", "--no-project", "--python", python.executable, folder)
        )
        if not wanted.pins:
            return
        flags = ("--no-deps", "--verify-hashes")
        result = self._install(folder, [_with_hashes(pin, wanted) for pin in wanted.pins], *flags)
        if result.code == _NO_SOLUTION and not _HASH_MISMATCH.search(result.output):
            result = self._install(folder, self._with_wheels_built(python, wanted), *flags)
        self._require_success(result)
        self._check_contents(folder, wanted)
        # Guests cannot write there, and would compile it on every start. -S keeps the packages' hooks off.
        compiling = [str(python.executable), "-I", "-S", "-m", "compileall", "-qq", str(folder / "lib")]
        self._setup_runner.run(LaunchCommand(compiling, inherited_variables(1), self._cache.folder))

    def _install(self, folder: Path, requirements: Sequence[str], *flags: str) -> CommandResult:
        listing = self._write_list(requirements)
        return self._uv("pip", "install", "--python", folder, "--only-binary", ":all:", *flags, "-r", listing)

    def _check_contents(self, folder: Path, wanted: Environment) -> None:
        """Compares what was installed with the submitter's files, for the pins that have no hashes."""
        from harvester.host import packages

        sites = [*folder.glob("lib/python*/site-packages"), folder / "Lib/site-packages"]
        for package in packages.installed_in(map(str, sites)).values():
            expected = wanted.contents.get(package.name)
            if not expected or package.pin not in wanted.pins or package.pin in wanted.hashes:
                continue
            if package.content_digest(before_reading=self._setup_runner.check) != expected:
                raise _namesake(package.pin)

    def _with_wheels_built(self, python: Python, wanted: Environment) -> list[str]:
        """Returns the same requirements, with a fresh wheel for each that has none for this machine."""
        from packaging.version import Version

        lock = self._workspace / "pylock.toml"
        flags = ("--no-deps", "--python", python.executable, "--output-file", lock)
        self._require_success(self._uv("pip", "compile", *flags, self._write_list(wanted.pins)))
        locked = tomllib.loads(lock.read_text()).get("packages", ())
        sdists = {package["name"]: package for package in locked if not package.get("wheels")}
        requirements = []
        for pin in wanted.pins:
            name, version = re.split("==| ; ", pin)[:2]
            package = sdists.get(name)
            if package and Version(package["version"]) == Version(version):
                wheel = self._build_wheel(python, package["sdist"], pin, wanted.hashes.get(pin, ()))
                requirements.append(f"{name} @ {wheel.as_uri()}")
            else:
                requirements.append(_with_hashes(pin, wanted))
        return requirements

    def _build_wheel(self, python: Python, sdist: dict[str, object], pin: str, hashes: Sequence[str]) -> Path:
        place = Path(tempfile.mkdtemp(prefix="build-", dir=self._workspace))
        work = place / "work"
        temporary = place / "tmp"
        tools = place / "tools"
        work.mkdir()
        temporary.mkdir()
        archive, sha256 = sources.fetch(sdist, self._workspace, work, self._setup_runner.check)
        if hashes and sha256 not in hashes:
            raise _namesake(pin)
        self._require_success(self._uv("venv", "--no-project", "--python", python.executable, tools))
        self._require_success(
            self._install(tools, sources.build_requirements(archive), "--link-mode", "copy")
        )

        scratch = Mount(
            temporary, self._isolation.place(temporary, Path("/tmp")), writable=True, is_its_own=True
        )
        mounts = [scratch, *map(in_place, (*python.folders, tools, Path(uv.program())))]
        has_own_network = not self._isolation.network_exposes
        sandbox = SandboxSpec(mounts, Mount(work, work, writable=True, is_its_own=True), has_own_network)
        variables = inherited_variables(1) | scratch_variables(scratch.target)
        variables["PATH"] = os.pathsep.join((str(python_in(tools).parent), SYSTEM_PATH))
        flags = (
            "--wheel",
            "--no-build-isolation",
            "--offline",
            "--no-cache",
            "--no-config",
            "--out-dir",
            "out",
        )
        command = [uv.program(), "build", *flags, "--python", str(python_in(tools)), archive.name]
        self._workspace.chmod(0o701)
        result = self._setup_runner.run(self._isolation.confine(sandbox, command, variables))
        wheels = [
            wheel
            for wheel in work.glob("out/*.whl")
            if wheel.resolve() == work.resolve() / "out" / wheel.name
        ]
        if result.code or len(wheels) != 1 or not wheels[0].is_file():
            raise AttemptAborted(
                EndReason.ENVIRONMENT, f"{archive.name} does not build: {uv.reason(result.output)}"
            )
        disk.remove(tools)
        return wheels[0]

    def _write_list(self, requirements: Sequence[str]) -> Path:
        (listing := self._workspace / "requirements.txt").write_text(
            "\n".join(requirements), encoding="utf-8"
        )
        return listing

    def _uv(self, *words: str | Path) -> CommandResult:
        command = [uv.program(), "--quiet", *map(str, words)]
        return self._setup_runner.run(LaunchCommand(command, self._cache.uv_variables(), self._cache.folder))

    def _require_success(self, result: CommandResult) -> None:
        if result.code:
            if refused := _ACCESS_DENIED.search(result.output):
                raise AttemptAborted(EndReason.FAULT, f"its package index answers {refused[0]}")
            if mismatch := _HASH_MISMATCH.search(result.output):
                raise _namesake(mismatch[1])
            by = EndReason.ENVIRONMENT if result.code == _NO_SOLUTION else EndReason.FAULT
            raise AttemptAborted(by, f"its packages cannot be installed: {uv.reason(result.output)}")


def _with_hashes(pin: str, wanted: Environment) -> str:
    return " ".join([pin, *(f"--hash=sha256:{each}" for each in wanted.hashes.get(pin, ()))])


def _namesake(pin: str) -> AttemptAborted:
    return AttemptAborted(
        EndReason.ENVIRONMENT,
        f"{pin} on this machine's package index is not the package that you have; to send yours "
        "with the job, install it from its wheel file, or name its index in requirements.txt",
    )
