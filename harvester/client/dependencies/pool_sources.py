"""Asks the pool what its machines can fetch for themselves, so that the rest can be sent with a job."""

from harvester.errors import Unreachable
from harvester.membership.connect import ask
from harvester.membership.member import MemberFolder
from harvester.model import PackageSources
from harvester.protocol import messages


def of_machines() -> tuple[PackageSources, ...]:
    """Returns each distinct answer of the pool's machines. There is none without a pool, or a machine."""
    if not MemberFolder.for_commands().has_joined:
        return ()
    try:
        return ask(messages.AskSources(), messages.Sources).sources
    except Unreachable:  # The job may yet run here. If it does not, submitting it reports the error.
        return ()
