"""Defines the presets, each of which replaces the defaults of some settings of both daemons."""

from harvester.config.definition import Setting
from harvester.config.parsers import one_of

PRESETS: dict[str, dict[str, str]] = {
    "default": {},
    "v": {
        "initiative": "sender",
        "information": "on-demand",
        "location": "first",
        "selection": "cheapest",
        "migrate": "precopy",
    },
    "sprite": {"initiative": "none", "lend": "0%", "idle-after": "30s", "migrate": "disk"},
    "condor": {"information": "poll", "inform-every": "30s", "checkpoint-every": "10m", "migrate": "disk"},
}

PRESET = Setting("preset", one_of("preset", PRESETS), "default", "NAME", f"One of {', '.join(PRESETS)}.")
