"""Runs a command so that every foreseeable failure is one line, and never a traceback."""

import os
import signal
from collections.abc import Callable
from typing import TYPE_CHECKING

from harvester.errors import HarvesterError
from harvester.host.terminal import notice
from harvester_checkpoint.store.blobs import StoreError

if TYPE_CHECKING:
    from harvester.membership.member import MemberFolder

OWN_FAILURE = 125
"""A command whose other exit codes are a job's exits with this when it fails itself."""
INTERRUPTED = 128 + signal.SIGINT
PIPE_CLOSED = 128 + 13
FAILURES = (HarvesterError, StoreError, OSError)


def guard(work: Callable[[], int], *, failure_code: int) -> int:
    """Returns the exit code of the work, or that of the failure which has ended it."""
    try:
        return work()
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        return PIPE_CLOSED
    except FAILURES as error:
        complain(error)
        return failure_code


def resume_following(member: "MemberFolder") -> None:
    """Restarts the delivery of batch jobs if it has stopped. With none, this costs one `stat`."""
    if os.path.exists(member.following):
        from harvester.client.batch_jobs import background

        background.resume(member)


def completion_variable(name: str) -> str:
    """Names the variable that a shell sets when it runs a command only to complete a word."""
    return f"_{name.upper().replace('-', '_')}_COMPLETE"


def completion_instruction(name: str) -> str:
    """Returns what a shell wants completed, which is empty when the command is really run."""
    return os.environ.get(completion_variable(name), "")


def complain(error: Exception) -> None:
    if isinstance(error, OSError) and error.strerror:
        notice(f"{os.fsdecode(error.filename)}: {error.strerror}" if error.filename else error.strerror)
    else:
        notice(str(error))
