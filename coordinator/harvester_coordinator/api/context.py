"""What a request's handler has to work with, and how handlers are listed."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from harvester.model import Role
from harvester.model.modules import Module
from harvester.protocol.messages import Request
from harvester_coordinator.api.changed_jobs import ChangedJobs
from harvester_coordinator.api.replies import Answer
from harvester_coordinator.core.events import Event
from harvester_coordinator.core.state.records import Job
from harvester_coordinator.core.views.site import SiteViews
from harvester_coordinator.membership.member_record import Member
from harvester_coordinator.membership.registry import MemberRegistry
from harvester_coordinator.storage.storage import Storage

_Request = TypeVar("_Request", bound=Request)


class Api(NamedTuple):
    """A handler reads the core through `views`, and changes it only by passing an event to `apply`."""

    views: SiteViews
    storage: Storage
    registry: MemberRegistry
    apply: Callable[[Event], None]
    notice: Callable[[str], None]
    """This wakes the long polls that wait for news of a job."""
    reload: Callable[[str], str]
    """This reads the settings again, on behalf of the member with this name."""
    check_destination: Callable[[str], object]
    """This raises `HarvesterError` for a URL of `--notify` that the admin has not allowed."""
    changed_jobs: ChangedJobs
    modules: Callable[[], dict[str, Module]] = dict
    """This returns the modules that the admin's present settings describe."""
    watts_per_cpu: float = 0.0
    """The report assumes this where energy is not measured."""
    has_hung_up: Callable[[str], bool] = lambda machine: False
    """This says whether the connection over which a machine last reported has closed."""

    def is_gone(self, machine: str) -> bool:
        """Says whether a machine's agent has stopped, was killed, or has been silent for a whole lease."""
        return self.views.is_gone(machine) or self.has_hung_up(machine)

    def audit(
        self,
        member: Member,
        action: str,
        subject: str,
        detail: str | Sequence[str] = "",
        *,
        job: Job | None = None,
        machine: str = "",
    ) -> None:
        """Records what a member has done, in the same commit as the change. Call it once that has succeeded.

        The action is the command's name, such as "drain" or "config set", and the subject is what it acted
        on. What the daemon does by itself is recorded with `storage.audit.record`, which this calls.
        """
        self.storage.audit.record(member.name, action, subject, detail, job=job, machine=machine)


Handler = Callable[[Api, Member, _Request], Answer]


class Routes(dict[type[Request], tuple[tuple[Role, ...], Handler[Any]]]):
    """Maps each type of request to the roles that may make it, and to its handler."""

    def add(
        self, request: type[_Request], roles: tuple[Role, ...]
    ) -> Callable[[Handler[_Request]], Handler[_Request]]:
        def register(handler: Handler[_Request]) -> Handler[_Request]:
            self[request] = roles, handler
            return handler

        return register
