"""What the agent's core asks its shell to do."""

from msgspec import Struct

from harvester.model import AttemptEnd, AttemptKey, Signal, Site, Snapshot
from harvester.model.central_settings import SettingValues
from harvester.model.power import WiredInterface
from harvester.protocol.messages import Assignment, Report
from harvester_agent.core.events import RecoveryRecord


class Send(Struct, frozen=True):
    home: str
    report: Report


class Connect(Struct, frozen=True):
    site: Site


class Disconnect(Struct, frozen=True):
    home: str


class Configure(Struct, frozen=True):
    """Puts the coordinator's settings in force. `Reconfigured` follows."""

    values: SettingValues


class Examine(Struct, frozen=True):
    """Runs the checks of `harvester doctor` for the admin. `Examined` follows."""

    id: str


class Suspend(Struct, frozen=True):
    """Puts the machine back to sleep."""


class WakeNeighbour(Struct, frozen=True):
    interface: WiredInterface


class Fetch(Struct, frozen=True):
    assignment: Assignment
    gpus: tuple[int, ...] = ()


class AttemptAction(Struct, frozen=True):
    key: AttemptKey


class Proceed(AttemptAction, frozen=True):
    """Starts the job after `Fetched`, or lets it go on after `Saved`."""


class Freeze(AttemptAction, frozen=True):
    pass


class Thaw(AttemptAction, frozen=True):
    only_to_save: bool = False
    """The job's own processes stay frozen, if its checkpoint method can save them so."""
    for_a_turn: bool = False
    """The owner is still there, and the job has only a short turn in which to be saved or to end."""


class AskToSave(AttemptAction, frozen=True):
    runs_on: bool = False
    is_a_round: bool = False
    """This is a round of pre-copy, so the next request will come soon."""


class StopSaving(AttemptAction, frozen=True):
    """The machine cannot spare the memory that saving takes. `SaveFailed` follows, and the job runs on."""


class UpdateAssignment(AttemptAction, frozen=True):
    """Gives a prepared attempt a newer checkpoint, or leave to start."""

    assignment: Assignment


class SetUploadRate(AttemptAction, frozen=True):
    bytes_per_s: int
    """This limits the attempt's uploads. Zero means no limit."""


class PauseTransfer(AttemptAction, frozen=True):
    """Makes the attempt's upload or download wait for its turn on the home's link, or lets it go on."""

    is_paused: bool


class Terminate(AttemptAction, frozen=True):
    """Sends the job SIGTERM, and lets it go on if it stands still for a checkpoint.

    `Ended` follows once its processes have gone, with this ending unless it had just ended by itself.
    """

    ending: AttemptEnd


class SendSignal(AttemptAction, frozen=True):
    signal: Signal


class Kill(AttemptAction, frozen=True):
    """Kills the job. `Ended` follows, with this ending unless the job has just ended by itself."""

    ending: AttemptEnd


class Persist(AttemptAction, frozen=True):
    recovery_record: RecoveryRecord


class Upload(AttemptAction, frozen=True):
    snapshot: Snapshot
    is_result: bool
    waits_for_room: bool = False
    """If the home has no room for the snapshot, it is tried again and again, since nothing can replace it."""
    without_memory: bool = False
    """The job has been cancelled, so only the files of this checkpoint are wanted."""


class Discard(AttemptAction, frozen=True):
    """Kills the attempt if need be, and deletes all trace of it."""

    but_its_chunks: bool = False
    """If this is set, the attempt's chunks go to the cache, because its task may come back."""


Action = Send | Connect | Disconnect | Configure | Examine | Suspend | WakeNeighbour | Fetch | AttemptAction
