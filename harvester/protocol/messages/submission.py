"""The messages that submit a job."""

from typing import Annotated

from msgspec import Meta

from harvester.model import NOTIFY_MAX, Hex, JobSpec, LongText, ShortText
from harvester.protocol.messages.base import Reply, Request
from harvester_checkpoint.store.blobs import Blob

NUMBERS_A_BLOCK_MAX = 10_000_000


class ReserveNumbers(Request, frozen=True):
    """Asks for a block of numbers that nobody has had, for one job. The reply is `NumbersReserved`."""

    count: Annotated[int, Meta(ge=1, le=NUMBERS_A_BLOCK_MAX)] = 1


class NumbersReserved(Reply, frozen=True):
    first: int


class Submit(Request, frozen=True):
    """Submits a job whose inputs have been uploaded. The reply is `Submitted`."""

    key: Hex
    spec: JobSpec
    notify: Annotated[tuple[LongText, ...], Meta(max_length=NOTIFY_MAX)] = ()
    """These URLs may hold secrets. They are not part of the specification, since agents are given that."""


class Submitted(Reply, frozen=True):
    job: Hex
    obstacle: str
    """If no known machine could ever run the job, this says why."""
    why_unsavable: str = ""
    """If it is known that the job cannot be saved, and its user has not chosen that, this says why."""


class CloseInputs(Request, frozen=True):
    """Lets a job whose inputs were left open start. The reply is `Done`."""

    job: ShortText
    inputs: Blob | None = None
    """This manifest has been uploaded, and takes the place of the job's."""
