"""Follows all of a member folder's batch jobs, on one connection."""

from harvester.membership.member import MemberFolder


class Follower:
    def __init__(self, pool: MemberFolder, member: MemberFolder) -> None:
        self._pool = pool

    def run(self, *, until_idle: bool) -> None:
        raise NotImplementedError

    def stop(self) -> None:
        raise NotImplementedError
