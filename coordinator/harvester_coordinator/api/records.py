"""Answers the requests for the audit record, past jobs and the report. A user sees only their own jobs."""

import math
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Literal

from msgspec.structs import replace

from harvester.errors import RequestError
from harvester.protocol import messages
from harvester.protocol.messages import Breakdown, UsageRow
from harvester_coordinator.api import access
from harvester_coordinator.api.access import USERS
from harvester_coordinator.api.context import Api, Routes
from harvester_coordinator.api.replies import Answer, Deferred
from harvester_coordinator.core.state.work import WorkAmounts
from harvester_coordinator.membership.member_record import Member
from harvester_coordinator.storage.work_log import WorkSums

NO_GROUP = "(none)"
_HOUR_S = 3600
_JOULES_PER_KWH = 3.6e6

routes = Routes()


@routes.add(messages.ListAudit, USERS)
def list_audit(api: Api, member: Member, request: messages.ListAudit) -> Answer:
    if request.job and (job := access.look_up(api, member, request.job)):
        request = replace(request, job=job.id)
    viewer = access.viewer(member)
    return Deferred(lambda: api.storage.audit.page(viewer, request), lambda page: page)


@routes.add(messages.ListPastJobs, USERS)
def list_past_jobs(api: Api, member: Member, request: messages.ListPastJobs) -> Answer:
    viewer = access.viewer(member)
    return Deferred(lambda: api.storage.history.page(viewer, request), lambda page: page)


@routes.add(messages.AskUsageReport, USERS)
def report_usage(api: Api, member: Member, request: messages.AskUsageReport) -> Answer:
    """The stored work is added up on another thread, and the work of this moment on the loop."""
    now = time.time()
    since = request.since.resolve(now)
    until = request.until.resolve(now) if request.until else math.inf
    if since >= min(until, now) and request.since != messages.Moment():
        raise RequestError("the period is empty; give a --since that is before --until, and in the past")
    config = api.views.scheduling_config
    sums = WorkSums(access.viewer(member), since, until)
    by_kind: dict[Breakdown, dict[str, list[WorkAmounts]]] = defaultdict(lambda: defaultdict(list))

    def sort_parts() -> None:
        for user, group, machine, amounts in sums.parts:
            by_kind["user"][user].append(amounts)
            by_kind["group"][group or config.group_of(user) or NO_GROUP].append(amounts)
            by_kind["machine"][machine].append(amounts)
        sums.parts.clear()
        for by_name in by_kind.values():
            for parts in by_name.values():
                parts[:] = [_sum_of(parts)]

    def count_stored() -> None:
        api.storage.work.count_committed(sums)
        sort_parts()

    def finish(_: None) -> Answer:
        api.storage.work.count_the_rest(sums)
        sums.add(api.views.unstored_work())
        sort_parts()
        watts = api.watts_per_cpu
        total = _sum_of([amounts for (amounts,) in by_kind["user"].values()])
        assumption = f"where energy is not measured, the estimate assumes {watts:g} W for each busy cpu"
        view = messages.UsageView(
            since or None,
            min(until, now),
            _row("total", total, watts),
            watts,
            assumption,
            by_user=rows_by("user"),
            by_group=rows_by("group"),
            by_machine=rows_by("machine"),
        )
        return messages.UsageReport(view)

    def rows_by(kind: Breakdown) -> list[UsageRow] | None:
        if request.by not in (None, kind):
            return None
        rows = (_row(name, amounts, api.watts_per_cpu) for name, (amounts,) in by_kind[kind].items())
        return sorted(rows, key=lambda row: (-row.cpu_hours, row.name))

    return Deferred(count_stored, finish)


def _sum_of(parts: Sequence[WorkAmounts]) -> WorkAmounts:
    return WorkAmounts(*map(math.fsum, zip(*parts, strict=True)))


def _row(name: str, amounts: WorkAmounts, watts_per_cpu: float) -> UsageRow:
    measured_kwh = _rounded(amounts.joules / _JOULES_PER_KWH)
    estimated_kwh = _rounded(amounts.unmetered_cpu_s * watts_per_cpu / _JOULES_PER_KWH)
    basis: Literal["measured", "partly measured", "estimate"] = "estimate"
    if measured_kwh:
        basis = "partly measured" if estimated_kwh else "measured"
    return UsageRow(
        name=name,
        cpu_hours=_rounded(amounts.held_cpu_s / _HOUR_S),
        used_cpu_hours=_rounded(amounts.used_cpu_s / _HOUR_S),
        saved_cpu_hours=_rounded(amounts.saved_cpu_s / _HOUR_S),
        lost_cpu_hours=_rounded(amounts.lost_cpu_s / _HOUR_S),
        energy_kwh=_rounded(measured_kwh + estimated_kwh),
        measured_kwh=measured_kwh,
        energy_basis=basis,
    )


def _rounded(amount: float) -> float:
    return max(0.0, round(amount, 9))
