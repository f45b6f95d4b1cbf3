"""Who gets in over a real connection. `tests/api` has the rules for what each member may then do."""

import contextlib
import os
import socket
import stat

import msgspec
import psutil
import pytest
import zmq
from msgspec.structs import replace
from zmq.utils.monitor import recv_monitor_message

from harness import programs
from harness.lab import Member
from harness.waiting import until
from harvester.client.delivery.bring_back import bring_back
from harvester.errors import HarvesterError
from harvester.membership import certificates
from harvester.membership.connect import connect
from harvester.membership.tokens import Token
from harvester.model import Role
from harvester.protocol import codec, messages, transport
from harvester.protocol.address import Address
from harvester_checkpoint.store.blobs import StoreError, split_bytes
from harvester_checkpoint.store.manifest import File, Link, Manifest


def invite(lab, *flags):
    return lab.admin.do("invite", *flags).strip()


def test_one_token_enrols_a_lab_and_a_users_serves_once(lab):
    for_agents, for_ada = invite(lab, "--role", "agent"), invite(lab, "--role", "user", "--name", "ada")
    one, two, ada, eve = (Member(lab, name) for name in ("one", "two", "ada", "eve"))
    for agent in (one, two):
        agent.do("join", for_agents)
        lab.run_agent(agent, "--dedicated", "--name", agent.name)
    ada.do("join", f" {for_ada[:70]}\n{for_ada[70:]}\r\n")

    assert "has been used" in eve.harvester("join", for_ada).refusal()
    assert "already ada" in ada.harvester("join", for_agents).refusal()
    roles = {member["name"]: member["role"] for member in ada.json("members")}
    assert roles == {"admin": "admin", "ada": "user", "one": "agent", "two": "agent"}
    assert ada.remote_run("--on", "two", "echo", "hello").finish().out == "hello\n"
    assert stat.S_IMODE(ada.folder.membership_file.stat().st_mode) == 0o600


def test_expired_revoked_and_mistyped_tokens_are_told_apart(lab):
    expired, revoked = invite(lab, "--role", "user", "--expires", "1ms"), invite(lab, "--role", "agent")
    lab.admin.do("revoke", revoked)
    mistyped = revoked[:30] + ("A" if revoked[30] != "A" else "B") + revoked[31:]
    newcomer = Member(lab, "newcomer")
    for token, told in ((expired, "has expired"), (revoked, "was revoked"), (mistyped, "mistyped")):
        assert told in newcomer.harvester("join", token).refusal()
    assert not newcomer.folder.has_joined


@pytest.mark.full
def test_wrong_unknown_revoked_and_missing_keys_and_an_absent_coordinator_are_told_apart(lab):
    ada = lab.enrol("ada")
    good, stranger = ada.folder.membership(), certificates.connection_keys(certificates.new_seed())

    def complaint(membership):
        ada.folder.save(membership)
        return ada.harvester("jobs").refusal()

    assert "does not hold this pool's key" in complaint(replace(good, coordinator_key=stranger.public))
    assert "never enrolled" in complaint(
        replace(good, public_key=stranger.public, secret_key=stranger.secret)
    )
    lab.admin.do("revoke", "ada")
    assert "ada was revoked" in complaint(good)
    lab.admin.daemon.stop()
    assert "it is down" in complaint(good)
    ada.folder.membership_file.write_text("{")
    assert "is damaged" in ada.harvester("jobs").refusal()
    ada.folder.membership_file.unlink()
    assert "no pool is joined" in ada.harvester("jobs").refusal()


@pytest.mark.full
def test_a_revoked_agent_gives_up_its_job_and_stays_out_after_a_restart(pool):
    agent = pool.agents["a"]
    programs.install(pool, programs.UNSAVABLE)
    job = pool.admin.submit("--env", "HOLD_ON=a", "job.py")
    pool.await_output(job, "step 9")
    pool.admin.do("revoke", "a")
    assert agent.daemon.code == 1 and "a was revoked" in agent.daemon.err and not agent.guests()
    pool.admin.daemon.stop()
    pool.restart_coordinator()
    agent.start_daemon()
    assert agent.daemon.code == 1 and "a was revoked" in agent.daemon.err
    pool.server("b")
    assert programs.outcome(pool, job)[:2] == (0, programs.STEPS)


def test_a_certificate_chains_to_the_pools_key_and_only_the_admin_can_make_one(lab):
    ada, admin = lab.enrol("ada"), lab.admin.folder.membership()
    own = ada.folder.membership()
    invitation, claim = certificates.check(
        certificates.Certificate(own.invitation, own.claim), admin.pool_key
    )
    assert (invitation.role, claim.key, own.pool_seed) == (Role.USER, own.public_key, None)

    assert "takes the pool's admin" in ada.harvester("invite", "--role", "user").refusal()
    assert "takes the pool's admin" in ada.harvester("revoke", "admin").refusal()
    assert "cannot be revoked" in lab.admin.harvester("revoke", "admin").refusal()


def test_a_token_is_good_for_nothing_but_joining(lab):
    token, holder = Token.parse(invite(lab, "--role", "user")), Member(lab, "holder")
    keys = certificates.invitation_keys(token.seed)
    holder.folder.save(replace(lab.admin.folder.membership(), public_key=keys.public, secret_key=keys.secret))
    assert "only for `harvester join`" in holder.harvester("members").refusal()


def test_identity_comes_from_the_connection_and_not_from_a_field(pool):
    ada, agent = pool.enrol("ada"), pool.agents["a"]
    for member in (ada, agent):
        member.folder.save(replace(member.folder.membership(), name="admin", role=Role.ADMIN))
    assert "takes the pool's admin, and ada has the role user" in ada.harvester("drain", "a").refusal()
    assert "has the role agent" in agent.remote_run("true").refusal()
    assert ada.harvester("agent", "--dedicated").code == 1
    assert pool.job(ada.submit("true")).user == "ada"

    twin = pool.enrol("twin", Role.AGENT).harvester("agent", "--dedicated", "--name", "a")
    assert twin.code == 1 and "another machine is called a" in twin.err


def test_no_command_shows_a_user_anothers_job(lab):
    job = lab.enrol("ada").submit("true")
    eve = lab.enrol("eve")
    for command in ("show", "logs", "why", "fetch", "wait", "cancel", "migrate"):
        assert "you have no job" in eve.harvester(command, job).refusal()
    assert eve.json("jobs") == []


def test_a_submitter_refuses_a_result_that_would_write_outside_its_folder(lab):
    outside = os.fsencode(lab.root / "outside")
    blob = split_bytes(b"gotcha")
    progress = lab.admin.ask(messages.Watch(lab.admin.submit("true")), messages.Progress)
    for entries in (
        (File(b"../" * 9 + outside, blob),),
        (File(outside, blob),),
        (Link(b"door", os.fsencode(lab.root)), File(b"door/outside", blob)),
    ):
        listed = msgspec.msgpack.encode(Manifest(entries))
        lab.admin.ask(messages.PutChunks(None, [listed, b"gotcha"]), messages.Done)
        with (
            connect(lab.admin.folder.membership().endpoint) as channel,
            pytest.raises(StoreError, match="unsafe path"),
        ):
            bring_back(channel, replace(progress, files=split_bytes(listed)), lab.project, lab.admin.folder)
    assert not os.path.exists(outside)


def test_malformed_and_oversized_messages_harm_no_one_else(pool):
    programs.install(pool, programs.UNSAVABLE)
    run = pool.admin.remote_run("--env", "HOLD_ON=a", "job.py")
    until(lambda: "step 9" in run.out)
    endpoint = pool.enrol("ada").folder.membership().endpoint
    header = codec.encode(1, messages.ListJobs())[:6]
    wrong_field = header + msgspec.msgpack.encode({"type": "ListJobs", "before": -1})
    rubbish = [b"", b"\0", header, header + os.urandom(999), header + b"\x91" * 100_000, wrong_field]

    with contextlib.closing(transport.Connection(endpoint)) as connection:
        for frame in (*rubbish, codec.encode(1, messages.Done()), b"\0\x09" + header[2:]):
            connection.send(frame)
        assert (
            "upgrade the coordinator"
            in codec.decode(until(lambda: connection.receive(1)), messages.Reply).message
        )
        connection._socket.send(bytes(3 * codec.REQUEST_BYTES_MAX))
        with pytest.raises(HarvesterError, match="broke"):
            connection.receive(60)
    with socket.create_connection(endpoint.address) as plain:
        plain.sendall(b"GET / HTTP/1.1\r\n\r\n" + os.urandom(999))

    pool.open_gate(pool.agents["a"])
    assert run.finish().out == programs.STEPS and "trying again" not in run.err
    assert pool.admin.daemon.err.count("dropped a message") == len(rubbish) + 1


def test_nothing_travels_in_the_clear_and_an_agent_opens_no_port(pool):
    user = pool.enrol("ada")
    relay = user.behind_relay()
    assert user.remote_run("echo", "confidential").finish().out == "confidential\n"
    assert b"CURVE" in relay.overheard and b"confidential" not in relay.overheard
    connections = psutil.Process(pool.agents["a"].daemon.process.pid).net_connections()
    assert {connection.status for connection in connections} == {psutil.CONN_ESTABLISHED}

    with zmq.Context() as context, context.socket(zmq.DEALER) as plain:
        plain.linger = 0
        with plain.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED) as monitor:
            plain.connect(f"tcp://127.0.0.1:{pool.port}")
            assert recv_monitor_message(monitor)["event"] == zmq.EVENT_DISCONNECTED
            plain.disable_monitor()


def test_without_its_authenticator_a_coordinator_does_not_listen(monkeypatch):
    monkeypatch.setattr(transport, "_AUTHENTICATOR", "nonsense://")
    with pytest.raises(HarvesterError, match="cannot listen"):
        transport.Listener(Address("127.0.0.1", 0), certificates.new_seed(), lambda _: True)
