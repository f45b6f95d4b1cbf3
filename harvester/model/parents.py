"""What a job gets of the results of the jobs that it has waited for."""

from enum import StrEnum

from msgspec import Struct

from harvester.model.fields import Hex
from harvester_checkpoint.store.blobs import Blob


class Delivery(StrEnum):
    """Says whether a user had a parent's result when they submitted its child, and so could change it."""

    NOT_YET = "not_yet"
    SOMEWHERE = "somewhere"
    """A file that the child has in a version of its own is kept. The result's other changes are applied."""
    INTO_THE_INPUTS = "into_the_inputs"
    """The child's inputs hold all of the result that the user has kept, so none of it is applied."""


class DependencyOutput(Struct, frozen=True):
    """A parent job's inputs and result. The changes between the two are applied to its child's folder."""

    job: Hex
    inputs: Blob
    files: Blob
    delivery: Delivery = Delivery.NOT_YET
