"""Finding a site's leader among its addresses, with real sockets on loopback."""

import os
import threading
from contextlib import ExitStack, closing

import pytest

from harness.waiting import until
from harvester.errors import HarvesterError, StandingBy, Unreachable
from harvester.membership import certificates, enrolment
from harvester.membership.member import MemberFolder
from harvester.protocol import codec, failover, transport
from harvester.protocol.address import Address, Addresses
from harvester.protocol.messages import Greeting, Hello
from harvester.protocol.transport import Endpoint, Listener

SITE = certificates.connection_keys(bytes(range(32)))
MEMBER = certificates.connection_keys(bytes(range(1, 33)))


class Greeter:
    """A coordinator's socket that answers every request with a greeting."""

    def __init__(self, epoch, *, leads):
        self.epoch, self.is_mute, self.unanswered = epoch, False, 0
        self._listener = Listener(Address("127.0.0.1", 0), SITE.secret, None)
        self.address = Address("127.0.0.1", self._listener.port)
        if leads:
            self.lead()
        self._is_closed = False
        self._wake, self._waker = os.pipe()
        self._thread = threading.Thread(target=self._serve)
        self._thread.start()

    def lead(self):
        self._listener.admits = lambda key: True

    def close(self):
        self._is_closed = True
        os.close(self._waker)
        self._thread.join()
        os.close(self._wake)

    def _serve(self):
        with closing(self._listener):
            while not self._is_closed:
                for peer, frame in self._listener.receive(1, self._wake):
                    if self.is_mute:
                        self.unanswered += 1
                    else:
                        greeting = codec.encode(codec.header(frame)[1], Greeting("", self.epoch))
                        self._listener.send(peer, greeting)


@pytest.fixture
def greeter():
    with ExitStack() as stack:
        yield lambda epoch, leads: stack.enter_context(closing(Greeter(epoch, leads=leads)))


def connect(*greeters):
    addresses = Addresses(each.address for each in greeters)
    return closing(failover.LeaderConnection(Endpoint(addresses, SITE.public, *MEMBER)))


def test_a_standby_says_so_and_the_leader_is_found_behind_it(greeter):
    standby, leader = greeter(0, leads=False), greeter(1, leads=True)
    with pytest.raises(StandingBy, match=str(standby.address)):
        connect(standby)
    with connect(standby, leader) as connection:
        assert connection.address == leader.address


def test_a_silent_leader_is_left_only_once_another_has_taken_over(greeter, monkeypatch):
    monkeypatch.setattr(failover, "_QUIET_S", 0.2)
    monkeypatch.setattr(failover, "_ANSWER_S", 0.02)
    old, new = greeter(1, leads=True), greeter(2, leads=False)
    with connect(old, new) as connection:
        old.is_mute = True
        until(lambda: connection.receive(0.05) or old.unanswered, "the leader to be asked")
        assert connection.receive(0.1) is None
        new.lead()
        with pytest.raises(Unreachable, match="another has taken over"):
            until(lambda: connection.receive(0.05), "the successor to be found")
    with connect(old, new) as connection:
        assert connection.address == new.address


def test_gossip_goes_on_to_the_next_address_while_a_probe_is_unanswered(greeter, monkeypatch):
    monkeypatch.setattr(transport, "_UNHEARD_S_MAX", 0.3)
    standby, leader = greeter(0, leads=False), greeter(1, leads=True)
    endpoint = Endpoint(Addresses([standby.address, leader.address]), SITE.public, *MEMBER)
    with closing(transport.Dialer()) as dialer:
        until(lambda: dialer.send(endpoint, codec.encode(0, Hello()), is_probe=True), "the leader's answer")


def test_learned_addresses_are_kept_until_the_member_is_pointed_elsewhere(tmp_path):
    folder = MemberFolder(tmp_path)
    folder.save(enrolment.found("ada", Address("given", 1)))
    running = folder.membership().endpoint
    running.source.learn("one:1,two:2")
    assert str(folder.membership().endpoint.current_addresses()) == "one:1,two:2,given:1"
    folder.membership_file.write_text(folder.membership_file.read_text().replace("given:1", "new:3"))
    assert str(running.current_addresses()) == "new:3"


def test_a_damaged_file_of_learned_addresses_is_ignored(tmp_path):
    folder = MemberFolder(tmp_path)
    folder.save(enrolment.found("ada", Address("given", 1)))
    (tmp_path / "addresses.json").write_text("{")
    assert str(folder.membership().endpoint.current_addresses()) == "given:1"


def test_lists_of_addresses_are_read_as_people_type_them():
    assert str(Addresses.parse("one, [::1]:2 ,one:7461")) == "one:7461,[::1]:2"
    with pytest.raises(HarvesterError, match="at most 8"):
        Addresses.parse(",".join(f"host:{port}" for port in range(1, 10)))
