"""Every message on the wire.

A message's class name is its tag, so a new name needs a new protocol version.

A member sends a request and its coordinator answers with the reply that the request names, or a `Failure`.
Any message can be lost, so every request is safe to repeat.

Each topic's module is loaded when one of its names is first used, since a command needs few of them.
"""

# ruff: noqa: F403

import sys
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

_TOPICS = (
    *("base", "connection", "chunks", "submission", "jobs", "items", "agents"),
    *("streams", "upgrades", "members", "machines", "records", "site"),
)
"""A name is looked for in the loaded topics, and then in this order, which suits `remote-run`."""


def load_every_topic() -> None:
    for topic in _TOPICS:
        _load(topic)


def _load(topic: str) -> ModuleType:
    return import_module(f"{__name__}.{topic}")


if TYPE_CHECKING:
    from harvester.protocol.messages.agents import *
    from harvester.protocol.messages.base import *
    from harvester.protocol.messages.chunks import *
    from harvester.protocol.messages.connection import *
    from harvester.protocol.messages.items import *
    from harvester.protocol.messages.jobs import *
    from harvester.protocol.messages.machines import *
    from harvester.protocol.messages.members import *
    from harvester.protocol.messages.records import *
    from harvester.protocol.messages.site import *
    from harvester.protocol.messages.streams import *
    from harvester.protocol.messages.submission import *
    from harvester.protocol.messages.upgrades import *
else:

    def __getattr__(name: str) -> object:
        loaded_first = sorted(_TOPICS, key=lambda topic: f"{__name__}.{topic}" not in sys.modules)
        for module in map(_load, loaded_first) if not name.startswith("_") else ():
            if name in vars(module):
                globals()[name] = vars(module)[name]
                return globals()[name]
        raise AttributeError(f"there is no message {name!r}")
