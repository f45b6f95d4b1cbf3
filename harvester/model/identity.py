"""How members, sites and attempts are identified."""

from enum import StrEnum
from typing import Annotated

from msgspec import Meta, Struct

from harvester.model.fields import Amount, Hex, Key, ShortText


class Role(StrEnum):
    """A member's role decides which requests it may make."""

    ADMIN = "admin"
    USER = "user"
    AGENT = "agent"
    COORDINATOR = "coordinator"


class Health(StrEnum):
    """One coordinator's opinion of whether another is running."""

    ALIVE = "alive"
    SUSPECT = "suspect"
    DEAD = "dead"


class Certificate(Struct, frozen=True):
    """The two signed statements that prove a membership. See `harvester.membership.certificates`."""

    invitation: bytes
    claim: bytes


def home_id(coordinator_key: bytes) -> str:
    """Returns the short name that a coordinator has in attempt keys and in gossip."""
    return coordinator_key[:8].hex()


class Site(Struct, frozen=True):
    """A coordinator's name, with all that is needed to call it."""

    key: Key
    name: ShortText
    address: Annotated[str, Meta(max_length=2200)]
    """Several addresses are separated by commas."""

    @property
    def id(self) -> str:
        return home_id(self.key)


class AttemptKey(Struct, frozen=True, order=True, array_like=True):
    """Identifies one attempt to run one task, throughout the pool."""

    home: Hex
    job: Hex
    task: Amount
    attempt: Amount

    def __str__(self) -> str:
        return f"{self.job}.{self.task}.{self.attempt}"
