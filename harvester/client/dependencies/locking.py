"""Has uv choose the versions for a declaration, and keeps the installed ones wherever they fit.

An installed package may be on no index, or differ from its namesake there. So the resolver is given a
*placeholder* for it: a wheel that holds only its metadata. A placeholder is taken away again if it conflicts.
"""

import re
import zipfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from packaging.version import InvalidVersion, Version

from harvester.client.dependencies import declared, requirement_files
from harvester.client.dependencies.declared import Declaration
from harvester.client.dependencies.local_uv import LocalUv, UvError
from harvester.host.packages import Package, canonical

PLACEHOLDERS = "placeholders"
"""They lie in a folder of this name."""


class Placeholder(NamedTuple):
    version: str
    metadata: str | None = ""
    """These lines of its metadata say what it requires. With None, the index is asked for them."""
    is_fixed: bool = False
    """No other version may take its place."""

    @classmethod
    def of(cls, package: Package, installed: Collection[str]) -> "Placeholder":
        lines = [f"Provides-Extra: {extra}" for extra in package.extras]
        for requirement in package.distribution.requires or ():
            direct = re.fullmatch(r"(([\w.-]+)[^@;]*)@ *\S+( +;.*)?", requirement)
            if direct and canonical(direct[2]) in installed:
                requirement = direct[1] + (direct[3] or "")
            lines.append(f"Requires-Dist: {requirement}")
        return cls(package.version, "\n".join(lines))


class Locker:
    """Makes the `pylock.toml` for one declaration, in a scratch folder."""

    def __init__(
        self, declaration: Declaration, local_uv: LocalUv, installed: Mapping[str, Package], scratch: Path
    ) -> None:
        self._declaration = declaration
        self._uv = local_uv
        self._installed = installed
        self._scratch = scratch
        self._lock = scratch / "pylock.toml"
        self._extra_flags = [f"--extra={extra}" for extra in declaration.extras]

    def lock(self, placeholders: Mapping[str, Placeholder]) -> Path:
        if self._declaration.file.name == "pylock.toml":
            return self._declaration.file
        if self._declaration.file.name == "uv.lock":
            flags = ("--quiet", "--frozen", "--no-dev", "--python", self._uv.executable, *self._extra_flags)
            self._uv.run("export", *flags, "--output-file", self._lock)
            return self._lock
        placeholders = {name: each for name, each in placeholders.items() if _is_valid(each.version)}
        while True:
            try:
                return self._compile_for_any_platform(placeholders)
            except UvError as error:
                blamed = [
                    name
                    for name, placeholder in placeholders.items()
                    if not placeholder.is_fixed and declared.mentions(error.output, name)
                ]
                if not blamed or error.is_the_networks:
                    raise
                for name in blamed:
                    del placeholders[name]

    def is_met_already(self) -> bool:
        """Tells, without the network, whether the installed packages are all that the declaration asks."""
        flags = ("--quiet", "--check", "--offline", "--no-build", "--python", self._uv.executable)
        try:
            self._uv.run("pip", "install", *flags, *self._source_flags("-r"))
        except UvError:
            return False
        return True

    def _compile_for_any_platform(self, placeholders: Mapping[str, Placeholder]) -> Path:
        try:
            return self._compile(placeholders, "--universal")
        except UvError as error:
            if error.is_the_networks and not placeholders:
                raise
            # What only other platforms need may be all that the index lacks.
            return self._compile(placeholders)

    def _compile(self, placeholders: Mapping[str, Placeholder], *flags: str) -> Path:
        lines = [*self._declaration.constraints]
        lines += (self._constraint_for(name, each) for name, each in placeholders.items())
        (constraints := self._scratch / "constraints.txt").write_text("\n".join(lines), encoding="utf-8")
        # uv prefers the versions in its output file.
        preferred = ", ".join(
            f'{{name = "{each.name}", version = "{each.version}"}}'
            for each in self._installed.values()
            if not each.is_local
        )
        self._lock.write_text(f'lock-version = "1.0"\ncreated-by = "harvester"\npackages = [{preferred}]\n')
        options = (*flags, *self._uv.python_flags, "-c", str(constraints), "--output-file", str(self._lock))
        self._uv.run("pip", "compile", "--quiet", *options, *self._source_flags())
        return self._lock

    def _source_flags(self, *before_each: str) -> list[str]:
        """Returns the words that give uv the declaration."""
        declaration = self._declaration
        root = self._uv.folder
        from_repositories = [name for name, package in self._installed.items() if package.is_local]
        copies = requirement_files.RequirementCopies(self._scratch, from_repositories)
        texts = declared.texts_of(declaration, root).values()
        if declaration.lines:
            sources = [copies.of_text("\n".join(declaration.lines), root / declared.LINES)]
        elif declaration.file.suffix == ".txt" and any(
            map(requirement_files.EDITABLE_REPOSITORY.search, texts)
        ):
            sources = [copies.of_file(declaration.file)]
        else:
            sources = [declaration.file]
        flags = []
        if declaration.extras_in:
            sources = list(dict.fromkeys([*sources, declaration.extras_in]))
            flags = self._extra_flags
        return [*flags, *(word for source in sources for word in (*before_each, str(source.absolute())))]

    def _constraint_for(self, name: str, placeholder: Placeholder) -> str:
        if placeholder.metadata is None:
            return f"{name}=={placeholder.version}"
        stem = f"{name.replace('-', '_')}-{Version(placeholder.version)}"
        wheel = self._scratch / PLACEHOLDERS / f"{stem}-py3-none-any.whl"
        if not wheel.exists():
            wheel.parent.mkdir(exist_ok=True)
            head = f"Metadata-Version: 2.1\nName: {name}\nVersion: {placeholder.version}\n"
            with zipfile.ZipFile(wheel, "w") as archive:
                archive.writestr(f"{stem}.dist-info/METADATA", f"{head}{placeholder.metadata}\n")
        return f"{name} @ {wheel.as_uri()}"


def _is_valid(version: str) -> bool:
    try:
        Version(version)
    except InvalidVersion:
        return False
    return True
