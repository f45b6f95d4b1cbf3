"""Connects one of Slurm's commands to the pool."""

from typing import Self

from harvester.client.batch_jobs import background
from harvester.membership.connect import connect
from harvester.membership.member import MemberFolder


class Connection:
    """A connection to the joined pool. Making one restarts the follower if it has work, as after a reboot."""

    def __init__(self, *, persistent: bool = False) -> None:
        """A persistent connection waits out any outage, once the coordinator has answered."""
        self.member = MemberFolder.for_commands()
        membership = self.member.membership()
        self.name = membership.name
        background.resume(self.member)
        self.channel = connect(membership.endpoint, persistent=persistent)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.channel.close()
