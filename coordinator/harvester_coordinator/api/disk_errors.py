"""Decides what a coordinator tells its members while it cannot write to its disk or its database."""

import logging
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from harvester.errors import ErrorCode
from harvester.protocol import messages
from harvester.protocol.messages import Failure, Reply
from harvester_checkpoint.store import disk
from harvester_coordinator.storage.errors import StorageError, Unreachable

_PROMISING_NOTHING = (
    messages.Audit,
    messages.Changes,
    messages.Chunks,
    messages.Failure,
    messages.FoundJobs,
    messages.Greeting,
    messages.Jobs,
    messages.JobUse,
    messages.Machines,
    messages.Members,
    messages.Output,
    messages.Overview,
    messages.PastJobs,
    messages.PoolUse,
    messages.Sites,
    messages.Time,
    messages.UsageReport,
    messages.Users,
)
"""These replies only show what there is, and no member acts on them in a way that a crash would undo."""

_log = logging.getLogger(__name__)


def failure_for(error: OSError | StorageError, folder: Path) -> Failure:
    if isinstance(error, Unreachable):
        return Failure(ErrorCode.BUSY, "the coordinator cannot reach its database")
    if disk.is_full(folder):
        cause = f"the disk is full; free some space for {folder}"
    else:
        cause = str(getattr(error, "strerror", None) or error)
    _log.warning("disk trouble: %s", cause)
    return Failure(ErrorCode.DISK, f"the coordinator has trouble with its disk: {cause}")


def reply_without_commit(reply: Reply, failure: Failure, has_changes_to: Callable[[str], bool]) -> Reply:
    """Returns what may be sent after a failed commit. Nobody may be promised what is not yet durable."""
    if isinstance(reply, messages.Why):
        reason = "; ".join(filter(None, (reply.why.reason, failure.message)))
        answer = f"{reply.why.answer}; {failure.message}"
        return messages.Why(replace(reply.why, reason=reason, answer=answer))
    if isinstance(reply, messages.Progress) and not has_changes_to(reply.job.id):
        return reply
    return reply if isinstance(reply, _PROMISING_NOTHING) else failure
