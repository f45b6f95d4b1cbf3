"""Members that know several addresses, and follow their coordinator to a new one."""

import contextlib
import shutil
import signal
import socket

import pytest

from harness.lab import BIN, Member
from harness.waiting import until
from harvester.membership.tokens import Token


@contextlib.contextmanager
def silent_address():
    """It takes connections and says nothing, as a paused process does."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield f"127.0.0.1:{server.getsockname()[1]}"


def free_address():
    with silent_address() as address:
        return address


def restart(lab, *flags):
    lab.admin.daemon.stop()
    lab.coordinator(*flags)


def names_seen_by(member):
    return {each["name"] for each in member.json("members")}


@pytest.mark.full
def test_a_token_carries_every_address_and_a_silent_one_is_passed_over(bare_lab):
    real = free_address()
    with silent_address() as silent:
        advertised = f"{silent},{free_address()},{real}"
        bare_lab.coordinator("--listen", real, "--advertise", advertised)
        token = bare_lab.admin.do("invite", "--role", "user", "--name", "ada").strip()
        assert str(Token.parse(token).addresses) == advertised
        ada = Member(bare_lab, "ada")
        ada.do("join", token)
        bare_lab.server("a")
        assert ada.remote_run("echo", "found").finish().out == "found\n"


@pytest.mark.full
def test_members_learn_a_new_address_before_the_move_and_keep_it(pool):
    agent, ada = pool.agents["a"], pool.enrol("ada")
    old, new = f"127.0.0.1:{pool.port}", free_address()
    restart(pool, "--advertise", f"{old},{new}")
    assert "ada" in names_seen_by(ada)
    until(lambda: new in str(agent.folder.membership().endpoint.current_addresses()), "the agent to learn")

    restart(pool, "--listen", new, "--advertise", new)
    until(lambda: f"connected to the coordinator at {new}" in agent.daemon.err, "the agent to follow")
    assert ada.remote_run("echo", "moved").finish().out == "moved\n"
    assert names_seen_by(ada) == {"admin", "a", "ada"}


@pytest.mark.full
def test_members_are_repointed_to_a_restored_backup_and_keep_their_jobs(pool):
    agent, ada = pool.agents["a"], pool.enrol("ada")
    key = ada.folder.membership().public_key
    job = ada.submit("echo", "kept")
    pool.await_job(job, "done")
    pool.admin.do("backup", pool.root / "backup")
    pool.admin.daemon.stop(signal.SIGKILL)
    shutil.rmtree(pool.admin.folder.path)
    shutil.copytree(pool.root / "backup", pool.admin.folder.path)
    new = free_address()
    pool.admin.start_daemon(BIN / "harvester", "coordinator", "--listen", new)
    pool.await_coordinator()

    before = agent.folder.membership_file.read_text()
    assert "cannot reach" in agent.harvester("repoint", free_address()).refusal()
    assert "not an address" in agent.harvester("repoint", f"{new},").refusal()
    assert "--advertise" in pool.admin.harvester("repoint", new).refusal()
    assert agent.folder.membership_file.read_text() == before

    agent.do("repoint", new)
    until(lambda: f"connected to the coordinator at {new}" in agent.daemon.err, "the running agent to follow")
    ada.do("join", pool.admin.do("invite", "--role", "user").strip())
    assert ada.folder.membership().public_key == key
    assert ada.do("logs", job) == "kept\n"
    assert names_seen_by(ada) == {"admin", "a", "ada"}
