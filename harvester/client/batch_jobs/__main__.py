"""The background process. It takes a member folder, and the name of a driver if it is to be that instead."""

import logging
import sys
from contextlib import suppress
from logging.handlers import RotatingFileHandler
from pathlib import Path

from harvester.client.batch_jobs import at_login, background, drivers
from harvester.client.batch_jobs.records import Records
from harvester.errors import HarvesterError
from harvester.host import locks
from harvester.membership.member import MemberFolder

_LOG_BYTES_MAX = 1 << 20
_PATIENCE_S = 30 * 86400.0
_PATIENCE_IF_TEMPORARY_S = 300.0
"""A pool that was set up in the temporary folder, as a trial, seldom comes back once it has stopped."""

_log = logging.getLogger(__name__)


def follow(member: MemberFolder) -> None:
    """Follows jobs until none is left, unless another process does.

    A command that records a job starts no follower while the lock is held. So this looks for jobs once more
    after it has let go of the lock.
    """
    records = Records(member)
    while True:
        with locks.if_free(background.follower_lock(member)) as is_ours:
            if not is_ours:
                return
            # This import is slow, so the lock is taken first.
            from harvester.client.batch_jobs.follower import Follower

            with suppress(OSError):
                at_login.add(member)
            patience_s = _PATIENCE_IF_TEMPORARY_S if at_login.is_temporary(member.path) else _PATIENCE_S
            Follower(member, member).run(until_idle=True, patience_s=patience_s)
            with suppress(OSError):
                at_login.remove(member)
                records.expire()
        if not records.entries():
            return


def main(folder: str, driver: str | None = None) -> int:
    member = MemberFolder(Path(folder))
    try:
        if not member.has_joined:
            return 0
        handler = RotatingFileHandler(
            member.path / "follower.log", maxBytes=_LOG_BYTES_MAX, backupCount=1, encoding="utf-8"
        )
        logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s", handlers=[handler])
        if driver:
            drivers.run(member, driver)
        else:
            follow(member)
    except Exception as error:
        if member.has_joined:
            _log.error("stopped: %s", error, exc_info=not isinstance(error, HarvesterError))
        if member.has_joined and not driver:
            Records(member).leave_notice(f"the delivery of batch jobs had stopped, and starts again: {error}")
        return 1
    finally:
        if not member.has_joined:
            at_login.remove(member)
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
