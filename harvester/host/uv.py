"""Calls uv in the same way for submitters and agents, so that both use the site's package index."""

import os
import re
import sys
import tomllib
import urllib.parse
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from harvester.errors import HarvesterError
from harvester_checkpoint.store import disk
from harvester_checkpoint.store.blobs import digest_of

NO_SOLUTION = 1
"""uv exits with this when the packages are at fault. With any other code, the machine or the network is."""
PUBLIC_INDEX = "https://pypi.org/simple"

_PLACES_FROM_PIP = {
    "index-url": "UV_DEFAULT_INDEX",
    "extra-index-url": "UV_INDEX",
    "find-links": "UV_FIND_LINKS",
}
_ACCESS_FROM_PIP = {
    "UV_INSECURE_HOST": "trusted-host",
    "SSL_CLIENT_CERT": "client-cert",
    "HTTP_PROXY": "proxy",
    "HTTPS_PROXY": "proxy",
}
_ABOUT_THIS_SHELL = ("VIRTUAL_ENV", "CONDA_PREFIX", "UV_PYTHON", "UV_SYSTEM_PYTHON", "PYTHONPATH")
_INDEX_VARIABLES = ("UV_DEFAULT_INDEX", "UV_INDEX_URL", "UV_INDEX", "UV_EXTRA_INDEX_URL", "UV_FIND_LINKS")
_ACCESS_DENIED = "401 Unauthorized|403 Forbidden"
_REASON_LENGTH_MAX = 700


@cache
def program() -> str:
    from uv import find_uv_bin

    return os.path.realpath(find_uv_bin())


def variables(scratch: Path, environment: Path | None = None) -> dict[str, str]:
    """Returns the variables to run uv with. Where uv's own settings say nothing, it is given pip's.

    A file of certificates may be kept in `scratch`. `environment` is a virtual environment whose own
    `pip.conf` counts too.
    """
    own = {name: value for name, value in os.environ.items() if name not in _ABOUT_THIS_SHELL}
    own["NO_COLOR"] = "1"
    pip = _pip_settings(environment)
    from_pip = {key: _places_in(pip.get(key, "")) for key in _PLACES_FROM_PIP}
    if _own_default_index():
        # A private package must not be looked for on the default index alone, which may have a namesake.
        remote = [place for place in from_pip["extra-index-url"] if re.match("https?:", place)]
        from_pip = {"extra-index-url": remote}
    for key, places in from_pip.items():
        if places:
            own.setdefault(_PLACES_FROM_PIP[key], ("," if key == "find-links" else " ").join(places))
    if "UV_INDEX" in own and "UV_INDEX" not in os.environ:
        own.setdefault("UV_INDEX_STRATEGY", "unsafe-best-match")  # As pip would, whose setting this is.
    for name, key in _ACCESS_FROM_PIP.items():
        if pip.get(key):
            own.setdefault(name, " ".join(pip[key].split()))
    if not own.keys() & {"UV_SYSTEM_CERTS", "UV_NATIVE_TLS"}:
        own.setdefault("UV_TLS_CA_STORE", "system,bundled")  # pip trusts both.
    of_pip = pip.get("cert") or own.get("REQUESTS_CA_BUNDLE") or own.get("CURL_CA_BUNDLE")
    if of_pip and of_pip != own.get("SSL_CERT_FILE"):
        own |= _trusting(Path(of_pip).expanduser(), scratch)
    return own


def _trusting(authorities: Path, scratch: Path) -> dict[str, str]:
    """Returns the variable that has uv trust these authorities too. It takes one file, which replaces all."""
    import ssl

    files = sorted(authorities.iterdir()) if authorities.is_dir() else [authorities]
    if not any(map(Path.is_file, files)):
        return {}
    if usual := ssl.get_default_verify_paths().cafile:
        files.append(Path(usual))
    content = b"\n".join(file.read_bytes() for file in files if file.is_file())
    bundle = scratch / f"authorities-{digest_of(content)[:8].hex()}.pem"
    if not bundle.exists():
        disk.write_atomically(bundle, content, durable=False)
    return {"SSL_CERT_FILE": str(bundle)}


def default_index() -> str:
    """Returns the address of this machine's main package index."""
    if named := _own_default_index():
        return named
    return next(iter(_places_in(_pip_settings(None).get("index-url", ""))), PUBLIC_INDEX)


def default_index_in(settings: Mapping[str, Any]) -> str | None:
    """Returns the default index that a `uv.toml` or a `[tool.uv]` table names."""
    named = [index.get("url") for index in settings.get("index", ()) if index.get("default")]
    named += (settings.get("pip", {}).get("index-url"), settings.get("index-url"))
    return next(filter(None, named), None)


def index_addresses(uv_variables: Mapping[str, str]) -> list[str]:
    """Lists the addresses of all the indexes that uv is set up to use, each with its login if it has one."""
    listed = " ".join(uv_variables.get(name, "") for name in _INDEX_VARIABLES)
    named = re.findall(r"(?:([\w.-]+)=)?(https?://[^\s,]+)", listed)
    for settings in _own_settings():
        named += ((index.get("name", ""), index.get("url", "")) for index in settings.get("index", ()))
        named += (("", address) for address in re.findall(r"https?://[^\s'\"]+", str(settings)))
    addresses = []
    for name, address in named:
        prefix = f"UV_INDEX_{re.sub('[^A-Z0-9]', '_', name.upper())}"
        words = [uv_variables.get(f"{prefix}_{word}", "") for word in ("USERNAME", "PASSWORD")]
        login = ":".join(urllib.parse.quote(word, safe="") for word in words)
        addresses.append(re.sub("://([^/]*@)?", f"://{login}@", address, count=1) if any(words) else address)
    return addresses


def settings_files(environment: Path | None) -> list[Path]:
    """Lists the files from which uv's and pip's settings are read, whether or not they exist."""
    return [*_uv_files(), *_pip_files(environment)]


def _own_default_index() -> str | None:
    if named := os.environ.get("UV_DEFAULT_INDEX") or os.environ.get("UV_INDEX_URL"):
        return re.sub(r"\A[\w.-]+=", "", named)
    return next(filter(None, map(default_index_in, _own_settings())), None)


def _own_settings() -> Iterator[dict[str, Any]]:
    """Yields what each of uv's own files says, starting with the one that overrides the others."""
    for file in reversed(_uv_files()):
        with suppress(OSError, ValueError):  # uv itself says what is wrong with the file.
            yield tomllib.loads(file.read_text(encoding="utf-8-sig"))


def _uv_files() -> list[Path]:
    if chosen := os.environ.get("UV_CONFIG_FILE"):
        return [Path(chosen)]
    return [folder / "uv/uv.toml" for folder in _config_folders()]


def _pip_files(environment: Path | None) -> list[Path]:
    name = "pip.ini" if sys.platform == "win32" else "pip.conf"
    *system, user = (folder / "pip" / name for folder in _config_folders())
    files = [*system, Path("/etc", name), Path.home() / ".pip" / name, user]
    if sys.platform == "darwin":
        files.append(Path.home() / "Library/Application Support/pip" / name)
    if environment:
        files.append(environment / name)
    if chosen := os.environ.get("PIP_CONFIG_FILE"):
        files = [] if chosen == os.devnull else [*files, Path(chosen)]
    return files


def _pip_settings(environment: Path | None) -> dict[str, str]:
    """Returns the settings that `pip install` would have, from its files and its variables."""
    import configparser

    pip = configparser.RawConfigParser(strict=False)
    pip.optionxform = lambda optionstr: optionstr.lower().replace("_", "-")  # type: ignore[method-assign]
    for file in _pip_files(environment):
        try:
            pip.read(file, encoding="utf-8-sig")
        except (configparser.Error, UnicodeError):  # Its text quotes the line, which may hold a password.
            raise HarvesterError(f"pip's settings in {file} are malformed; mend them") from None
    settings: dict[str, str] = {}
    for section in filter(pip.has_section, ("global", "install")):
        settings.update(pip.items(section))
    for name, value in os.environ.items():
        if name.startswith("PIP_") and value:  # pip passes over an empty one.
            settings[name.removeprefix("PIP_").lower().replace("_", "-")] = value
    return settings


def _places_in(setting: str) -> list[str]:
    """Lists the addresses and folders in a setting. pip passes over a missing folder, and uv does not."""
    return [
        place
        for place in setting.split()
        if re.match("https?:", place) or os.path.exists(place.removeprefix("file://"))
    ]


def _config_folders() -> list[Path]:
    """Lists the folders of the machine's settings, and last that of the user's."""
    if sys.platform == "win32":
        return [
            Path(os.environ.get("PROGRAMDATA", "C:/ProgramData")),
            Path(os.environ.get("APPDATA") or Path.home()),
        ]
    return [
        Path("/etc/xdg"),
        Path("/etc"),
        Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config"),
    ]


def why_index_failed(code: int, output: str) -> str:
    """Says why a run of uv could not use its index. It is empty if it could, even to find nothing there."""
    if code and (refused := re.search(_ACCESS_DENIED, output)):
        return f"it answers {refused[0]}"
    is_cut_off = re.search("Failed to fetch|network was disabled", output) and "404 Not Found" not in output
    return reason(output) if code and (code != NO_SOLUTION or is_cut_off) else ""


def reason(output: str) -> str:
    """Returns uv's complaint on one line. It keeps the end, where a failed build gives its cause."""
    said = re.sub(r"(?<=://)[^\s/]+@", "", output.partition("\nhint:")[0])  # An address may hold a password.
    line = " ".join(re.sub(r"(?m)^\s*(error|cause):", "", said).split())
    half = _REASON_LENGTH_MAX // 2
    return line if len(line) <= _REASON_LENGTH_MAX else f"{line[:half]} ... {line[-half:]}"
