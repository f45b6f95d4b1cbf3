"""Parses a configuration as it is typed: a preset, KEY=VALUE pairs, a `config.toml`, or several."""

from pathlib import Path
from random import Random

from harvester.config import settings
from harvester.config.agent import AgentSettings
from harvester.config.config_file import ConfigFile
from harvester.config.coordinator import SCHEDULING, SHARING, CoordinatorSettings
from harvester.config.presets import PRESETS
from harvester.config.settings import SETTINGS
from harvester.errors import HarvesterError
from harvester.formatting.text import suggestion
from harvester_coordinator.config import policy_loader, scheduling
from harvester_simulator.experiment import Configuration

_AGENTS_KEYS = ("preset", "idle-after", "save-after", "save-limit", "precopy-rate", "grace", "sleep-after")
_KEYS = (
    *_AGENTS_KEYS,
    *(setting.name for setting in SHARING + SCHEDULING if setting.name != "lend-to"),
)


def parse(text: str, round_s: float) -> Configuration:
    """`round_s` is the round of gossip, unless a pair names one."""
    flags: dict[str, object] = {"gossip_every": f"{max(1, round(round_s))}s"}
    file = Path(text) if text.endswith(".toml") and Path(text).is_file() else None
    for word in () if file else filter(None, map(str.strip, text.split(","))):
        key, is_pair, value = (part.strip() for part in word.partition("="))
        if is_pair:
            if (key := key.replace("_", "-")) not in _KEYS:
                is_real = any(key == each.name for group in SETTINGS.values() for each in group)
                hint = "it changes nothing here" if is_real else suggestion(key, _KEYS)
                raise HarvesterError(f"{key!r} is no setting that can be simulated; {hint}")
            flags[key.replace("-", "_")] = value
        elif word.endswith(".toml"):
            if not (file := Path(word)).is_file():
                raise HarvesterError(f"there is no file {word}")
        elif word.lower() in PRESETS:
            flags["preset"] = word
        else:
            raise HarvesterError(
                f"{word!r} is no preset, KEY=VALUE or .toml file; {suggestion(word, PRESETS)}"
            )
    coordinator = CoordinatorSettings(**settings.resolve_in("coordinator", flags, config := ConfigFile(file)))
    policy_loader.assemble(coordinator, Random())  # An unknown policy is refused before anything has run.
    return Configuration(
        coordinator,
        AgentSettings(**settings.resolve_in("agent", flags, config)),
        scheduling.read(config, coordinator),
    )
