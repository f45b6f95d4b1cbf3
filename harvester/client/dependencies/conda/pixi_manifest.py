"""Reads what one environment of a pixi workspace asks for, from `pixi.toml` or `pyproject.toml`."""

import os
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harvester.errors import HarvesterError
from harvester.formatting.text import suggestion
from harvester.host.conda import condarc

DEFAULT = "default"

_Table = dict[str, Any]
_DEPENDENCY_TABLES = ("dependencies", "host-dependencies", "build-dependencies")
_INDEX_OPTIONS = {"index-url": "--index-url", "extra-index-urls": "--extra-index-url"}


class Manifest:
    """One environment of a manifest. A value of the wrong type raises one of Python's own errors."""

    def __init__(self, file: Path, environment: str) -> None:
        self.file = file
        self.environment = environment
        try:
            whole = tomllib.loads(condarc.read_text(file))
        except ValueError as error:
            raise HarvesterError(f"{file.name}: {error}") from None
        is_shared = file.name == "pyproject.toml"
        self._pixi: _Table = whole["tool"]["pixi"] if is_shared else whole
        self._python_project: _Table = whole.get("project", {}) if is_shared else {}
        self._groups: _Table = self._python_project.get("optional-dependencies", {})
        self._groups |= whole.get("dependency-groups", {})
        self._workspace: _Table = self._pixi.get("workspace") or self._pixi.get("project", {})
        self._features = dict(self._chosen_features())

    def _chosen_features(self) -> Iterator[tuple[str, _Table]]:
        """Yields the environment's features by name, the one that counts most first."""
        known = {DEFAULT: [], **self._pixi.get("environments", {})}
        if self.environment not in known:
            hint = suggestion(self.environment, known)
            raise HarvesterError(f"{self.file.name} has no environment {self.environment!r}; {hint}")
        chosen = known[self.environment]
        chosen = chosen if isinstance(chosen, dict) else {"features": chosen}
        defined = self._pixi.get("feature", {})
        for name in chosen.get("features", ()):
            if name not in defined and name not in self._groups:
                raise HarvesterError(f"{self.file.name} has no feature {name!r}")
            yield name, defined.get(name, {})
        if not chosen.get("no-default-feature"):
            yield DEFAULT, self._pixi

    @property
    def platforms(self) -> list[str]:
        lists = [each["platforms"] for each in self._features.values() if "platforms" in each]
        lists = lists or [self._workspace.get("platforms", [])]
        first, *others = (
            [each if isinstance(each, str) else each["platform"] for each in one] for one in lists
        )
        return [platform for platform in first if all(platform in other for other in others)]

    @property
    def channels(self) -> tuple[str, ...]:
        tables = (*self._features.values(), self._workspace)
        listed = [each for table in tables for each in table.get("channels", ())]
        ranked = [each if isinstance(each, dict) else {"channel": each} for each in listed]
        ranked.sort(key=lambda each: -each.get("priority", 0))
        return tuple(dict.fromkeys(each["channel"] for each in ranked))

    @property
    def channel_priority(self) -> str:
        tables = (*self._features.values(), self._workspace)
        return str(
            next((each["channel-priority"] for each in tables if "channel-priority" in each), "strict")
        )

    @property
    def system(self) -> dict[str, str]:
        """Returns the virtual packages that it lets the solver assume."""
        stated = (each.get("system-requirements", {}).get("cuda") for each in self._features.values())
        return {"__cuda": str(cuda)} if (cuda := next(filter(None, stated), None)) else {}

    def specs(self, subdir: str) -> tuple[str, ...]:
        """Returns its conda dependencies, as conda spells them."""
        specs = [self._spec(name, wanted) for name, wanted in self._entries(_DEPENDENCY_TABLES, subdir)]
        names_python = any(re.match(r"(.*::)?python\b(?!-)", spec) for spec in specs)
        if self._python_project and DEFAULT in self._features and not names_python:
            specs.append(f"python {self._python_project.get('requires-python', '*').replace(' ', '')}")
        return tuple(specs)

    def _spec(self, name: str, wanted: str | _Table) -> str:
        if isinstance(wanted, str):
            return f"{name} {wanted}"
        if wanted.keys() & {"path", "git", "url"}:
            raise HarvesterError(
                f"{self.file.name} takes {name} from a source of its own; publish it to a channel, "
                "which may be a folder"
            )
        channel = f"{wanted['channel']}::" if "channel" in wanted else ""
        version = wanted.get("version", "*").replace(" ", "")
        return f"{channel}{name} {version} {wanted.get('build', '')}".strip()

    def requirements(self, subdir: str) -> tuple[str, ...]:
        """Returns its PyPI dependencies, as lines of a requirements file."""
        lines = [self._requirement(*entry) for entry in self._entries(("pypi-dependencies",), subdir)]
        for name in self._features:
            lines += self._python_project.get("dependencies", ()) if name == DEFAULT else self._group(name)
        return tuple(lines)

    def _group(self, name: str) -> Iterator[str]:
        for each in self._groups.get(name, ()):
            yield from [each] if isinstance(each, str) else self._group(each["include-group"])

    def _requirement(self, name: str, wanted: str | _Table) -> str:
        wanted = {"version": wanted} if isinstance(wanted, str) else wanted
        extras = f"[{','.join(wanted['extras'])}]" if wanted.get("extras") else ""
        if "path" in wanted:
            place = (self.file.parent / wanted["path"]).resolve()
            return f"-e {place.as_uri()}{extras}" if place.is_dir() else f"{name}{extras} @ {place.as_uri()}"
        if "git" in wanted:
            revision = next((f"@{wanted[key]}" for key in ("rev", "tag", "branch") if key in wanted), "")
            inner = f"#subdirectory={wanted['subdirectory']}" if "subdirectory" in wanted else ""
            return f"{name}{extras} @ git+{wanted['git'].removeprefix('git+')}{revision}{inner}"
        if "url" in wanted:
            return f"{name}{extras} @ {wanted['url']}"
        version = wanted.get("version", "*")
        return name + extras + ("" if version == "*" else version)

    def index_options(self, subdir: str) -> tuple[str, ...]:
        """Returns where its PyPI dependencies come from, as lines of a requirements file."""
        entries = self._entries(("pypi-dependencies",), subdir)
        own = (wanted["index"] for _, wanted in entries if isinstance(wanted, dict) and "index" in wanted)
        lines = [f"--extra-index-url {index}" for index in own]
        for table in (*self._features.values(), self._workspace):
            options = table.get("pypi-options", {})
            for key, flag in _INDEX_OPTIONS.items():
                places = options.get(key, [])
                lines += (f"{flag} {place}" for place in ([places] if isinstance(places, str) else places))
            for link in options.get("find-links", ()):
                place = link.get("url") or (self.file.parent / link["path"]).resolve().as_uri()
                lines.append(f"--find-links {place}")
        return tuple(dict.fromkeys(lines))

    def activation(self, subdir: str) -> tuple[list[Path], dict[str, str]]:
        """Returns its activation scripts, and the variables to set after them, which a shell expands."""
        scripts: list[Path] = []
        variables: dict[str, str] = {}
        for feature in reversed(self._features.values()):
            tables = [target.get("activation", {}) for target in _targets(feature, subdir)]
            names: list[str] = next(
                (table["scripts"] for table in reversed(tables) if "scripts" in table), []
            )
            scripts += (self.file.parent / name for name in names)
            for table in tables:
                variables |= table.get("env", {})
        return scripts, variables

    def own_variables(self, job_folder: Path) -> dict[str, str]:
        """Returns what pixi itself sets. An activation script finds the job's folder as its current one."""
        here = "%CD%" if os.name == "nt" else "$PWD"
        way_up = os.path.relpath(self.file.parent, job_folder)
        root = here if way_up == "." else os.path.join(here, way_up)
        project = self._python_project | self._workspace
        return {
            "PIXI_PROJECT_ROOT": root,
            "PIXI_PROJECT_MANIFEST": os.path.join(root, self.file.name),
            "PIXI_PROJECT_NAME": project.get("name", self.file.parent.name),
            "PIXI_PROJECT_VERSION": project.get("version", "NO_VERSION_SPECIFIED"),
            "PIXI_ENVIRONMENT_NAME": self.environment,
        }

    def _entries(self, keys: tuple[str, ...], subdir: str) -> Iterator[tuple[str, Any]]:
        """Yields the dependencies of every feature. Within one, a target's replace those of the same name."""
        for feature in self._features.values():
            merged: _Table = {}
            for target in _targets(feature, subdir):
                for key in keys:
                    merged |= target.get(key, {})
            yield from merged.items()


def _targets(feature: _Table, subdir: str) -> list[_Table]:
    """Lists the parts of a feature that apply to a platform, the most specific last."""
    system = subdir.partition("-")[0]
    names = (system, subdir) if system == "win" else ("unix", system, subdir)
    targets = feature.get("target", {})
    return [feature, *(targets[name] for name in names if name in targets)]
