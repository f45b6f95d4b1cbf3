"""Answers what listings and the web page ask: pages of jobs, use over time, and news of any change."""

import secrets
import time
from itertools import takewhile

from harvester.protocol import messages
from harvester.protocol.messages import Reply
from harvester_coordinator.api import access
from harvester_coordinator.api.access import USERS
from harvester_coordinator.api.context import Api, Routes
from harvester_coordinator.api.replies import ANY_CHANGE, Answer, LongPoll
from harvester_coordinator.core.state.records import Job
from harvester_coordinator.membership.member_record import Member

_WATCH_S = 5.0
_FIRST_REVISION = secrets.randbits(48)
"""The core counts changes from zero. With this added, a revision from before a restart is not met again."""

routes = Routes()


@routes.add(messages.ListJobs, USERS)
def list_jobs(api: Api, member: Member, request: messages.ListJobs) -> Answer:
    return api.views.job_page(access.viewer(member), request)


@routes.add(messages.FindJobs, USERS)
def find_jobs(api: Api, member: Member, request: messages.FindJobs) -> Answer:
    found = (access.look_up(api, member, name) for name in request.names)
    ids = [job.id if isinstance(job, Job) else None for job in found]
    views = api.views.brief_views(dict.fromkeys(filter(None, ids)))
    described = {None, *(view.id for view in views)}
    return messages.FoundJobs(list(takewhile(described.__contains__, ids)), views)


@routes.add(messages.AskOverview, USERS)
def overview(api: Api, member: Member, request: messages.AskOverview) -> Answer:
    return messages.Overview(api.views.overview(access.viewer(member)))


@routes.add(messages.AskJobUse, USERS)
def job_use(api: Api, member: Member, request: messages.AskJobUse) -> Answer:
    return api.storage.use_history.job_use(access.find_job(api, member, request.job).id)


@routes.add(messages.AskPoolUse, USERS)
def pool_use(api: Api, member: Member, request: messages.AskPoolUse) -> Answer:
    return api.storage.use_history.pool_use(request.span_s, time.time())


@routes.add(messages.WatchChanges, USERS)
def watch_changes(api: Api, member: Member, request: messages.WatchChanges) -> Answer:
    viewer = access.viewer(member)

    def look(is_late: bool) -> Reply | None:
        revisions = messages.Revisions(
            _FIRST_REVISION + api.views.jobs_revision(viewer), _FIRST_REVISION + api.views.machines_revision()
        )
        return messages.Changes(revisions) if is_late or revisions != request.seen else None

    return LongPoll(ANY_CHANGE, look, _WATCH_S)
