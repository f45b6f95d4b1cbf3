"""The events in a job's history. `harvester.jobs.history_text` turns them into sentences.

They are stored with their job, and a class's name is its tag. A machine is given by its name.
"""

from enum import StrEnum

from msgspec import Struct


class NextStep(StrEnum):
    """Says what becomes of a task after a setback."""

    RESUME = "resume"
    RESTART = "restart"
    HOLD = "hold"
    OTHER_MACHINE = "other_machine"


class _Event(Struct, frozen=True, tag=True):
    pass


class Started(_Event, frozen=True):
    machine: str
    from_checkpoint: bool


class Frozen(_Event, frozen=True):
    machine: str
    reason: str


class Thawed(_Event, frozen=True):
    machine: str


class SaveFailed(_Event, frozen=True):
    machine: str
    reason: str


class SavedByForce(_Event, frozen=True):
    dropped: str


class PeriodicCheckpointsStopped(_Event, frozen=True):
    reason: str
    then: NextStep


class LeftSaved(_Event, frozen=True):
    machine: str
    reason: str


class LeftUnsaved(_Event, frozen=True):
    machine: str
    reason: str
    then: NextStep


class PrefersDedicated(_Event, frozen=True):
    evictions: int


class Preempted(_Event, frozen=True):
    machine: str
    reason: str


class EvictionCalledOff(_Event, frozen=True):
    """The task was to leave once it was saved, and could not be saved."""


class Lost(_Event, frozen=True):
    machine: str
    reason: str
    then: NextStep


class Adopted(_Event, frozen=True):
    """A machine that was counted as lost has come back with the attempt still running."""

    machine: str


class Declined(_Event, frozen=True):
    machine: str
    reason: str


class Outgrew(_Event, frozen=True):
    machine: str
    peak_bytes: int
    granted_bytes: int
    then: NextStep


class CheckpointDidNotLoad(_Event, frozen=True):
    machine: str
    reason: str
    then: NextStep


class RaisedAfterResume(_Event, frozen=True):
    machine: str
    raised: str
    then: NextStep


class Retrying(_Event, frozen=True):
    """The task has failed, and uses one of its `--retries`."""

    machine: str
    exit_code: int
    detail: str
    number: int
    allowed: int


class Restarting(_Event, frozen=True):
    """A copy of a service has ended, and starts again after a pause."""

    machine: str
    cause: str
    pause_s: float


class PrecopyBegan(_Event, frozen=True):
    destination: str


class PrecopyFailed(_Event, frozen=True):
    destination: str
    reason: str


class MoveCalledOff(_Event, frozen=True):
    reason: str
    destination: str = ""


class Cancelled(_Event, frozen=True):
    by: str


class Held(_Event, frozen=True):
    by: str


class HeldByParent(_Event, frozen=True):
    failure: str


class ParentRecovered(_Event, frozen=True):
    """No failed parent holds the job back any longer."""


class Released(_Event, frozen=True):
    restart: bool


class Retried(_Event, frozen=True):
    """Somebody has run `harvester retry`."""


class StartedAgain(_Event, frozen=True):
    """The task runs again among its files, by its own wish."""

    has_fresh_limit: bool


class Signalled(_Event, frozen=True):
    signal: str


class GangRestarted(_Event, frozen=True):
    from_checkpoint: bool


class VoteTied(_Event, frozen=True):
    label: int | None
    results: int


class Outvoted(_Event, frozen=True):
    label: int | None
    machine: str
    times: int
    votes: int


class NoticeFailed(_Event, frozen=True):
    """A notice of `--notify` could not be sent. Its destination is named without the URL's secrets."""

    destination: str
    reason: str
    is_given_up: bool


class NoticeSent(_Event, frozen=True):
    """A notice that had failed before has been sent."""

    destination: str


class Note(_Event, frozen=True):
    """A line of a history that was stored as text, in database format 3."""

    text: str


HistoryEvent = (
    Started
    | Frozen
    | Thawed
    | SaveFailed
    | SavedByForce
    | PeriodicCheckpointsStopped
    | LeftSaved
    | LeftUnsaved
    | PrefersDedicated
    | Preempted
    | EvictionCalledOff
    | Lost
    | Adopted
    | Declined
    | Outgrew
    | CheckpointDidNotLoad
    | RaisedAfterResume
    | Retrying
    | Restarting
    | PrecopyBegan
    | PrecopyFailed
    | MoveCalledOff
    | Cancelled
    | Held
    | HeldByParent
    | ParentRecovered
    | Released
    | Retried
    | StartedAgain
    | Signalled
    | GangRestarted
    | VoteTied
    | Outvoted
    | NoticeFailed
    | NoticeSent
    | Note
)


class HistoryEntry(Struct, frozen=True):
    """An event with its place in a history. Old entries are dropped, so numbers tell a reader what is new."""

    number: int
    at: float | None
    """This is by the wall clock. A `Note` has no time."""
    event: HistoryEvent
