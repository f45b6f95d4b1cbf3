"""A container image, as it was pinned at submission."""

from typing import Annotated

from msgspec import Meta, Struct

from harvester.model.fields import ShortText

Sha256 = Annotated[str, Meta(pattern=r"\A[0-9a-f]{64}\Z")]
_VariableName = Annotated[str, Meta(pattern=r"\A[^=\x00]+\Z", max_length=256)]
_VariableValue = Annotated[str, Meta(pattern=r"\A[^\x00]*\Z", max_length=32_000)]


class Image(Struct, frozen=True):
    """The root file system and the variables of a job. Each layer travels as an attachment."""

    digest: Sha256
    """This names the image for people. An agent relies only on the digests of the layers."""
    platform: ShortText
    layers: Annotated[tuple[Sha256, ...], Meta(min_length=1, max_length=256)]
    """These are the digests of the layers as they travel, lowest first."""
    variables: Annotated[dict[_VariableName, _VariableValue], Meta(max_length=500)] = {}


def attachment_of_layer(digest: str) -> str:
    return f"layer-{digest}"
