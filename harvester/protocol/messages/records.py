"""The messages about the records that outlast jobs: the audit record, past jobs, and the work done."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from harvester.model import Amount, Seconds, ShortText, State
from harvester.protocol.messages.base import Reply, Request

RECORDS_PER_PAGE_MAX = 2000

Breakdown = Literal["user", "group", "machine"]


class Moment(Struct, frozen=True):
    """A time in seconds since the epoch, or so many seconds ago by the coordinator's clock."""

    seconds: Seconds = 0.0
    is_ago: bool = False

    def resolve(self, wall_time: float) -> float:
        return max(0.0, wall_time - self.seconds) if self.is_ago else self.seconds


class AuditEntry(Struct, frozen=True):
    at: float
    actor: str
    action: str
    subject: str
    detail: str


class ListAudit(Request, frozen=True):
    """Asks for a page of the entries that match all of these filters, oldest first. The reply is `Audit`."""

    since: Moment = Moment()
    user: ShortText | None = None
    job: ShortText | None = None
    machine: ShortText | None = None
    after: Amount = 0
    """This is the `more_after` of the previous page."""


class Audit(Reply, frozen=True):
    entries: list[AuditEntry]
    more_after: int | None
    """This is None on the last page."""


class PastJob(Struct, frozen=True):
    """What is remembered of a job that has ended."""

    id: str
    number: int | None
    name: str
    user: str
    command: list[str]
    state: State
    exit_code: int | None
    submitted_at: float
    started_at: float | None
    ended_at: float | None
    cpus: int
    cpu_s: float | None
    tasks: int
    machines: list[str]


class ListPastJobs(Request, frozen=True):
    """Asks for a page of the jobs that have ended, newest first. The reply is `PastJobs`."""

    since: Moment = Moment()
    """The job ended at or after this time."""
    user: ShortText | None = None
    limit: Annotated[int, Meta(ge=1, le=RECORDS_PER_PAGE_MAX)] = RECORDS_PER_PAGE_MAX
    before: tuple[Seconds, Amount] | None = None
    """This is the `more_before` of the previous page."""


class PastJobs(Reply, frozen=True):
    jobs: list[PastJob]
    more_before: tuple[float, int] | None
    """This is None on the last page."""


class UsageRow(Struct, frozen=True):
    """The work of one user, group or machine, or of all together."""

    name: str
    cpu_hours: float
    """This is the cpus that were set aside, times the hours for which the jobs ran."""
    used_cpu_hours: float
    saved_cpu_hours: float
    """This work was carried on from a checkpoint, after its job had had to leave a machine."""
    lost_cpu_hours: float
    """This work was in no checkpoint when its job had to leave a machine."""
    energy_kwh: float
    measured_kwh: float
    """This much of the energy was measured, and the rest is an estimate."""
    energy_basis: Literal["measured", "partly measured", "estimate"]


class UsageView(Struct, frozen=True, omit_defaults=True):
    """The work done in a period. It has only the breakdowns that were asked for."""

    since: float | None
    until: float
    total: UsageRow
    watts_per_cpu: float
    energy_assumption: str
    by_user: list[UsageRow] | None = None
    by_group: list[UsageRow] | None = None
    by_machine: list[UsageRow] | None = None

    @property
    def breakdowns(self) -> dict[Breakdown, list[UsageRow]]:
        every: dict[Breakdown, list[UsageRow] | None] = {
            "user": self.by_user,
            "group": self.by_group,
            "machine": self.by_machine,
        }
        return {by: rows for by, rows in every.items() if rows is not None}


class AskUsageReport(Request, frozen=True):
    """Asks what work was done in a period. The reply is `UsageReport`."""

    since: Moment = Moment()
    until: Moment | None = None
    by: Breakdown | None = None


class UsageReport(Reply, frozen=True):
    report: UsageView
