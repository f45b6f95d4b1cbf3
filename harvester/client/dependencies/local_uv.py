"""Runs uv on the submitter's machine, with the user's own settings and logins."""

import subprocess
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from harvester.errors import HarvesterError
from harvester.host import packages, uv
from harvester.host.packages import Package


class UvError(HarvesterError):
    def __init__(self, subject: str, code: int, output: str) -> None:
        super().__init__(f"{subject} cannot be had: {uv.reason(output)}")
        self.output = output
        self.is_the_networks = bool(uv.why_index_failed(code, output)) and "Failed to fetch" in output


class LocalUv(NamedTuple):
    subject: str
    """An error calls the packages this."""
    folder: Path
    variables: dict[str, str]
    executable: str
    python: str
    """The packages are for this minor version, which need not be that of `executable`."""

    @property
    def python_flags(self) -> tuple[str, ...]:
        return "--python", self.executable, "--python-version", self.python

    def run(self, *words: str | Path) -> str:
        """Runs uv, and returns what it has reported."""
        done = subprocess.run(
            [uv.program(), *words],
            cwd=self.folder,
            env=self.variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
        )
        if done.returncode:
            raise UvError(self.subject, done.returncode, done.stderr)
        return done.stderr

    def install(self, requirements: Iterable[str], prefix: Path, *options: str) -> dict[str, Package]:
        """Installs exactly these requirements into an empty folder, and returns the packages by name."""
        with tempfile.TemporaryDirectory(prefix="harvester-") as private:
            # They may hold passwords, which a command line would show to this machine's other users.
            listing = Path(private, "to-send.txt")
            listing.write_text("\n".join(requirements), encoding="utf-8")
            flags = ("--quiet", "--no-deps", "--verify-hashes", *self.python_flags, *options)
            self.run("pip", "install", *flags, "--prefix", prefix, "-r", listing)
        patterns = ("[Ll]ib*/site-packages", "lib*/*/*-packages", "local/lib/*/*-packages")
        return packages.installed_in(str(site) for pattern in patterns for site in prefix.glob(pattern))
