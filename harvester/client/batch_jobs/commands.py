"""What `harvester wait` and `harvester retry` do for a job that the follower delivers."""

import os
from pathlib import Path

from harvester.client.batch_jobs import background
from harvester.client.batch_jobs.records import FollowedJob, Records
from harvester.client.batch_jobs.waiting import Waiter
from harvester.errors import RequestError
from harvester.membership.member import MemberFolder
from harvester.model.views import JobView
from harvester.protocol.messages import AskNews, News
from harvester.protocol.rpc import RpcClient


def record_of(channel: RpcClient, member: MemberFolder, view: JobView) -> FollowedJob | None:
    """Returns None for a job that was submitted from another member folder, or too long ago."""
    record = Records(member).job(view.number) if view.number else None
    try:
        return record if record and channel.call(AskNews(record.key, []), News).job.id == view.id else None
    except RequestError:  # The record is from a pool that was joined earlier.
        return None


def is_delivered_near(record: FollowedJob, folder: Path) -> bool:
    """Says whether a folder is the one that the job's files come to, or lies inside it."""
    return os.path.isdir(record.root) and folder.resolve().is_relative_to(record.root)


def await_delivery(member: MemberFolder, number: int) -> None:
    """Waits for the follower, since a second delivery would append the job's lines a second time.

    The follower first looks at the job again, in case it had given up, or the job has been retried.
    """
    background.follow_again(member, number)
    Waiter(member).wait_for(number)
