"""What a stream to a running job can lead to. A class's name is its tag."""

from typing import Annotated

from msgspec import Meta, Struct

_Cells = Annotated[int, Meta(ge=0, le=65535)]


class _Target(Struct, frozen=True, tag=True):
    pass


class Port(_Target, frozen=True):
    """A TCP port inside the job. The stream carries one connection to it."""

    number: Annotated[int, Meta(ge=1, le=65535)]


class Files(_Target, frozen=True):
    """The job's folder as it is now. The stream carries requests for its files, and their answers."""


class Terminal(Struct, frozen=True):
    kind: Annotated[str, Meta(max_length=64, pattern=r"\A[^\x00]*\Z")]
    """This is the value of `TERM`."""
    window: tuple[_Cells, _Cells]
    """It has this many rows and columns."""


class Exec(_Target, frozen=True):
    """A new command inside the job's sandbox. The stream carries the frames of `protocol.exec_frames`."""

    command: tuple[bytes, ...] = ()
    """With none, a shell is run."""
    terminal: Terminal | None = None


StreamTarget = Port | Files | Exec
