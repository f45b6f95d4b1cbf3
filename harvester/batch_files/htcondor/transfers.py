"""Reads the lists of files that go into a task's scratch folder, and that come out of it."""

import os
import re
from urllib.parse import unquote, urlsplit

from harvester.batch_files.htcondor.submitter import Submitter
from harvester.errors import HarvesterError
from harvester.formatting.text import clip

Pairs = tuple[tuple[str, str], ...]

_URL = re.compile(r"[A-Za-z][\w+.-]+://")
_REMAP = re.compile(r"(?:\\.|[^;\\])+")
_REMAP_PARTS = re.compile(r"((?:\\.|[^=\\])*)=(.*)", re.DOTALL)


def listed(text: str) -> list[str]:
    """Only commas separate names, so a name may hold a space."""
    if len(text) > 1 and text[0] == text[-1] == '"':
        text = text[1:-1]
    return [name for each in text.split(",") if (name := each.strip())]


def local_path(name: str, folder: str) -> str:
    """Returns the absolute path that a name or a `file://` URL stands for."""
    if "://" in name and _URL.match(name):
        if not name.startswith(("file:///", "file://localhost/")):
            raise HarvesterError(
                f"Harvester does not transfer {clip(name, 200)!r}, which is a URL; name a file on this "
                "machine instead, and download or upload it yourself"
            )
        return unquote(urlsplit(name).path)
    return name if os.path.isabs(name) else f"{folder}{os.sep}{name}"


def inputs_of(submitter: Submitter, preserves_paths: bool, text: str, folder: str) -> Pairs:
    """A name that ends in a slash stands for a folder's contents."""
    inputs = []
    for name in listed(text):
        path = local_path(name, folder)
        if not submitter.has_input(path):
            has_pattern = re.search("[*?]", name)
            cure = "patterns are not expanded" if has_pattern else "commas separate the names"
            raise HarvesterError(
                f"the input {clip(name, 200)!r} does not exist; correct the list, where {cure}"
            )
        if preserves_paths and not os.path.isabs(name) and not _URL.match(name):
            landing = _inside_scratch(name)
        else:
            landing = os.path.basename(path)
        inputs.append((path, "" if landing in (".", "..") else landing))
    return tuple(inputs)


def outputs_of(text: str) -> tuple[str, ...] | None:
    if not text:
        return None
    names = listed(text)
    for name in names:
        _inside_scratch(name)
        if "*" in name:
            raise HarvesterError(f"{clip(name, 200)!r} is a pattern; name each output, or a folder of them")
    return tuple(names)


def _inside_scratch(name: str) -> str:
    inside = os.path.normpath(name)
    if os.path.isabs(inside) or inside.partition(os.sep)[0] == "..":
        raise HarvesterError(
            f"{clip(name, 200)!r} would lie outside the job's scratch folder; write a path inside it"
        )
    return inside


def remaps_of(text: str, folder: str) -> Pairs:
    """Reads `"name = path; name = path"`, in which a backslash protects `=` and `;`."""
    if not text:
        return ()
    if len(text) < 2 or text[0] != '"' or text[-1] != '"':
        raise HarvesterError('remaps need double quotes; write them like "a.txt = out/a.txt; b = c"')
    remaps = []
    for entry in filter(str.strip, _REMAP.findall(text[1:-1])):
        found = _REMAP_PARTS.fullmatch(entry)
        if not (found and found[1].strip() and found[2].strip()):
            raise HarvesterError(f"{clip(entry, 200)!r} is not a remap; write it like NAME = PATH")
        name, place = (each.strip().replace("\\;", ";").replace("\\=", "=") for each in found.groups())
        remaps.append((name, local_path(place, folder)))
    return tuple(remaps)


def with_paths_preserved(outputs: tuple[str, ...] | None, remaps: Pairs, folder: str) -> Pairs:
    """Adds a remap for each output that is to keep its relative path."""
    remapped = {os.path.normpath(name) for name, _ in remaps}
    paths = (os.path.normpath(name) for name in outputs or () if "/" in name)
    return (*remaps, *((path, os.path.join(folder, path)) for path in paths if path not in remapped))
