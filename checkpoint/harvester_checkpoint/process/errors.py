"""The ways in which a save or a resume can fail."""

from collections.abc import Iterator
from contextlib import contextmanager


class Refused(Exception):
    """The job has state that could not be restored exactly."""


class Postponed(Refused):
    """The job is in a state that usually passes, so the save is tried again after it has run for a moment."""


class Unloadable(Exception):
    """The image is malformed, or this machine lacks something that it needs."""


@contextmanager
def blaming(pid: int) -> Iterator[None]:
    """Makes a process the subject of any refusal, whose message must then start with a verb."""
    try:
        yield
    except Refused as refusal:
        raise type(refusal)(f"{name_of(pid)} {refusal}") from None
    except (FileNotFoundError, ProcessLookupError) as error:
        raise Postponed(f"{name_of(pid)} could not be read: {error}") from None
    except OSError as error:
        raise Refused(f"{name_of(pid)} could not be read: {error}") from None


def name_of(pid: int) -> str:
    try:
        with open(f"/proc/{pid}/comm", errors="replace") as name:
            return f"its process {name.read().strip()} (pid {pid})"
    except OSError:
        return f"its process {pid}"
