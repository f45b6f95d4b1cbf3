"""Reads the entries of a `pylock.toml` (PEP 751), which is also the form in which uv gives its answers."""

import platform
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from packaging.markers import InvalidMarker, Marker

from harvester.client.dependencies.index import IndexFile
from harvester.client.dependencies.pinning import with_marker
from harvester.errors import HarvesterError
from harvester.host import packages, wheel_tags

_TRUE = "python_version >= '0'"
_FALSE = "python_version < '0'"
_MEMBERSHIP = re.compile(r"""["']([^"']+)["']\s*(not\s+)?in\s+(extras|dependency_groups)\b""")
_OPERAND = r"""(?:"[^"]*"|'[^']*'|[\w.]+)"""
_COMPARISON = re.compile(rf"{_OPERAND}\s*(?:[<>=!~]=*|\bnot\s+in\b|\bin\b)\s*{_OPERAND}")


class Release(NamedTuple):
    """A version of a package that the resolver found on some index, or in a `--find-links` folder."""

    name: str
    version: str
    marker: str | None
    file: IndexFile
    """This is the file that this machine would install."""
    hashes: list[str]
    """These are the hashes of that file, and of the files beside it for other platforms."""

    @property
    def pin(self) -> str:
        return with_marker(f"{self.name}=={self.version}", self.marker)


def selected_entries(lock: dict[str, Any], extras: Collection[str]) -> list[dict[str, Any]]:
    """Returns the entries for these extras and the default groups. Their markers then speak of neither."""
    chosen = {
        "extras": set(map(packages.canonical, extras)),
        "dependency_groups": set(map(packages.canonical, lock.get("default-groups", ()))),
    }

    def decide(membership: re.Match[str]) -> str:
        is_member = packages.canonical(membership[1]) in chosen[membership[3]]
        return _TRUE if is_member != bool(membership[2]) else _FALSE

    entries = []
    for entry in lock.get("packages", ()):
        marker, count = _MEMBERSHIP.subn(decide, entry.get("marker", ""))
        # A marker has no "not", so these two cases are the best and the worst for it on any platform.
        if count and not _holds_if_the_rest_is(marker, _TRUE):
            continue
        if count and _holds_if_the_rest_is(marker, _FALSE):
            marker = ""
        entries.append(entry | {"name": packages.canonical(entry["name"]), "marker": marker or None})
    return [entry for entry in entries if entry["name"] != packages.HARVESTER]


def _holds_if_the_rest_is(marker: str, value: str) -> bool:
    assumed = _COMPARISON.sub(lambda each: each[0] if each[0] in (_TRUE, _FALSE) else value, marker)
    return applies_here(assumed, "3.0")


def applies_here(marker: str | None, python: str) -> bool:
    """Tells whether a marker holds on this machine, for a minor version of Python."""
    if not marker:
        return True
    is_ours = platform.python_version().startswith(f"{python}.")
    full_version = platform.python_version() if is_ours else f"{python}.99"
    try:
        return Marker(marker).evaluate({"python_version": python, "python_full_version": full_version})
    except InvalidMarker:
        raise HarvesterError(f"the marker {marker!r} of a package is malformed") from None


def release_of(entry: dict[str, Any], lock: Path, python: str, allowed: Collection[str] | None) -> Release:
    """Describes an entry that has wheels or a source package. The user has written the `allowed` hashes."""
    name = entry["name"]
    listed = [*entry.get("wheels", ()), *filter(None, [entry.get("sdist")])]
    if not listed:
        raise HarvesterError(f"{lock.name} does not say where {name} comes from")
    files = [file_of(each, lock.parent) for each in listed]
    files = [file for file in files if allowed is None or file.sha256 in allowed]
    if not files:
        raise HarvesterError(
            f"{name} {entry['version']} on the package index is not the package that was locked, "
            "by its hash; name the index that it came from in the project's files, or lock again"
        )
    best = min(files, key=lambda file: _rank(file, python))
    if not best.sha256:
        raise HarvesterError(f"{lock.name} has no SHA-256 hash for {name}; lock again")
    beside = (file for file in files if file.origin == best.origin)
    hashes = [file.sha256 for file in beside if file.sha256 and (file == best or file.serves_python(python))]
    return Release(name, entry["version"], entry["marker"], best, hashes)


def _rank(file: IndexFile, python: str) -> int:
    """Orders files as an installer would: fitting wheels, the source package, and other wheels."""
    ranks = wheel_tags.ranks_for(python)
    source = len(ranks)
    return min((ranks.get(tag, source + 1) for tag in file.tags), default=source)


def file_of(entry: dict[str, Any], base: Path) -> IndexFile:
    url = entry.get("url") or (base / entry["path"]).resolve().as_uri()
    return IndexFile(url, entry.get("hashes", {}).get("sha256"))
