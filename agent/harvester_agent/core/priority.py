"""Decides how much of the cpu guests and their saving may take from the owner's programs."""

from collections.abc import Collection
from enum import Enum, auto

from harvester.model import EndReason
from harvester_agent.core.attempt import AttemptState

_LARGE_BYTES = 64 << 20
"""Saving and sending less than this is over before an owner could notice it."""


class Priority(Enum):
    GUESTS_IDLE = auto()
    """Guests get only what nobody else wants. The agent keeps its full share, to freeze them at once."""
    GUESTS_LOW = auto()
    """Guests are frozen, and have a small share in which to be saved and to die."""
    ALL_LOW = auto()
    """There is so much to save and send that the agent keeps to that small share too."""
    ALL_FULL = auto()
    """The agent or the machine is stopping, and work that is not saved in time would be lost."""


def choose_priority(attempts: Collection[AttemptState], *, is_available: bool, is_stopping: bool) -> Priority:
    """`is_stopping` also covers going to sleep. An attempt that has left for a sleep may outlast it."""
    if is_stopping and any(attempt.leave_reason is EndReason.SHUTDOWN for attempt in attempts):
        return Priority.ALL_FULL
    if is_available or not attempts:
        return Priority.GUESTS_IDLE
    return Priority.ALL_LOW if are_large(attempts) else Priority.GUESTS_LOW


def are_large(attempts: Collection[AttemptState]) -> bool:
    return sum(attempt.largest_bytes for attempt in attempts) >= _LARGE_BYTES
