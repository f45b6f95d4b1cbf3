"""Reads what a project's own files say about where its packages come from."""

import os
import re
import urllib.parse
from pathlib import Path
from typing import Any

from harvester.client.dependencies import declared
from harvester.client.dependencies.declared import Declaration
from harvester.host import uv

_OPTION = re.compile(r"(?m)^[ \t]*(-i|--index-url|--extra-index-url)[ \t=]*[\"']?([^\s\"']+)")
_HOST = re.compile(r"https?://([^\s\"'/]+)")
_PUBLIC_HOSTS = ("pypi.org", "pypi.python.org")


class ProjectIndexes:
    """The indexes that a project names, in the form that uv takes them."""

    def __init__(self, declaration: Declaration, root: Path) -> None:
        self._root = root
        self._default: str | None = None
        self._extra: list[str] = []
        texts = declared.texts_of(declaration, root)
        text = os.path.expandvars("\n".join(texts.values()))
        self._hosts = _HOST.findall(text)
        for file, written in texts.items():
            if file.suffix not in (".toml", ".py"):
                self._read_requirements(os.path.expandvars(written))
        tool = declared.read(root / "pyproject.toml").get("tool", {})
        self._read_uv_settings(declared.inline_metadata(declaration.file).get("tool", {}).get("uv", {}))
        self._read_uv_settings(declared.read(root / "uv.toml") or tool.get("uv", {}))
        sources = [*tool.get("poetry", {}).get("source", ()), *tool.get("pdm", {}).get("source", ())]
        sources += declared.read(root / "Pipfile.lock").get("_meta", {}).get("sources", ())
        for source in sources:
            self._read_source(source)

    def ahead_of(self, variables: dict[str, str]) -> dict[str, str]:
        """Returns uv's variables with these indexes first. Left alone, uv would prefer the machine's."""
        chosen = dict(variables)
        first = [*self._extra]
        if self._default:
            chosen.pop("UV_INDEX_URL", None)
            chosen["UV_DEFAULT_INDEX"] = self._default
            first.append(self._default)
        if first:
            chosen["UV_INDEX"] = " ".join([*first, *chosen.get("UV_INDEX", "").split()])
        return chosen

    def with_login(self, url: str) -> str:
        """Puts back the login that the project gives for an address's host, which lock files leave out."""
        parts = urllib.parse.urlsplit(url)
        netloc = next((each for each in self._hosts if each.endswith(f"@{parts.netloc}")), parts.netloc)
        return parts._replace(netloc=netloc).geturl()

    def _read_requirements(self, text: str) -> None:
        for option, address in _OPTION.findall(text):
            self._add(address, is_default=option != "--extra-index-url")

    def _read_uv_settings(self, settings: dict[str, Any]) -> None:
        for index in settings.get("index", ()):
            if not index.get("explicit") and index.get("format") != "flat":
                self._add(index["url"], index.get("name"), is_default=bool(index.get("default")))
        for address in (
            *settings.get("extra-index-url", ()),
            *settings.get("pip", {}).get("extra-index-url", ()),
        ):
            self._add(address)
        if default := uv.default_index_in(settings):
            self._add(default, is_default=True)

    def _read_source(self, source: dict[str, Any]) -> None:
        """Takes in a source of Poetry, PDM or Pipenv."""
        if "url" not in source or source.get("type") == "find_links":
            return
        address = os.path.expandvars(source["url"])
        if "username" in source:
            login = (os.path.expandvars(source.get(key, "")) for key in ("username", "password"))
            quoted = ":".join(urllib.parse.quote(word, safe="") for word in login)
            address = address.replace("://", f"://{quoted}@", 1)
        self._add(address)

    def _add(self, address: str, name: str | None = None, *, is_default: bool = False) -> None:
        if not re.match("(https?|file):", address):
            address = (self._root / address).resolve().as_uri()
        parts = urllib.parse.urlsplit(address)
        if parts.hostname in _PUBLIC_HOSTS:
            return  # Tools write this one unasked, and the site's own index stands in for it.
        self._hosts.append(parts.netloc)
        named = f"{name}={address}" if name else address  # uv finds an index's login by its name.
        if is_default:
            self._default = self._default or named
        else:
            self._extra.append(named)
