"""Every message on the wire.

A message's class name is its tag, so a new name needs a new protocol version.

A member sends a request and its coordinator answers with the reply that the request names, or a `Failure`.
Any message can be lost, so every request is safe to repeat.

Each topic's module is loaded when one of its names is first used, since a command needs few of them.
"""

# ruff: noqa: F403

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

_TOPICS = (
    *("base", "connection", "chunks", "submission", "jobs", "items", "agents"),
    *("streams", "upgrades", "members", "machines", "records", "site"),
)
"""A name is looked for in this order, so the topics that `remote-run` needs come first."""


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
        for module in map(_load, _TOPICS) if not name.startswith("_") else ():
            if name in vars(module):
                globals()[name] = vars(module)[name]
                return globals()[name]
        raise AttributeError(f"there is no message {name!r}")
