"""The errors that are shown to the user as one line."""

from enum import StrEnum


class HarvesterError(Exception):
    """The message names the cause and, where there is one, the next step."""


class ErrorCode(StrEnum):
    """Says why a coordinator has turned a request down, for callers that act on that."""

    INVALID = "invalid"
    NOT_FOUND = "not_found"
    """There is no such job, or it is another user's."""
    DENIED = "denied"
    REVOKED = "revoked"
    VERSION = "version"
    BUSY = "busy"
    """Ask again shortly."""
    TOO_EARLY = "too_early"
    """The job may not have got far enough yet."""
    ENDED = "ended"
    """The job will not run again."""
    NO_ROOM = "no_room"
    INCOMPLETE = "incomplete"
    """Some of an upload is not there; send it again."""
    DAMAGED = "damaged"
    DISK = "disk"


class RequestError(HarvesterError):
    """A coordinator has refused a request."""

    def __init__(self, message: str, cause: ErrorCode = ErrorCode.INVALID) -> None:
        super().__init__(message)
        self.cause = cause


class Unreachable(HarvesterError):
    """The coordinator is down, or the network is. Waiting may help."""


class StandingBy(Unreachable):
    """A standby has answered, so the site will probably have a leader again within seconds."""


class WrongKey(Unreachable):
    """Something answered, and the handshake failed. A coordinator that is just stopping looks the same."""
