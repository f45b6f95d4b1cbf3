"""Reads the settings of conda, mamba and micromamba from the places where those programs look for them."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from harvester.errors import HarvesterError
from harvester.formatting.text import decode_typed
from harvester.model import PUBLIC_CHANNELS

_NAMES = (".condarc", "condarc", ".mambarc")
_VARIABLES = {
    "channel_alias": ("CONDA_CHANNEL_ALIAS", "MAMBA_CHANNEL_ALIAS"),
    "channel_priority": ("CONDA_CHANNEL_PRIORITY", "MAMBA_CHANNEL_PRIORITY"),
    "ssl_verify": ("CONDA_SSL_VERIFY", "MAMBA_SSL_VERIFY"),
}
_FILE_BYTES_MAX = 64 << 20


class Condarc(msgspec.Struct, frozen=True):
    """The settings that say where packages and environments are. An empty one means conda's default."""

    channels: tuple[str, ...] = ()
    channel_alias: str = ""
    channel_priority: str = ""
    default_channels: tuple[str, ...] = ()
    custom_channels: dict[str, str] = {}
    custom_multichannels: dict[str, tuple[str, ...]] = {}
    mirrored_channels: dict[str, tuple[str, ...]] = {}
    proxy_servers: dict[str, str] = {}
    ssl_verify: str = ""
    envs_dirs: tuple[str, ...] = ()

    def address_of(self, channel: str) -> str | None:
        """Returns where these settings put the channel of this name, or None if they leave it as it is."""
        if mirrors := self.mirrored_channels.get(channel):
            return os.path.expandvars(mirrors[0]).rstrip("/")
        server = self.custom_channels.get(channel.partition("/")[0]) or self.channel_alias
        return f"{os.path.expandvars(server).rstrip('/')}/{channel}" if server else None

    def with_mirror(self, mirror: str | None) -> "Condarc":
        """Puts every channel on one server, which is given by its own address or by a public channel's."""
        if not mirror:
            return self
        server, _, last = mirror.rstrip("/").rpartition("/")
        alias = server if last in PUBLIC_CHANNELS else mirror
        return msgspec.structs.replace(self, channel_alias=alias, custom_channels={}, mirrored_channels={})

    def network_variables(self) -> dict[str, str]:
        """Returns the variables that make py-rattler use the same proxies and certificates."""
        variables = {
            f"{scheme}_proxy": proxy
            for scheme, proxy in self.proxy_servers.items()
            if proxy and scheme in ("http", "https")
        }
        if os.path.isfile(certificates := os.path.expanduser(self.ssl_verify)):
            variables["SSL_CERT_FILE"] = certificates
        return variables


def read() -> Condarc:
    """Merges the files and the variables. A later list goes in front, and a later value replaces."""
    merged: dict[str, Any] = {}
    for file in files():
        written = read_yaml(file)
        given = {key: written[key] for key in Condarc.__struct_fields__ if written.get(key)}
        try:
            settings = msgspec.convert(given, Condarc)
        except msgspec.ValidationError as error:
            raise HarvesterError(f"{file}: {error}") from None
        for key in given:
            value = getattr(settings, key)
            if isinstance(value, tuple):
                value = tuple(dict.fromkeys((*value, *merged.get(key, ()))))
            elif isinstance(value, dict):
                value = merged.get(key, {}) | value
            merged[key] = value
    for key, names in _VARIABLES.items():
        for chosen in filter(None, map(os.environ.get, names)):
            merged[key] = chosen
    channels = filter(None, map(str.strip, os.environ.get("CONDA_CHANNELS", "").split(",")))
    merged["channels"] = tuple(dict.fromkeys((*channels, *merged.get("channels", ()))))
    return Condarc(**merged)


def files() -> list[Path]:
    """Lists the files of settings that exist, with the one that counts most last."""
    home = Path(os.path.expanduser("~"))  # A service's account may have none.
    system = ("C:/ProgramData/conda",) if sys.platform == "win32" else ("/etc/conda", "/var/lib/conda")
    personal = (Path(os.environ.get("XDG_CONFIG_HOME") or home / ".config", "conda"), home / ".conda")
    found = [file for folder in (*map(Path, system), *reversed(roots()), *personal) for file in _in(folder)]
    found += (home / ".condarc", home / ".mambarc")
    found += _in(Path(active)) if (active := os.environ.get("CONDA_PREFIX")) else ()
    found += (Path(os.environ[name]).expanduser() for name in ("CONDARC", "MAMBARC") if os.environ.get(name))
    return [file for file in found if os.path.isfile(file)]


def _in(folder: Path) -> Iterator[Path]:
    yield from (folder / name for name in _NAMES)
    yield from sorted((folder / "condarc.d").glob("*.y*ml"))


def roots() -> list[Path]:
    """Lists the folders in which this shell's conda, mamba and micromamba are installed."""
    named = [os.environ.get(name) for name in ("MAMBA_ROOT_PREFIX", "CONDA_ROOT")]
    named += (os.path.dirname(os.path.dirname(os.environ.get("CONDA_EXE", ""))),)
    named += (os.path.dirname(folder) for folder in os.get_exec_path() if folder.endswith("condabin"))
    return list(dict.fromkeys(map(Path, filter(None, named))))


def read_text(file: Path) -> str:
    """Reads a file that an editor or a shell's `>` has written. PowerShell's writes UTF-16."""
    if file.stat().st_size > _FILE_BYTES_MAX:
        raise HarvesterError(f"{file.name} is over the limit of {_FILE_BYTES_MAX >> 20} MiB")
    data = file.read_bytes()
    if data.startswith((b"\xff\xfe", b"\xfe\xff")):
        data = data.decode("utf-16", "replace").encode()
    try:
        return decode_typed(data).replace("\r\n", "\n")
    except HarvesterError as error:
        raise HarvesterError(f"{file.name}: {error}") from None


def parse_yaml(text: str, file: Path) -> dict[str, Any]:
    """Parses a mapping. Every value stays text, so that the version 3.10 never becomes the number 3.1."""
    import yaml

    try:
        parsed = yaml.load(text, getattr(yaml, "CBaseLoader", yaml.BaseLoader))
    except yaml.YAMLError as error:  # Its whole text quotes the line, which may hold a password.
        mark = getattr(error, "problem_mark", None)
        line = f", line {mark.line + 1}" if mark else ""
        raise HarvesterError(f"{file.name}{line}: {getattr(error, 'problem', 'it is not YAML')}") from None
    if parsed and not isinstance(parsed, dict):
        raise HarvesterError(f"{file.name} must hold keys with values, such as `channels: [conda-forge]`")
    return {key: value for key, value in (parsed or {}).items() if value not in ("null", "~")}


def read_yaml(file: Path) -> dict[str, Any]:
    return parse_yaml(read_text(file), file)
