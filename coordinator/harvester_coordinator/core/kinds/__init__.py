"""The rules that differ between the kinds of job. Each kind has a class behind the interface `JobRules`."""

from harvester.model import Array, Calls, Gang, JobKind, Service, Single
from harvester_coordinator.core.kinds.base import JobRules
from harvester_coordinator.core.kinds.gang import GangJob
from harvester_coordinator.core.kinds.items.array import ArrayJob
from harvester_coordinator.core.kinds.items.executor import ExecutorJob
from harvester_coordinator.core.kinds.service import ServiceJob
from harvester_coordinator.core.kinds.single import SingleJob
from harvester_coordinator.core.state.site_state import SiteState

RULES: dict[type[JobKind], type[JobRules]] = {
    Single: SingleJob,
    Gang: GangJob,
    Array: ArrayJob,
    Calls: ExecutorJob,
    Service: ServiceJob,
}


def rules_of(state: SiteState, job_id: str) -> JobRules:
    job = state.jobs[job_id]
    return RULES[type(job.spec.kind)](state, job)
