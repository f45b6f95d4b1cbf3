"""How submitters and agents call uv, so that both use the site's package index."""

import configparser
import os
import re
from functools import cache
from pathlib import Path

_FROM_PIP = {"index-url": "UV_DEFAULT_INDEX", "extra-index-url": "UV_INDEX", "find-links": "UV_FIND_LINKS"}
_CHOOSES_AN_INDEX = ("UV_DEFAULT_INDEX", "UV_INDEX_URL", "UV_CONFIG_FILE")
_ABOUT_THIS_SHELL = ("VIRTUAL_ENV", "CONDA_PREFIX", "UV_PYTHON", "UV_SYSTEM_PYTHON", "PYTHONPATH")
_REASON_LENGTH_MAX = 700


@cache
def program() -> str:
    from uv import find_uv_bin

    return os.path.realpath(find_uv_bin())


def variables() -> dict[str, str]:
    """uv reads its own settings. Where those name no index, it is given pip's."""
    own = {name: value for name, value in os.environ.items() if name not in _ABOUT_THIS_SHELL} | {
        "NO_COLOR": "1"
    }
    config_home = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    uv_files = (Path("/etc/uv/uv.toml"), config_home / "uv/uv.toml")
    if any(name in own for name in _CHOOSES_AN_INDEX) or any(map(Path.exists, uv_files)):
        return own
    pip = configparser.RawConfigParser(strict=False)
    files: list[str | Path] = [
        "/etc/xdg/pip/pip.conf",
        "/etc/pip.conf",
        Path.home() / ".pip/pip.conf",
        config_home / "pip/pip.conf",
    ]
    pip.read([*files, os.environ.get("PIP_CONFIG_FILE", os.devnull)], encoding="utf-8")
    for key, name in _FROM_PIP.items():
        written = pip.get("install", key, fallback=pip.get("global", key, fallback=""))
        places = os.environ.get(f"PIP_{key.upper().replace('-', '_')}", written).split()
        # pip passes over a local folder that is not there, and uv does not.
        if places := [
            place
            for place in places
            if re.match("https?:", place) or os.path.exists(place.removeprefix("file://"))
        ]:
            own.setdefault(name, ("," if key == "find-links" else " ").join(places))
    if "UV_INDEX" in own and "UV_INDEX" not in os.environ:
        own.setdefault("UV_INDEX_STRATEGY", "unsafe-best-match")  # As pip would, whose setting this is.
    return own


def reason(output: str) -> str:
    """uv's complaint on one line. When a build fails, the cause is at the end."""
    said = output.partition("\nhint:")[0]
    line = " ".join(re.sub(r"(?m)^\s*(error|cause):", "", said).split())
    half = _REASON_LENGTH_MAX // 2
    return line if len(line) <= _REASON_LENGTH_MAX else f"{line[:half]} ... {line[-half:]}"
