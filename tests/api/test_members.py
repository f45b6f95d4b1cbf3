"""Classes, devices, admins, suspensions and reinstalled machines, through the coordinator's handlers."""

import time

import pytest
from msgspec.structs import replace

from harness.in_process_site import AgentCaller, Caller
from harvester.errors import RequestError
from harvester.membership import certificates
from harvester.membership.certificates import Certificate, Claim, Invitation, Revocation
from harvester.model import Availability, Role, State
from harvester.protocol import messages
from harvester_coordinator.gossip.packets import BODY_BYTES_MAX
from harvester_coordinator.membership.member_record import fact_of, member_in
from harvester_coordinator.membership.people import DEVICES_MAX


def new_key():
    return certificates.connection_keys(certificates.new_seed()).public


def invite(site, role=Role.USER, uses=None, until=None, by=None):
    seed = certificates.new_seed()
    invitation = Invitation(certificates.signing_key(seed), role, None, time.time() + 600, uses)
    (by or site.admin).ask(messages.Invite((by or site).sign(invitation), until))
    return seed


def join(site, seed, name, key=None, kind=Caller, **fields):
    key = key or new_key()
    claim = certificates.sign(Claim(key, name, **fields), seed)
    joined = site.answer(certificates.invitation_keys(seed).public, messages.Join(claim))
    member = kind(site, key, joined.name)
    member.certificate = Certificate(joined.invitation, claim)
    return member


def appoint(site, name, by=None):
    seed = certificates.new_seed()
    admin = join(site, invite(site, Role.ADMIN, by=by), name, signing_key=certificates.signing_key(seed))
    admin.sign = lambda statement: certificates.sign_as_delegate(statement, seed, admin.certificate)
    return admin


def add_device(person, name, replacing=None):
    seed = certificates.new_seed()
    request = messages.AddDevice(name, certificates.signing_key(seed), 600)
    request = messages.ReplaceKey(replacing.key.hex(), request) if replacing else request
    person.ask(request)
    person.ask(request)  # Any request may arrive twice.
    return seed


def revoke(site, key, by=None):
    return (by or site.admin).ask(messages.Revoke((by or site).sign(Revocation(key)))).note


def listed(site):
    return {each.name: each.state for each in site.admin.ask(messages.ListMembers()).members}


def invitations(site):
    return site.admin.ask(messages.ListInvitations()).invitations


def jobs_of(member):
    return [job.id for job in member.ask(messages.ListJobs()).jobs]


def report_running(agent, attempt, *, savable):
    return agent.report(messages.AttemptReport(attempt, State.RUNNING, True, savable=savable))


def test_a_class_gets_as_many_separate_identities_as_its_token_has_uses(site):
    seed = invite(site, uses=3)
    first, second = join(site, seed, "sam"), join(site, seed, "sam")
    assert join(site, seed, "sam", first.key).name == "sam"
    third = join(site, seed, "admin")
    assert [second.name, third.name] == ["sam-2", "admin-2"]
    with pytest.raises(RequestError, match="used by all of the 3"):
        join(site, seed, "late")
    assert join(site, seed, "sam", second.key).name == "sam-2"

    job = first.submit({"data": b"secret"})
    assert (jobs_of(first), jobs_of(second)) == ([job], [])
    with pytest.raises(RequestError):
        second.download(b"secret")
    (view,) = invitations(site)
    assert (view.state, view.uses, view.used_by) == ("used", 3, ["admin-2", "sam", "sam-2"])


def test_revoking_a_student_leaves_the_class_and_frees_neither_name_nor_place(site):
    seed = invite(site, uses=3)
    sam, kim = join(site, seed, "sam"), join(site, seed, "kim")
    assert "still open" in revoke(site, sam.key)
    kim.submit()
    assert join(site, seed, "sam").name == "sam-2"
    assert invitations(site)[0].state == "used"


def test_a_student_cannot_take_a_name_that_is_promised_to_another(site):
    site.invite(Role.USER, "prof")
    assert join(site, invite(site, uses=2), "prof").name == "prof-2"


@pytest.mark.parametrize(
    ("terms", "told"),
    [
        ({"role": Role.ADMIN, "uses": 2}, "serves once"),
        ({"role": Role.COORDINATOR, "uses": 2}, "serves once"),
        ({"uses": 0}, "at least one"),
        ({"role": Role.AGENT, "until": 1e10}, "only a user's"),
        ({"until": 5}, "over already"),
    ],
)
def test_terms_that_make_no_sense_are_refused(site, terms, told):
    with pytest.raises(RequestError, match=told):
        invite(site, **terms)
    assert invitations(site) == []


def test_an_ended_membership_keeps_its_jobs_until_it_is_extended(site, monkeypatch):
    seed = invite(site, uses=5, until=time.time() + 100)
    sam, kim = join(site, seed, "sam"), join(site, seed, "kim")
    job = sam.submit()
    later = time.time() + 200
    monkeypatch.setattr(time, "time", lambda: later)
    site.tick(later)
    with pytest.raises(RequestError, match=r"sam's membership ended on .* held and results are kept"):
        jobs_of(sam)
    with pytest.raises(RequestError, match="has expired"):
        join(site, seed, "late")
    assert "membership has ended" in str(site.admin.ask(messages.AskWhy(job)))
    assert (site.admin.state_of(job), listed(site)["sam"]) == (State.HELD, "ended")

    site.admin.ask(messages.Extend(sam.key.hex(), later + 50))
    assert (sam.state_of(job), listed(site)["kim"]) == (State.QUEUED, "ended")
    site.admin.ask(messages.Extend(invitations(site)[0].key, None))
    assert jobs_of(kim) == jobs_of(join(site, seed, "late")) == []


def test_a_second_device_is_the_same_person_and_outlives_the_first(site, ada, eve):
    job = ada.submit({"data": b"mine"})
    seed = add_device(ada, "laptop")
    with pytest.raises(RequestError, match="only for `harvester join`"):
        site.answer(certificates.invitation_keys(seed).public, messages.ListJobs())
    with pytest.raises(RequestError, match="already enrolled"):
        join(site, seed, "thief", eve.key)
    laptop = join(site, seed, "anything")
    assert join(site, seed, "anything", laptop.key).name == "ada"
    with pytest.raises(RequestError, match="has been used"):
        join(site, seed, "another")
    with pytest.raises(RequestError, match="takes the pool's admin"):
        eve.ask(messages.RevokeDevice("laptop", ada.key.hex()))

    laptop.ask(messages.RevokeDevice("first"))
    with pytest.raises(RequestError, match="this device of ada's was revoked"):
        jobs_of(ada)
    with pytest.raises(RequestError, match="only device"):
        laptop.ask(messages.RevokeDevice("laptop"))
    assert laptop.state_of(job) is State.QUEUED and laptop.download(b"mine", job=job) == b"mine"
    assert site.views.jobs[laptop.submit()].user == site.views.jobs[job].user
    assert listed(site) == {"admin": "active", "ada": "active", "eve": "active"}

    revoke(site, ada.key)
    with pytest.raises(RequestError, match="ada was revoked"):
        jobs_of(laptop)


def test_replacing_a_key_stops_every_old_one_and_cancels_nothing(site, ada):
    job = ada.submit()
    thiefs, spare = join(site, add_device(ada, "thief"), "x"), add_device(ada, "spare")
    seed = add_device(site.admin, "replacement", replacing=ada)
    for old in (ada, thiefs):
        with pytest.raises(RequestError, match="was revoked"):
            jobs_of(old)
    with pytest.raises(RequestError, match="was revoked"):
        join(site, spare, "x")
    assert join(site, seed, "x").state_of(job) is State.QUEUED


def test_a_persons_record_is_bounded_and_a_forgotten_first_key_stays_out(site, ada):
    laptop = join(site, add_device(ada, "laptop"), "x")
    laptop.ask(messages.RevokeDevice("first"))
    for _ in range(2 * DEVICES_MAX):
        add_device(laptop, "phone")
        laptop.ask(messages.RevokeDevice("phone"))
    names = [each.name for each in laptop.ask(messages.ListDevices()).devices]
    assert len(names) <= DEVICES_MAX + 2 and "first" not in names
    with pytest.raises(RequestError, match="was revoked"):
        jobs_of(ada)


def test_a_second_admin_invites_and_revokes_and_their_invitees_outlast_them(site, ada):
    bea = appoint(site, "bea")
    seed = invite(site, uses=5, by=bea)
    sam = join(site, seed, "sam")
    revoke(site, ada.key, by=bea)
    with pytest.raises(RequestError, match="cannot be revoked"):
        revoke(site, site.admin.key, by=bea)

    assert "stay" in revoke(site, bea.key)
    assert listed(site) == {"admin": "active", "ada": "revoked", "bea": "revoked", "sam": "active"}
    with pytest.raises(RequestError, match="was revoked"):
        join(site, seed, "late")
    with pytest.raises(RequestError, match="not one of the pool's admins"):
        site.admin.ask(messages.Revoke(bea.sign(Revocation(sam.key))))


def test_the_longest_chain_of_admins_passes_another_sites_check(site):
    admin = None
    for number in range(certificates.APPOINTMENTS_MAX):
        admin = appoint(site, f"{number}".ljust(64, "a"), by=admin)
    with pytest.raises(RequestError, match="chain of admins"):
        appoint(site, "further", by=admin)
    agent = join(
        site, invite(site, Role.AGENT, by=admin), "d" * 64, cards=("0" * 16,) * 8, installation="0" * 32
    )
    revoke(site, agent.key, by=admin)
    for member in site.registry.records():
        fact = fact_of(member)
        assert len(fact.body) <= BODY_BYTES_MAX and member_in(fact, site.pool_key) == member


def test_only_an_admins_signature_passes_as_one(site):
    bea, seed = appoint(site, "bea"), certificates.new_seed()
    eve = join(site, invite(site), "eve", signing_key=certificates.signing_key(seed))
    statement = Revocation(eve.key)
    assert certificates.verify_from_admin(bea.sign(statement), site.pool_key, Revocation) == statement
    for forged in (
        certificates.sign_as_delegate(statement, seed, eve.certificate),
        certificates.sign_as_delegate(statement, seed, bea.certificate),
        certificates.sign_as_delegate(statement, seed, replace(bea.certificate, claim=eve.certificate.claim)),
        bea.sign(statement)[:40],
    ):
        with pytest.raises(RequestError, match="right signature"):
            certificates.verify_from_admin(forged, site.pool_key, Revocation)


def test_a_revoked_admin_cannot_come_back_with_the_token_of_a_key_that_they_replaced(site, ada, eve):
    bea = appoint(site, "bea")
    kept = add_device(bea, "replacement", replacing=ada)
    eves = join(site, add_device(bea, "replacement", replacing=eve), "x")
    revoke(site, bea.key)
    with pytest.raises(RequestError, match="token was revoked"):
        join(site, kept, "x")
    assert jobs_of(eves) == []


def record_of(site, caller):
    return next(each for each in site.registry.records() if each.key == caller.key.hex())


def test_the_founder_cannot_be_revoked_through_the_gossip(site):
    revocation = appoint(site, "bea").sign(Revocation(site.admin.key))
    founder = record_of(site, site.admin)
    assert site.registry.is_proven(fact_of(founder))
    assert not site.registry.is_proven(fact_of(replace(founder, revocation=revocation)))


def test_another_site_cannot_make_an_agent_of_an_admin(site):
    seed = invite(site, Role.COORDINATOR)
    physics = join(site, seed, "physics")
    for admin in (site.admin, appoint(site, "bea")):
        claim = certificates.sign(Claim(admin.key, admin.name, as_agent=True), seed)
        certificate = replace(physics.certificate, claim=claim)
        forged = replace(record_of(site, admin), role=Role.AGENT, certificate=certificate, renames=1)
        site.registry.absorb(fact_of(forged))
        assert admin.ask(messages.ListInvitations()).invitations


def test_another_site_can_pass_on_a_users_revocation_and_change_nothing_else(site, ada):
    record = record_of(site, ada)
    site.registry.absorb(fact_of(replace(record, name="prof", site="elsewhere", renames=1)))
    assert (jobs_of(ada), listed(site)["ada"]) == ([], "active")
    assert site.registry.absorb(fact_of(replace(record, revocation=site.sign(Revocation(ada.key)))))
    assert listed(site)["ada"] == "revoked"


def test_a_suspension_saves_and_holds_jobs_and_lifting_it_undoes_only_that(site, ada, agent):
    running, queued, own_hold = ada.submit(), ada.submit(not_before=time.time() + 1e5), ada.submit(held=True)
    attempt = agent.start()
    report_running(agent, attempt, savable=True)
    assert "cannot be saved" not in site.admin.ask(messages.Suspend(ada.key.hex(), "mining")).note
    assert (attempt, False) in report_running(agent, attempt, savable=True).preempt
    agent.leave_saved(attempt)
    assert {ada.state_of(job) for job in (running, queued, own_hold)} == {State.HELD}
    for act in (ada.submit, lambda: ada.ask(messages.Release(queued)), lambda: add_device(ada, "laptop")):
        with pytest.raises(RequestError, match=r"ada was suspended by admin \(mining\)"):
            act()

    site.admin.ask(messages.LiftSuspension(ada.key.hex()))
    assert ada.state_of(own_hold) is State.HELD and ada.state_of(queued) is not State.HELD
    assert site.views.tasks_of(running)[0].checkpoint and ada.state_of(running) is not State.HELD


@pytest.mark.parametrize("fails_to_save", [False, True])
def test_a_suspended_users_job_that_cannot_be_saved_runs_on_and_stays_held(site, ada, agent, fails_to_save):
    job = ada.submit()
    child = ada.submit(after=(job,))
    attempt = agent.start()
    report_running(agent, attempt, savable=fails_to_save)
    note = site.admin.ask(messages.Suspend(ada.key.hex())).note
    assert (job in note) is not fails_to_save
    assert report_running(agent, attempt, savable=False).preempt == ()
    assert site.views.tasks_of(job)[0].hold

    agent.finish(attempt, exit_code=3)
    site.admin.ask(messages.LiftSuspension(ada.key.hex()))
    assert (ada.state_of(job), ada.state_of(child)) == (State.FAILED, State.HELD)
    assert "comes after it" in str(ada.ask(messages.AskWhy(child)))


def test_only_users_can_be_suspended(site, agent):
    for member in (agent, site.admin):
        with pytest.raises(RequestError, match="only for users"):
            site.admin.ask(messages.Suspend(member.key.hex()))


def install(site, seed, name="desk", **fields):
    return join(site, seed, name, kind=AgentCaller, **fields)


def switch_off(agent):
    agent.availability = Availability.LOST
    agent.report()


def test_a_reinstalled_machine_takes_its_old_place_each_time(site, ada):
    seed = invite(site, Role.AGENT)
    first = old = install(site, seed, cards=("a", "b"))
    old.report()
    site.admin.ask(messages.Drain("desk"))
    for is_a_copy in (False, True):
        switch_off(old)
        new = install(site, seed, cards=("b",), is_a_copy=is_a_copy)
        new.place = first.key
        new.report()
        with pytest.raises(RequestError, match="newer installation has taken desk's place"):
            old.report()
        (machine,) = site.views.machine_views()
        assert (machine.name, machine.state) == ("desk", Availability.DRAINING)
        assert set(listed(site)) == {"admin", "ada", "desk"}
        old = new

    site.admin.ask(messages.Drain("desk", draining=False))
    job = ada.submit()
    new.finish(new.start())
    assert ada.state_of(job) is State.DONE

    revoke(site, first.key)
    for act in (new.report, lambda: install(site, seed, cards=("b",))):
        with pytest.raises(RequestError, match="desk was revoked"):
            act()


@pytest.mark.parametrize(
    ("old_cards", "is_live", "claimed"),
    [
        (("a",), True, {"cards": ("a",)}),
        (("a",), False, {"cards": ("b",)}),
        (("a",), False, {}),
        ((), False, {"is_a_copy": True}),
    ],
)
def test_a_live_machine_keeps_its_place_and_so_does_one_with_other_cards(site, old_cards, is_live, claimed):
    seed = invite(site, Role.AGENT)
    old = install(site, seed, cards=old_cards)
    old.report() if is_live else switch_off(old)
    new = install(site, seed, **claimed)
    assert new.name == "desk-2"
    new.name = "desk"
    with pytest.raises(RequestError, match="another machine is called desk"):
        new.report()
    old.report()


@pytest.mark.parametrize("claims_the_place", [False, True])
def test_another_sites_agent_cannot_take_a_machines_place(site, claims_the_place):
    old = install(site, invite(site, Role.AGENT), cards=("a",))
    switch_off(old)
    seed = invite(site, Role.COORDINATOR)
    physics = join(site, seed, "physics")
    stranger = AgentCaller(site, new_key(), "desk")
    claim = certificates.sign(Claim(stranger.key, "desk", as_agent=True, cards=("a",)), seed)
    certificate = replace(physics.certificate, claim=claim)
    forged = replace(record_of(site, old), key=stranger.key.hex(), certificate=certificate)
    if claims_the_place:
        forged = replace(forged, place=old.key.hex(), reinstalls=9)
    site.registry.absorb(fact_of(forged))
    with pytest.raises(RequestError, match="another machine is called desk"):
        stranger.report()
    old.report()


def test_no_agent_can_take_the_place_of_an_admin_who_lends_a_machine(site):
    switch_off(AgentCaller(site, site.admin.key, "admin"))
    new = install(site, invite(site, Role.AGENT), "admin")
    new.name = "admin"
    with pytest.raises(RequestError, match="another machine is called admin"):
        new.report()


def test_all_that_is_done_to_a_person_is_audited_and_only_admins_read_it(site, ada, eve):
    laptop = join(site, add_device(ada, "laptop"), "anything")
    laptop.ask(messages.RevokeDevice("first"))
    site.admin.ask(messages.Suspend(ada.key.hex(), "shared token=hunter2"))
    site.admin.ask(messages.LiftSuspension(ada.key.hex()))
    site.admin.ask(messages.Extend(ada.key.hex(), None))
    add_device(site.admin, "desktop", replacing=ada)
    entries = site.admin.ask(messages.ListAudit(user="ada")).entries
    assert [(each.actor, each.action, each.detail) for each in entries[1:]] == [
        ("ada", "devices add", "laptop"),
        ("ada", "join", "with the device laptop"),
        ("ada", "devices revoke", "first"),
        ("admin", "suspend", "shared token=REDACTED"),
        ("admin", "suspend", "--undo"),
        ("admin", "extend", "has no end date"),
        ("admin", "replace-key", "desktop"),
    ]
    assert eve.ask(messages.ListAudit(user="ada")).entries == []
