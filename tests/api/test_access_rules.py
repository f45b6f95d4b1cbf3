"""What each member may ask for, and which jobs and chunks each can reach."""

import time

import msgspec
import pytest

from harvester.errors import ErrorCode, RequestError
from harvester.membership import certificates
from harvester.model import AttemptKey, JobSpec, Role, Signal, Snapshot
from harvester.model.upgrades import UpgradeState
from harvester.protocol import messages
from harvester_checkpoint.store.blobs import digest_of, split_bytes
from harvester_checkpoint.store.manifest import File, Link, Manifest
from harvester_coordinator.api import router
from harvester_simulator.guest import NOTHING

KEY = "ab" * 16
NO_ATTEMPT = AttemptKey("aaaaaaaa", "bbbbbbbb", 0, 1)


def requests_about(job):
    return [
        messages.Watch(job),
        messages.AskNews(job, []),
        messages.AskWhy(job),
        messages.AskJobUse(job),
        messages.ReadOutput(job, 0, 1, "stdout", 0, 5),
        messages.Cancel(job),
        messages.CloseInputs(job),
        messages.SendSignal(job, KEY, Signal("SIGUSR1")),
        messages.Hold(job),
        messages.Release(job),
        messages.Retry(job, KEY),
        messages.Migrate(job),
        messages.WatchMove(job, 1, 1),
        messages.Received(job),
        messages.Forget(job),
        messages.ListItemResults(job),
        messages.ListTasks(job),
        messages.MergeOutputs(job),
        messages.SubmitCalls(job, 0, [], 0),
        messages.GetResults(job, [], 0, 0),
    ]


ADMIN_ONLY = [
    messages.StartUpgrade(b"", "1.0", NOTHING, None, 1),
    messages.StopUpgrade(),
    messages.ShowUpgrade(),
    messages.Invite(b""),
    messages.Revoke(b""),
    messages.ListInvitations(),
    messages.Extend(KEY, None),
    messages.Suspend(KEY),
    messages.LiftSuspension(KEY),
    messages.ReplaceKey(KEY, messages.AddDevice("laptop", bytes(32), 60)),
    messages.Drain("desk"),
    messages.ChangeSetting("grace", "1m"),
    messages.ListSettings(),
    messages.Examine(KEY, ()),
    messages.Label(("desk",), "lab"),
    messages.Reload(),
    messages.Reserve(KEY, "ada", 0, 1),
    messages.Unreserve(KEY),
]
FOR_USERS = [
    messages.Submit(KEY, JobSpec(("job",), NOTHING)),
    messages.ReserveNumbers(),
    messages.FindJobs(()),
    messages.ListJobs(),
    messages.AskSources(),
    messages.AskOffer(),
    messages.AskOverview(),
    messages.AskPoolUse(),
    messages.WatchChanges(),
    messages.WatchOwnJobs(),
    messages.ListMachines(),
    messages.ListMembers(),
    messages.ListDevices(),
    messages.AddDevice("laptop", bytes(32), 60),
    messages.RevokeDevice("laptop"),
    messages.ListReservations(),
    messages.ListSites(),
    messages.ListUsers(),
    messages.ListAudit(),
    messages.ListPastJobs(),
    messages.AskUsageReport(),
    messages.FindMissing(None, []),
    messages.PutChunks(None, []),
    messages.GetChunks(None, []),
    *requests_about("last"),
]
FOR_AGENTS = [
    messages.AskForRelease(),
    messages.ReportUpgrade("", UpgradeState.WAITING),
    messages.GetReleaseChunk(bytes(32)),
    messages.Append(NO_ATTEMPT, "stdout", 0, b""),
    messages.CommitSnapshot(NO_ATTEMPT, Snapshot(1, NOTHING, {})),
    messages.AnnounceImage(NO_ATTEMPT, []),
    messages.ListArrivals(NO_ATTEMPT, 0),
    messages.GetBatch(NO_ATTEMPT, 1, [], 1),
]
FOR_ALL = [messages.AskTime()]
EVERY_REQUEST = [*ADMIN_ONLY, *FOR_USERS, *FOR_AGENTS, *FOR_ALL]


def is_refused_for_its_role(member, request):
    try:
        member.ask(request)
    except RequestError as error:
        return error.cause is ErrorCode.DENIED and f"{member.name} has the role" in str(error)
    return False


@pytest.mark.parametrize(
    ("role", "refused"),
    [
        (Role.USER, [*ADMIN_ONLY, *FOR_AGENTS]),
        (Role.AGENT, [*ADMIN_ONLY, *FOR_USERS]),
        (Role.COORDINATOR, ADMIN_ONLY),
        (Role.ADMIN, []),
    ],
)
def test_each_role_is_refused_exactly_the_requests_of_other_roles(site, role, refused):
    assert {type(request) for request in EVERY_REQUEST} == router.ROUTES.keys()
    member = site.admin if role is Role.ADMIN else site.enrol("member", role)
    assert [request for request in EVERY_REQUEST if is_refused_for_its_role(member, request)] == refused


def test_a_revoked_member_and_a_tokens_holder_can_ask_for_nothing(site, ada):
    holder = certificates.invitation_keys(site.invite(Role.USER)).public
    ada.ask(messages.ListJobs())
    site.admin.ask(messages.Revoke(site.sign(certificates.Revocation(ada.key))))
    for request in EVERY_REQUEST:
        with pytest.raises(RequestError, match="ada was revoked"):
            ada.ask(request)
        with pytest.raises(RequestError, match="only for `harvester join`"):
            site.answer(holder, request)


def test_only_statements_that_the_pools_key_has_signed_count(site, ada):
    seed = certificates.new_seed()
    invitation = certificates.Invitation(certificates.signing_key(seed), Role.ADMIN, None, time.time() + 99)
    revocation = certificates.Revocation(ada.key)
    for request, statement in ((messages.Invite, invitation), (messages.Revoke, revocation)):
        with pytest.raises(RequestError, match="signature"):
            site.admin.ask(request(certificates.sign(statement, seed)))
        site.admin.ask(request(site.sign(statement)))


def test_a_user_cannot_tell_anothers_job_from_one_that_does_not_exist(ada, eve):
    job = ada.submit()
    for request in requests_about(job):
        with pytest.raises(RequestError, match="you have no job"):
            eve.ask(request)
    with pytest.raises(RequestError, match="you have no job"):
        eve.submit(after=(job,))
    assert eve.ask(messages.ListJobs()).jobs == []
    assert [each.id for each in ada.ask(messages.ListJobs()).jobs] == [job]
    assert ada.state_of(job) == "queued"


def test_a_user_reaches_only_their_own_chunks(site, ada, eve, agent):
    secret = b"ada's data"
    job = ada.submit({"secret": secret})
    attempt = agent.start()
    inputs = ada.ask(messages.Watch(job)).inputs
    assert ada.download(secret) == secret
    assert site.admin.download(secret, job=job) == secret

    assert eve.ask(messages.FindMissing(None, [digest_of(secret)])).digests == [digest_of(secret)]
    for where in ({}, {"job": job}, {"attempt": attempt}):
        with pytest.raises(RequestError):
            eve.download(secret, **where)
    with pytest.raises(RequestError, match="not at the coordinator"):
        eve.ask(messages.Submit(KEY, JobSpec(("cat", "secret"), inputs)))


def test_an_agent_reaches_only_its_current_attempts(site, ada, agent):
    own = b"this job's"
    foreign = b"an earlier job's"
    stolen = ada.ask(messages.Watch(ada.submit({"data": foreign}))).inputs
    earlier = agent.start()
    agent.finish(earlier)
    ada.submit({"data": own})
    current = agent.start()
    other = site.enrol("other", Role.AGENT)

    assert agent.download(own, current) == own
    assert agent.ask(messages.FindMissing(current, [digest_of(foreign)])).digests == [digest_of(foreign)]
    for member, request in (
        (agent, messages.GetChunks(current, [digest_of(foreign)])),
        (agent, messages.GetChunks(None, [digest_of(own)])),
        (agent, messages.GetChunks(earlier, [digest_of(foreign)])),
        (agent, messages.Append(earlier, "stdout", 0, b"late")),
        (agent, messages.CommitSnapshot(current, Snapshot(9, stolen, {}))),
        (other, messages.GetChunks(current, [digest_of(own)])),
        (other, messages.Append(current, "stdout", 0, b"forged")),
    ):
        with pytest.raises(RequestError):
            member.ask(request)


@pytest.mark.parametrize(
    "entries",
    [
        (File(b"../../outside", split_bytes(b"gotcha")),),
        (File(b"/outside", split_bytes(b"gotcha")),),
        (Link(b"door", b"/"), File(b"door/outside", split_bytes(b"gotcha"))),
    ],
)
def test_a_manifest_that_would_write_outside_its_folder_is_refused(ada, agent, entries):
    listed = msgspec.msgpack.encode(Manifest(entries))
    ada.submit()
    attempt = agent.start()
    ada.ask(messages.PutChunks(None, [listed, b"gotcha"]))
    agent.ask(messages.PutChunks(attempt, [listed, b"gotcha"]))

    with pytest.raises(RequestError, match="unsafe path"):
        ada.ask(messages.Submit(KEY, JobSpec(("true",), split_bytes(listed))))
    with pytest.raises(RequestError, match="unsafe path"):
        agent.ask(messages.CommitSnapshot(attempt, Snapshot(1, split_bytes(listed), {})))


@pytest.mark.parametrize(
    ("stop", "undo"),
    [(messages.Hold, messages.Release), (messages.Cancel, lambda job: messages.Retry(job, KEY))],
)
def test_only_the_admin_restarts_what_the_admin_has_stopped(site, ada, stop, undo):
    for stopper in (site.admin, ada):
        job = ada.submit()
        stopper.ask(stop(job))
        if stopper is site.admin:
            with pytest.raises(RequestError, match="stopped by admin"):
                ada.ask(undo(job))
            assert ada.ask(messages.AskWhy(job)).why.reason.startswith("admin has")
        stopper.ask(undo(job))
        assert ada.state_of(job) == "queued"
