"""Builds a virtual environment that holds a job's Python packages.

No package's code runs outside a guest's sandbox. The agent's own uv only fetches and unpacks wheels, all at
once, into an environment that is still empty. A source package is built as a guest would run.
"""

import contextlib
from pathlib import Path

from harvester.host import packages, uv
from harvester.model import Environment
from harvester_agent.environments import uv_commands
from harvester_agent.environments.base import SetupContext
from harvester_agent.environments.pythons import Python
from harvester_agent.environments.setup_commands import CommandResult
from harvester_agent.environments.uv_commands import SandboxedPython, UvCommands, require_success
from harvester_agent.environments.wheels import Wheels
from harvester_agent.isolation.sandbox import LaunchCommand, in_place, inherited_variables
from harvester_checkpoint.store import disk


class VirtualEnvironmentBuild:
    def __init__(self, context: SetupContext, wanted: Environment, python: Python, folder: Path) -> None:
        self._context = context
        self._wanted = wanted
        self._python = python
        self._folder = folder
        self._uv = UvCommands(context)
        self._files: dict[str, Path] = {}
        """These are the wheels that uv is not to fetch from the index, by pin."""

    def run(self) -> None:
        executable = self._python.executable
        require_success(
            self._uv.run("venv", "--relocatable", "--no-project", "--python", executable, self._folder)
        )
        if not self._wanted.pins:
            return
        sandboxed = SandboxedPython(executable, [*map(in_place, self._python.folders)], {})
        with contextlib.closing(Wheels(self._context, self._wanted, sandboxed)) as wheels:
            self._install_all(wheels)
        # Guests cannot write there, and would compile it on every start. -S keeps the packages' hooks off.
        compiling = [str(executable), "-I", "-S", "-m", "compileall", "-qq", str(self._folder / "lib")]
        self._context.setup_runner.run(
            LaunchCommand(compiling, inherited_variables(1), self._context.cache.folder)
        )

    def _install_all(self, wheels: Wheels) -> None:
        place = wheels.new_folder()
        self._files = wheels.attached(place)
        from_index = [pin for pin in self._wanted.pins if pin not in self._files]
        result = self._install()
        lacks_wheels = result.code == uv.NO_SOLUTION and not uv_commands.HASH_MISMATCH.search(result.output)
        if lacks_wheels and (built := wheels.from_index(from_index, place, only_built=True)):
            self._files |= built
            result = self._install()
        require_success(result)

        sites = [*self._folder.glob("lib/python*/site-packages"), self._folder / "Lib/site-packages"]
        for package in packages.installed_in(map(str, sites)).values():
            _forget_origin(package)
            for pin in from_index:
                if pin.partition(" ; ")[0] == package.pin and pin not in self._wanted.hashes:
                    self._check_content(package, pin)

    def _install(self) -> CommandResult:
        lines = []
        for pin in self._wanted.pins:
            if pin in self._files:
                lines.append(_requirement_for(pin, self._files[pin]))
            else:
                hashes = self._wanted.hashes.get(pin, ())
                lines.append(" ".join([pin, *(f"--hash=sha256:{each}" for each in hashes)]))
        flags = ["--only-binary", ":all:", "--no-deps", "--verify-hashes"]
        if self._files.keys() >= set(self._wanted.pins):
            flags.append("--offline")
        listing = self._uv.listing_of(lines)
        return self._uv.run("pip", "install", "--python", self._folder, *flags, "-r", listing)

    def _check_content(self, package: packages.Package, pin: str) -> None:
        """Compares what was installed with the submitter's files, for a pin that has no hashes."""
        expected = self._wanted.content_of(pin)
        if expected and package.content_digest(before_reading=self._context.setup_runner.check) != expected:
            raise uv_commands.namesake_error(package.pin)


def _requirement_for(pin: str, wheel: Path) -> str:
    """Returns the line that has uv install a pin from a file, on the platforms that its marker allows."""
    _, semicolon, marker = pin.partition(" ; ")
    return f"{pin.partition('==')[0]} @ {wheel.as_uri()}{semicolon}{marker}"


def _forget_origin(package: packages.Package) -> None:
    """Removes the note of which scratch file a package came from, which `pip freeze` would print."""
    if (origin := package.info / "direct_url.json").is_file():
        origin.unlink()
        lines = (package.info / "RECORD").read_bytes().splitlines(keepends=True)
        kept = b"".join(line for line in lines if b".dist-info/direct_url.json," not in line)
        disk.write_atomically(package.info / "RECORD", kept, durable=False)
