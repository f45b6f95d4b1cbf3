"""Chooses a job's Python packages: those that it declares, and those that it would use on this machine."""

import os
import re
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from harvester.client.dependencies import BUILD_FILES, PROJECT_FILES, declared
from harvester.client.dependencies.declared import Declaration
from harvester.client.dependencies.installed import InstalledPackages, best_of, is_met
from harvester.client.dependencies.interpreters import Interpreter
from harvester.client.dependencies.local_uv import LocalUv, UvError
from harvester.client.dependencies.pinning import Pinning
from harvester.client.dependencies.remembered import Evidence, PinnedPackages
from harvester.client.dependencies.usage import Submission
from harvester.formatting.text import some_of
from harvester.formatting.units import count
from harvester.host import package_sources, packages, uv
from harvester.host.packages import Package
from harvester.membership.member import MemberFolder
from harvester.model import PackageSources

_FAILURE_LASTS_S = 60.0


class PackageChooser:
    """Works out the packages for one submission, when there is no remembered answer."""

    def __init__(
        self, scratch: Path, root: Path, machines: Sequence[PackageSources], evidence: Evidence
    ) -> None:
        self._scratch = scratch
        self._root = root
        self._machines = machines
        self._evidence = evidence

    def for_command(
        self, submission: Submission, pythons: Sequence[Interpreter], modules: Collection[str]
    ) -> PinnedPackages:
        """Pins the packages of a command whose code imports these modules, on the best of these Pythons."""
        _, project, _, usage = submission
        watched = (*PROJECT_FILES, *BUILD_FILES, "uv.toml", ".python-version")
        self._evidence.watch(project / name for name in watched)
        declaration = declared.find(project, usage.script, usage.extras)
        if not (declaration or usage.runs_python or usage.interpreter or usage.requirements):
            return PinnedPackages()
        own = self._best_of(pythons, modules)
        is_in_use = own.interpreter.is_chosen and own.interpreter.virtual_prefix is not None
        if declaration and is_in_use and own.has_project(project):
            declaration = declaration.without_project()
        if declaration:
            pinning, source = self._declared(submission, declaration, own, modules, is_in_use=is_in_use)
        else:
            source = own.interpreter.executable
            pinning = self._undeclared(own, modules, usage.requirements)
        if usage.requirements:
            self._add_requirements(pinning, own, usage.requirements)
        pinned = pinning.result()
        if pinning.versions or declaration:
            summary = (
                f"Python {pinning.python} with {count(len(pinning.versions), 'package')}, as in {source}"
            )
            pinned.notices.insert(0, summary)
        return pinned

    def for_interpreter(self, python: Interpreter, modules: Collection[str]) -> PinnedPackages:
        return self._undeclared(self._best_of([python], modules), modules, ()).result()

    def for_site(
        self, site: Path, python: str, left_out: Collection[str], requirements: Sequence[str]
    ) -> PinnedPackages:
        self._evidence.watch([site])
        pinning = self._start(Interpreter(sys.executable), python)
        installed = packages.installed_in([str(site)])
        by_pip = (each for each in installed.values() if each.is_from_wheel or each.is_local)
        pinning.add_installed([package for package in by_pip if package.info.name not in left_out])
        versions = {name: package.version for name, package in installed.items()}
        self._add_missing(pinning, requirements, versions, installed)
        return pinning.result()

    def for_lock(
        self,
        lock: Path,
        python: str,
        origin: Path,
        index_options: Sequence[str],
        provided: Mapping[str, str],
        requirements: Sequence[str],
    ) -> PinnedPackages:
        pinning = self._start(Interpreter(sys.executable), python)
        subject = f"the Python packages that are locked for {origin.name}"
        declaration = Declaration(lock, lines=tuple(index_options), is_settled=True, subject=subject)
        _resolve(pinning, declaration, provided={}, installed={}, replaceable=())
        self._add_missing(pinning, requirements, {**provided, **pinning.versions}, {})
        return pinning.result()

    def _add_missing(
        self,
        pinning: Pinning,
        requirements: Sequence[str],
        versions: Mapping[str, str],
        installed: Mapping[str, Package],
    ) -> None:
        if wanted := [line for line in requirements if not is_met(line, versions)]:
            _resolve(pinning, self._also_needed(wanted), versions, installed, map(_name_in, wanted))

    def for_lines(
        self, lines: Sequence[str], python: str, file: Path, provided: Mapping[str, str], *, may_replace: bool
    ) -> PinnedPackages:
        pinning = self._start(Interpreter(sys.executable), python)
        if lines:
            _resolve(
                pinning, Declaration(file, lines=tuple(lines)), provided, {}, provided if may_replace else ()
            )
        return pinning.result()

    def _best_of(self, pythons: Sequence[Interpreter], modules: Collection[str]) -> InstalledPackages:
        for python in pythons:
            self._evidence.watch(python.defining_paths)
        return best_of(pythons, modules)

    def _start(self, own: Interpreter, python: str, *, may_be_lent: bool = False) -> Pinning:
        """Starts on a job's packages. With `may_be_lent`, they will be all of this interpreter's."""
        self._evidence.watch(uv.settings_files(own.virtual_prefix))
        variables = uv.variables(self._scratch, own.virtual_prefix)
        local_uv = LocalUv("the job's packages", self._root, variables, own.executable, python)
        if not may_be_lent:
            return Pinning(self._scratch, local_uv, self._evidence, self._machines)
        digest = package_sources.installed_digest(own.version, own.path)
        builders = [machine for machine in self._machines if machine.own_packages != digest]
        # The agent of a private pool runs in Harvester's own environment, and lends the job that very one.
        is_lent = not builders if self._machines else own.virtual_prefix == Path(sys.prefix)
        may_ask = not is_lent or MemberFolder.for_commands().has_joined
        return Pinning(self._scratch, local_uv, self._evidence, builders, may_ask=may_ask, is_lent=is_lent)

    def _undeclared(
        self, own: InstalledPackages, modules: Collection[str], requirements: Collection[str]
    ) -> Pinning:
        may_be_lent = own.is_self_contained and all(map(own.meets, requirements))
        pinning = self._start(own.interpreter, own.interpreter.version, may_be_lent=may_be_lent)
        pinning.add_installed(own.needed_for(modules, whole=True))
        return pinning

    def _declared(
        self,
        submission: Submission,
        declaration: Declaration,
        own: InstalledPackages,
        modules: Collection[str],
        *,
        is_in_use: bool,
    ) -> tuple[Pinning, str]:
        """Pins a declaration and what a local run would have besides, and says where they come from."""
        from harvester.client.dependencies import resolving

        interpreter = own.interpreter
        source = os.path.relpath(declaration.file)
        python = resolving.python_for(declaration, interpreter.version, submission.project)
        installed = own.by_name if python == interpreter.version else {}
        pinning = self._start(interpreter, python)
        try:
            resolution = resolving.Resolution(declaration, submission.project, pinning, installed)
            resolution.add(is_in_use=is_in_use and bool(installed))
        except UvError as error:
            is_optional = not submission.usage.runs_python or (is_in_use and declaration.is_a_setup_script)
            if declaration.extras or not is_optional:
                raise
            self._evidence.expire_after(_FAILURE_LASTS_S)
            pinning = self._start(interpreter, interpreter.version)
            pinning.tell(f"{error}; the job runs without them")
            pinning.add_installed(own.needed_for(modules, whole=is_in_use))
            return pinning, interpreter.executable
        if not installed:
            if is_in_use and python != interpreter.version:
                pinning.tell(
                    f"{interpreter.executable} is Python {interpreter.version}, which the project rules "
                    f"out, so the job gets only what {source} lists"
                )
            return pinning, source
        # A script's own block stands for the whole environment, as it does under `uv run`.
        is_whole = is_in_use and not declaration.is_a_script_block
        local = own.needed_for(modules, whole=is_whole, apart_from=pinning.versions)
        if differences := _differences(pinning.versions, installed if is_in_use else {}):
            pinning.tell(f"{source} asks for other versions than you have installed: {some_of(differences)}")
        pinning.add_installed(local)
        return pinning, f"{source} and {interpreter.executable}" if local else source

    def _add_requirements(
        self, pinning: Pinning, own: InstalledPackages, requirements: Sequence[str]
    ) -> None:
        """Adds packages that the job needs besides: the installed ones, or else any that fit its others.

        As under `uv run --with`, a package that is asked for replaces the job's other version of it.
        """
        wanted = [line for line in requirements if not is_met(line, pinning.versions)]
        if not wanted:
            return
        if pinning.python == own.interpreter.version and all(map(own.meets, wanted)):
            names = own.with_requirements([_name_in(line) for line in wanted])
            needed = {name: own.by_name[name] for name in sorted(names)}
            if not _differences(pinning.versions, needed):
                pinning.add_installed([each for name, each in needed.items() if name not in pinning.versions])
                return
        _resolve(pinning, self._also_needed(wanted), pinning.versions, own.by_name, map(_name_in, wanted))

    def _also_needed(self, lines: Sequence[str]) -> Declaration:
        names = " and ".join(map(_name_in, lines))
        return Declaration(self._root / declared.LINES, lines=tuple(lines), is_settled=True, subject=names)


def _resolve(
    pinning: Pinning,
    declaration: Declaration,
    provided: Mapping[str, str],
    installed: Mapping[str, Package],
    replaceable: Iterable[str],
) -> None:
    """Adds a declaration's packages to those that are `provided`, whose versions are given by name.

    Only the `replaceable` ones may give way to another version. Those of them that are `installed` here are
    known with their extras.
    """
    from harvester.client.dependencies.locking import Placeholder
    from harvester.client.dependencies.resolving import Resolution

    versions = {packages.canonical(name): version for name, version in provided.items()}
    placeholders = {name: Placeholder(version, is_fixed=True) for name, version in versions.items()}
    for name in versions.keys() & map(packages.canonical, replaceable):
        if name in installed and installed[name].version == versions[name]:
            placeholders[name] = Placeholder.of(installed[name], installed)
        else:
            has_extras = any(_name_in(line) == name and "[" in line for line in declaration.lines)
            placeholders[name] = Placeholder(versions[name], None if has_extras else "")
    Resolution(declaration, declaration.file.parent, pinning, {}).add(provided=placeholders)


def _name_in(requirement: str) -> str:
    return packages.canonical(re.split(r"[^\w.-]", requirement.strip())[0])


def _differences(versions: Mapping[str, str], installed: Mapping[str, Package]) -> list[str]:
    return [
        f"{name} {version} (yours is {installed[name].version})"
        for name, version in sorted(versions.items())
        if name in installed and installed[name].version != version
    ]
