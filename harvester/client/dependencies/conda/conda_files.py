"""Reads `environment.yml`, conda-lock's file, and the two kinds of list that `conda list` writes."""

import os
import re
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct

from harvester.client.dependencies.conda import installed
from harvester.client.dependencies.conda.channels import Channels
from harvester.client.dependencies.conda.contents import (
    Archive,
    Contents,
    LockedWheel,
    choose_subdir,
    own_subdir,
    subdir_of,
)
from harvester.client.dependencies.conda.memo import Memo
from harvester.client.dependencies.conda.solving import Problem, Solver
from harvester.errors import HarvesterError
from harvester.host.conda import condarc
from harvester.model import CONDA_FORGE

_EXPLICIT_LINE = re.compile(
    r"(?P<url>.+\.(conda|tar\.bz2))(#((sha256:)?(?P<sha256>[0-9a-f]{64})|(md5:)?(?P<md5>[0-9a-f]{32})))?"
)

_Shape = TypeVar("_Shape")


class EnvironmentFile(Struct):
    name: str = ""
    channels: tuple[str, ...] = ()
    dependencies: tuple[str | dict[str, tuple[str, ...] | str], ...] = ()
    variables: dict[str, str] = {}


class _Locked(Struct):
    name: str
    manager: str
    platform: str
    url: str
    version: str = ""
    hash: dict[str, str] = {}
    category: str = "main"


class _CondaLock(Struct):
    package: tuple[_Locked, ...]


def shaped(written: object, shape: type[_Shape], file: Path) -> _Shape:
    try:
        return msgspec.convert(written, shape)
    except msgspec.ValidationError as error:
        raise HarvesterError(f"{file.name}: {error}") from None


def environment_file(file: Path, memo: Memo) -> EnvironmentFile:
    text = condarc.read_text(file)

    def parse() -> EnvironmentFile:
        written = condarc.parse_yaml(text, file)
        return shaped({key: value for key, value in written.items() if value}, EnvironmentFile, file)

    return memo.get(("environment.yml", text), EnvironmentFile, parse)


def read_environment(file: Path, memo: Memo, channels: Channels) -> Contents:
    written = environment_file(file, memo)
    specs = [each for each in written.dependencies if isinstance(each, str) and each]
    requirements: list[str] = []
    for section in (each for each in written.dependencies if isinstance(each, dict)):
        for key, value in section.items():
            if key == "pip" and not isinstance(value, str):
                requirements += (re.sub(r"^(-[rc] +)file:(?!/)", r"\1", line) for line in value)
            elif key == f"sel({own_subdir().partition('-')[0]})" or (key == "sel(unix)" and os.name != "nt"):
                specs += [value] if isinstance(value, str) else value
            elif not key.startswith("sel(") and (key, value) != ("pip", ""):
                raise HarvesterError(f"{file.name}: `{key}:` is neither a package nor a list under `pip:`")
    if not (specs or requirements):
        raise HarvesterError(f"{file.name} lists no packages; put them under `dependencies:`")
    if requirements and not any(re.match(r"(.*::)?(python|pip)(?![\w.-])", spec) for spec in specs):
        specs.append("pip")
    prefix = installed.named(written.name, file.parent) if written.name not in ("", "base") else None
    archives = Solver(memo, channels).solve(_problem(file, specs, written.channels, channels, prefix))
    return Contents(
        own_subdir(), archives, written.variables, prefix=str(prefix or ""), requirements=tuple(requirements)
    )


def read_list(file: Path, memo: Memo, channels: Channels) -> Contents:
    """Reads what `conda list` writes with `--explicit` or with `--export`."""
    text = condarc.read_text(file)
    stated = re.search(r"(?m)^# platform: *(\S+)", text)
    lines = {number: line.strip() for number, line in enumerate(text.split("\n"), 1)}
    listed = {number: line for number, line in lines.items() if line and not line.startswith(("#", "@"))}
    if "@EXPLICIT" not in lines.values():
        of_pip = [line for line in listed.values() if line.endswith("=pypi_0")]
        specs = [line for line in listed.values() if line not in of_pip]
        archives = Solver(memo, channels).solve(_problem(file, specs, (), channels, None))
        requirements = ("==".join(line.split("=")[:2]) for line in of_pip)
        return Contents(own_subdir(), archives, requirements=tuple(requirements))
    archives = tuple(_explicit(line, number, file) for number, line in listed.items())
    # conda-lock adds what pip is to install as comments.
    wheels = re.findall(r"(?m)^# pip (\S+) @ (\S+?)(?:#sha256=(\w+))?$", text)
    return Contents(
        subdir_of(archives, stated[1] if stated else ""),
        archives,
        locked_wheels=tuple(LockedWheel(name, "", url, sha256) for name, url, sha256 in wheels),
    )


def _explicit(line: str, number: int, file: Path) -> Archive:
    if not (match := _EXPLICIT_LINE.fullmatch(line)):
        raise HarvesterError(f"{file.name}, line {number}: this is not the address of a conda package")
    url = os.path.expandvars(match["url"])
    if "://" not in url:
        url = (file.parent / os.path.expanduser(url)).resolve().as_uri()
    return Archive(url, match["sha256"] or "", match["md5"] or "")


def _problem(
    file: Path, specs: list[str], named: tuple[str, ...], channels: Channels, prefix: Path | None
) -> Problem:
    """Adds the channels of the user's settings, as conda does unless the file says `nodefaults`."""
    settings = channels.settings
    names = [name for name in named if name != "nodefaults"]
    names += () if "nodefaults" in named else settings.channels
    chosen = tuple(dict.fromkeys(name for name in names if name != "nodefaults")) or (CONDA_FORGE,)
    priority = settings.channel_priority.lower()
    return Problem(file, tuple(specs), chosen, own_subdir(), priority, adds_pip=True, installed_at=prefix)


def read_lock(file: Path, memo: Memo) -> Contents:
    text = condarc.read_text(file)
    return memo.get(("conda-lock", own_subdir(), text), Contents, lambda: _parse_lock(text, file))


def _parse_lock(text: str, file: Path) -> Contents:
    lock = shaped(condarc.parse_yaml(text, file), _CondaLock, file)
    subdir = choose_subdir(sorted({each.platform for each in lock.package}), file.name)
    # `conda-lock install` takes these two categories unless it is told otherwise.
    here = (each for each in lock.package if each.platform == subdir and each.category in ("main", "dev"))
    archives = {}
    wheels = {}
    for each in here:
        sha256 = each.hash.get("sha256", "")
        if each.manager == "conda":
            archives[each.name] = Archive(each.url, sha256, each.hash.get("md5", ""))
        else:
            wheels[each.name] = LockedWheel(each.name, each.version, each.url, sha256)
    return Contents(subdir, tuple(archives.values()), locked_wheels=tuple(wheels.values()))
