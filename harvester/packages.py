"""What is installed in a Python environment, read from its folders without running it."""

import json
import re
from collections.abc import Iterable
from importlib.metadata import Distribution, distributions
from pathlib import Path
from typing import NamedTuple

HARVESTER = "idle-harvester"
"""Never part of a job's environment: the agent supplies `import harvester`."""


class Package(NamedTuple):
    name: str
    version: str
    distribution: Distribution

    @property
    def site(self) -> Path:
        return Path(str(self.distribution.locate_file("")))

    @property
    def is_local(self) -> bool:
        """It came from a folder, a file or a repository, so no index can be asked for it."""
        read = self.distribution.read_text
        return bool(read("direct_url.json")) and (read("INSTALLER") or "").strip() != "conda"

    @property
    def is_editable(self) -> bool:
        origin = json.loads(self.distribution.read_text("direct_url.json") or "{}")
        return bool(origin.get("dir_info", {}).get("editable"))


def canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def installed_in(folders: Iterable[str]) -> dict[str, Package]:
    found: dict[str, Package] = {}
    for distribution in distributions(path=[folder for folder in folders if folder.endswith("-packages")]):
        # The name and version are in the first lines, and parsing all of a long description is slow.
        head = (distribution.read_text("METADATA") or distribution.read_text("PKG-INFO") or "").partition(
            "\n\n"
        )[0]
        name, version = (re.search(rf"(?m)^{field}: *(\S+)", head) for field in ("Name", "Version"))
        if name and version and canonical(name[1]) != HARVESTER:
            found.setdefault(canonical(name[1]), Package(canonical(name[1]), version[1], distribution))
    return found


def pins_of(packages: Iterable[Package]) -> tuple[str, ...]:
    return tuple(sorted(f"{package.name}=={package.version}" for package in packages if not package.is_local))
