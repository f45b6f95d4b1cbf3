"""Copies pip's requirements files into a form that uv accepts. uv takes no repository as editable."""

import os
import re
import urllib.parse
from collections.abc import Collection
from pathlib import Path

from harvester.client.dependencies import declared
from harvester.host.packages import canonical
from harvester_checkpoint.store.blobs import digest_of

EDITABLE_REPOSITORY = re.compile(r"(?m)^[ \t]*(?:-e|--editable)[ \t=]*(?:([\w.,\[\]-]+) *@ *)?(git\+\S+)")
_FILE_OPTION = re.compile(
    r"(?m)^[ \t]*(-[rcf]|--requirement|--constraint|--find-links)[ \t=]*([^\r\n]+?)(?=[ \t]+#|[ \t]*\r?$)"
)


class RequirementCopies:
    def __init__(self, into: Path, installed: Collection[str]) -> None:
        """Takes the names of the packages that are installed from a repository, and so need no fetching."""
        self._into = into
        self._installed = installed

    def of_file(self, file: Path) -> Path:
        copy = self._copy_for(file.resolve())
        return copy if copy.exists() else self.of_text(declared.text_of(file), file)

    def of_text(self, text: str, file: Path) -> Path:
        """Writes requirements that stand in `file`, and copies all the files that they include."""
        copy = self._copy_for(file.resolve())
        copy.touch()  # Files may include each other.
        text = EDITABLE_REPOSITORY.sub(self._not_editable, re.sub(r"\\\r?\n", " ", text))
        text = _FILE_OPTION.sub(lambda option: self._with_full_path(option, file.parent), text)
        copy.write_text(text, encoding="utf-8")
        return copy

    def _copy_for(self, file: Path) -> Path:
        return self._into / f"{digest_of(bytes(file))[:4].hex()}-{file.stem}.txt"

    def _not_editable(self, line: re.Match[str]) -> str:
        url, _, fragment = line[2].partition("#")
        details = dict(urllib.parse.parse_qsl(fragment))
        name = line[1] or details.get("egg", "")
        if canonical(name.partition("[")[0]) in self._installed:
            return name
        inner = f"#subdirectory={details['subdirectory']}" if "subdirectory" in details else ""
        return f"{name} @ {url}{inner}" if name else url + inner

    def _with_full_path(self, option: re.Match[str], folder: Path) -> str:
        path = folder / os.path.expandvars(option[2].strip("\"'"))
        if "://" in option[2]:
            return option[0]
        if option[1] in ("-f", "--find-links"):
            return f"{option[1]} {path.absolute().as_uri()}"
        return f"{option[1]} {self.of_file(path).name if path.is_file() else path}"
