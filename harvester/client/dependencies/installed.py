"""Tells which of the packages that are installed for one of the submitter's Pythons a job needs."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from importlib import metadata
from pathlib import Path

from harvester.client.dependencies.interpreters import Interpreter
from harvester.host import packages
from harvester.host.packages import HARVESTER, INSTALLATION_TOOLS, Package

_IMPORTS_SETUPTOOLS = re.compile(rb"(?m)^[ \t]*(?:import|from) +(?:pkg_resources|setuptools|distutils)\b")


class InstalledPackages:
    def __init__(self, interpreter: Interpreter) -> None:
        self.interpreter = interpreter

    @cached_property
    def by_name(self) -> dict[str, Package]:
        return packages.installed_in(self.interpreter.path)

    @cached_property
    def _in_environment(self) -> list[str]:
        """Names the packages of a virtual environment, which may also see those of the system."""
        if not (prefix := self.interpreter.virtual_prefix):
            return []
        own = [folder for folder in self.interpreter.path if Path(folder).is_relative_to(prefix)]
        return [
            name for name, package in self.by_name.items() if package.is_linked or str(package.site) in own
        ]

    @property
    def is_self_contained(self) -> bool:
        """Tells whether this is a virtual environment that sees only its own packages."""
        return bool(self._in_environment) and len(self._in_environment) == len(self.by_name)

    def lacks(self, modules: Collection[str]) -> int:
        return sum(module not in self._providers for module in modules)

    def has_project(self, folder: Path) -> bool:
        return any(package.folder == folder.resolve() for package in self.by_name.values())

    def meets(self, line: str) -> bool:
        return is_met(line, {name: package.version for name, package in self.by_name.items()})

    def needed_for(
        self, modules: Collection[str], *, whole: bool, apart_from: Collection[str] = ()
    ) -> list[Package]:
        """Returns the packages that provide these modules, and what those require.

        With `whole`, it returns all those of a virtual environment too, but for the pip and setuptools that
        come with one, unless something needs them.
        """
        wanted = {name for name in self._in_environment if name not in INSTALLATION_TOOLS} if whole else set()
        if not wanted or len(wanted) < len(self.by_name):
            wanted.update(name for module in modules for name in self._providers.get(module, ()))
            wanted = self.with_requirements(wanted - set(apart_from))
        has_setuptools = "setuptools" in self._in_environment and "setuptools" not in {*wanted, *apart_from}
        if (
            whole
            and has_setuptools
            and (
                "distutils" in modules or self._imports_setuptools(self._in_use(wanted, modules), apart_from)
            )
        ):
            wanted.add("setuptools")
        return [self.by_name[name] for name in sorted(wanted) if name not in apart_from]

    def _in_use(self, names: set[str], modules: Collection[str]) -> set[str]:
        """Leaves out the packages that are here only because Harvester itself requires them."""
        from packaging.requirements import Requirement

        harvesters = metadata.distributions(name=HARVESTER, path=list(self.interpreter.path))
        lines = (line for each in harvesters for line in each.requires or () if "extra ==" not in line)
        for_harvester = self.with_requirements({packages.canonical(Requirement(line).name) for line in lines})
        imported = {name for module in modules for name in self._providers.get(module, ())}
        return self.with_requirements((names - for_harvester) | imported)

    def _imports_setuptools(self, *groups: Iterable[str]) -> bool:
        """Tells whether any of these packages imports setuptools, as many do without declaring it."""
        names = {name for group in groups for name in group if name not in INSTALLATION_TOOLS}
        for package in filter(None, map(self.by_name.get, sorted(names))):
            if package.is_editable:
                return True  # Its sources are not listed.
            for file in (file for file in package.files() if file.path.endswith(".py")):
                with suppress(OSError):
                    if _IMPORTS_SETUPTOOLS.search((package.site / file.path).read_bytes()):
                        return True
        return False

    @cached_property
    def _providers(self) -> dict[str, list[str]]:
        providers: dict[str, list[str]] = {}
        for name, package in self.by_name.items():
            read = package.distribution.read_text
            listed = (read("RECORD") or "").splitlines() + (read("top_level.txt") or "").split()
            # An editable package lists no modules, but is nearly always named after one.
            for module in {
                name.replace("-", "_"),
                *(line.partition("/")[0].partition(".")[0] for line in listed),
            }:
                providers.setdefault(module, []).append(name)
        return providers

    def with_requirements(self, names: Collection[str]) -> set[str]:
        """Names these installed packages, and all the installed ones that they require."""
        if not names:
            return set()
        from packaging.requirements import InvalidRequirement, Requirement

        pending = [(name, "") for name in names]
        seen = set()
        while pending:
            name, extra = wanted = pending.pop()
            if wanted in seen or name not in self.by_name:
                continue
            seen.add(wanted)
            for line in self.by_name[name].distribution.requires or ():
                try:
                    needed = Requirement(line)
                except InvalidRequirement:
                    continue
                if not needed.marker or needed.marker.evaluate(
                    {"extra": extra, "python_version": self.interpreter.version}
                ):
                    pending += ((packages.canonical(needed.name), each) for each in ("", *needed.extras))
        return {name for name, _ in seen}


def best_of(pythons: Sequence[Interpreter], modules: Collection[str]) -> InstalledPackages:
    """Returns the packages of the first Python that has all of the modules, or else of most."""
    tried = []
    for own in map(InstalledPackages, pythons):
        if len(pythons) == 1 or not own.lacks(modules):
            return own
        tried.append(own)
    return min(tried, key=lambda each: each.lacks(modules))


def is_met(line: str, versions: Mapping[str, str]) -> bool:
    """Tells whether one of these packages, at its version, is all that a line of requirements asks for."""
    from packaging.requirements import Requirement

    try:
        needed = Requirement(line)
        version = versions.get(packages.canonical(needed.name))
        if version is None or needed.extras or needed.url:
            return False
        return needed.specifier.contains(version, prereleases=True)
    except ValueError:  # It may be a path or a URL.
        return False
