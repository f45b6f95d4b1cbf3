"""Reads an environment of a pixi workspace: from its lock file, or else by solving its manifest."""

import os
import re
import sys
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from harvester.client.dependencies.conda.channels import Channels
from harvester.client.dependencies.conda.contents import (
    Archive,
    Contents,
    LockedWheel,
    choose_subdir,
    own_subdir,
)
from harvester.client.dependencies.conda.memo import Memo
from harvester.client.dependencies.conda.pixi_manifest import Manifest
from harvester.client.dependencies.conda.solving import Problem, Solver
from harvester.errors import HarvesterError
from harvester.formatting.text import suggestion
from harvester.host.conda import condarc
from harvester.host.terminal import notice

LOCK = "pixi.lock"


def read(file: Path, environment: str, job_folder: Path, memo: Memo, channels: Channels) -> Contents:
    """Reads the environment of this name, given the workspace's manifest, or its lock file if it has none."""
    lock = file.with_name(LOCK)
    _use_settings(file.parent, channels)
    with _blaming(file, lock):
        manifest = Manifest(file, environment) if file != lock else None
        if manifest and not lock.exists():
            contents = _solve(manifest, memo, channels)
        else:
            contents = _read_lock(lock, environment, manifest, memo)
        contents = replace(contents, prefix=str(file.parent / ".pixi/envs" / environment))
        if not manifest:
            return contents
        scripts = _activation(manifest, contents.subdir, job_folder)
        return replace(contents, scripts=scripts, index_options=manifest.index_options(contents.subdir))


def _use_settings(workspace: Path, channels: Channels) -> None:
    """Takes the mirrors from pixi's settings."""
    home = Path.home()
    folders = (
        Path("C:/ProgramData/pixi" if sys.platform == "win32" else "/etc/pixi"),
        Path(os.environ.get("XDG_CONFIG_HOME") or home / ".config", "pixi"),
        Path(os.environ.get("PIXI_HOME") or home / ".pixi"),
        workspace / ".pixi",
    )
    mirrors: dict[str, list[str]] = {}
    for file in filter(os.path.isfile, (folder / "config.toml" for folder in folders)):
        try:
            mirrors |= tomllib.loads(condarc.read_text(file)).get("mirrors", {})
        except ValueError as error:
            raise HarvesterError(f"{file}: {error}") from None
    channels.use_mirrors(mirrors)


def _solve(manifest: Manifest, memo: Memo, channels: Channels) -> Contents:
    subdir = own_subdir()
    if manifest.platforms and subdir not in manifest.platforms:
        raise HarvesterError(
            f"{manifest.file.name} is not for {subdir}; add that platform, or run `pixi lock` for the others"
        )
    specs = manifest.specs(subdir)
    priority = manifest.channel_priority
    problem = Problem(manifest.file, specs, manifest.channels, subdir, priority, system=manifest.system)
    return Contents(subdir, Solver(memo, channels).solve(problem), requirements=manifest.requirements(subdir))


def _read_lock(lock: Path, environment: str, manifest: Manifest | None, memo: Memo) -> Contents:
    text = condarc.read_text(lock)
    question = (str(lock), environment, own_subdir(), text, manifest and condarc.read_text(manifest.file))

    def parse() -> Contents:
        contents = _parse_lock(condarc.parse_yaml(text, lock), environment, lock.parent)
        if manifest and (lacking := _unmet(manifest, contents)):
            raise HarvesterError(
                f"{LOCK} does not have {lacking}, which {manifest.file.name} asks for; run `pixi lock`"
            )
        return contents

    return memo.get(question, Contents, parse)


def _parse_lock(lock: dict[str, Any], environment: str, workspace: Path) -> Contents:
    environments = lock["environments"]
    if environment not in environments:
        hint = suggestion(environment, environments)
        raise HarvesterError(f"{LOCK} has no environment {environment!r}; {hint}, or run `pixi lock`")
    # From version 7 on, a platform may have a name of the user's choice.
    subdirs = {each["name"]: each.get("subdir", each["name"]) for each in lock.get("platforms", ())}
    listed = environments[environment].get("packages") or {own_subdir(): []}
    by_subdir = {subdirs.get(name, name): entries for name, entries in reversed(listed.items())}
    subdir = choose_subdir(by_subdir, LOCK)
    # Before version 6, a package has its address under `url` or `path`.
    keys = ("conda", "pypi", "url", "path")
    details = {each[key]: each for each in lock.get("packages") or () for key in keys if key in each}
    archives = []
    wheels = []
    for entry in by_subdir[subdir]:
        if location := entry.get("pypi"):
            each = details[location]
            wheels.append(
                LockedWheel(each["name"], each.get("version", ""), location, each.get("sha256", ""))
            )
        elif (location := entry.get("conda", "")).endswith((".conda", ".tar.bz2")):
            url = location if "://" in location else (workspace / location).resolve().as_uri()
            archives.append(
                Archive(url, details[location].get("sha256", ""), details[location].get("md5", ""))
            )
        else:
            raise HarvesterError(
                f"{LOCK} has a package that pixi builds from source; publish it to a channel, "
                "which may be a folder"
            )
    return Contents(subdir, tuple(archives), locked_wheels=tuple(wheels))


def _unmet(manifest: Manifest, contents: Contents) -> str | None:
    """Returns a dependency in the manifest that the lock file does not meet, if there is one."""
    from packaging.requirements import Requirement
    from rattler import BuildString, MatchSpec, PackageRecord

    from harvester.host.packages import canonical

    records = []
    for archive in contents.archives:
        build = BuildString(re.sub(r".*-|\.conda$|\.tar\.bz2$", "", archive.file))
        records.append(PackageRecord(archive.name, archive.version, build, 0, contents.subdir))
    for spec in manifest.specs(contents.subdir):
        try:
            wanted = MatchSpec(spec.rpartition("::")[2])
        except Exception as error:  # py-rattler's errors have no common base.
            raise HarvesterError(f"{manifest.file.name}: {spec}: {error}") from None
        if not spec.startswith("__") and not any(map(wanted.matches, records)):
            return spec.removesuffix(" *")
    versions = {canonical(each.name): each.version for each in contents.locked_wheels}
    # conda may provide a Python package under another name, so one that seems absent is no error.
    for needed in (Requirement(line) for line in manifest.requirements(contents.subdir) if line[0] != "-"):
        name = canonical(needed.name)
        version = versions.get(name)
        if version and not needed.marker and not needed.specifier.contains(version, prereleases=True):
            return str(needed)
        is_condas = any(name in canonical(archive.name) for archive in contents.archives)
        if version is None and not needed.marker and not is_condas:
            notice(f"{LOCK} has no package named {needed.name}; if the job lacks it, run `pixi lock`")
    return None


def with_activation(contents: Contents, file: Path, job_folder: Path, channels: Channels) -> Contents:
    """Adds what the manifest says of activation to an environment that pixi has installed."""
    _use_settings(file.parent, channels)
    if file.name == LOCK:
        return contents
    with _blaming(file):
        scripts = _activation(Manifest(file, Path(contents.prefix).name), contents.subdir, job_folder)
    return replace(contents, scripts=(*contents.scripts, *scripts))


@contextmanager
def _blaming(*files: Path) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, AttributeError, ValueError, RecursionError) as error:
        names = " or ".join(dict.fromkeys(file.name for file in files if file.exists()))
        raise HarvesterError(f"{names} is malformed ({error!r}); `pixi lock` says where") from None


def _activation(manifest: Manifest, subdir: str, job_folder: Path) -> tuple[str, ...]:
    files, variables = manifest.activation(subdir)
    texts = []
    for file in files:
        if not file.is_file():
            raise HarvesterError(f"{manifest.file.name} names the activation script {file}, which is missing")
        texts.append(condarc.read_text(file))
        if re.search(r"(?m)^\s*(source|\.)\s+(?!\"?\$\{?CONDA_PREFIX)", texts[-1]):
            notice(f"{file.name} runs before the job's files are there, so it cannot source any of them")
    return _exporting(manifest.own_variables(job_folder), subdir), *texts, _exporting(variables, subdir)


def _exporting(variables: dict[str, str], subdir: str) -> str:
    if subdir.startswith("win"):
        return "".join(f'@set "{name}={value}"\n' for name, value in variables.items())
    quoted = {name: str(value).replace('"', '\\"') for name, value in variables.items()}
    return "".join(f'export {name}="{value}"\n' for name, value in quoted.items())
