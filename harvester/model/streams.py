"""What a stream to a running job can lead to. A class's name is its tag."""

from typing import Annotated

from msgspec import Meta, Struct


class _Target(Struct, frozen=True, tag=True):
    pass


class Port(_Target, frozen=True):
    """A TCP port inside the job. The stream carries one connection to it."""

    number: Annotated[int, Meta(ge=1, le=65535)]


class Files(_Target, frozen=True):
    """The job's folder as it is now. The stream carries requests for its files, and their answers."""


StreamTarget = Port | Files
