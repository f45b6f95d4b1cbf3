"""A listener that is behind with its requests lets commands in first, and callers wait for their turn."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from harness.waiting import until
from harvester.membership import certificates
from harvester.protocol import transport
from harvester.protocol.address import Address, Addresses

SITE, AGENT, USER = (certificates.connection_keys(bytes([number] * 32)) for number in range(3))


class Port:
    """A listener whose turns the test takes, and callers on threads of their own."""

    def __init__(self, stack):
        listener = transport.Listener(Address("127.0.0.1", 0), SITE.secret, lambda _: True)
        self.listener = stack.enter_context(closing(listener))
        self.listener.can_wait = self._can_wait
        self.has_seen_agent = False
        self._stack = stack
        self._threads = stack.enter_context(ThreadPoolExecutor())
        self._wake, writer = os.pipe()
        stack.callback(os.close, self._wake)
        stack.callback(os.close, writer)

    def call(self, keys):
        addresses = Addresses([Address("127.0.0.1", self.listener.port)])
        return self._threads.submit(transport.Connection, transport.Endpoint(addresses, SITE.public, *keys))

    def take_turns_until(self, is_done, what):
        def take_turn():
            self.listener.receive(0.01, self._wake)
            return is_done()

        until(take_turn, what)

    def admit(self, call):
        self.take_turns_until(call.done, "the handshake")
        self._stack.enter_context(closing(call.result()))

    def _can_wait(self, key):
        self.has_seen_agent |= key == AGENT.public.hex()
        return key == AGENT.public.hex()


@pytest.fixture
def port():
    with ExitStack() as stack:
        yield Port(stack)


@pytest.mark.parametrize(
    ("name", "value"), [("_FRAMES_PER_TURN", 64), ("_ADMISSION_S_MAX", 0)], ids=["caught up", "waited long"]
)
def test_a_command_passes_an_agent_while_the_listener_is_behind(port, monkeypatch, name, value):
    monkeypatch.setattr(transport, "_FRAMES_PER_TURN", 0)  # Every turn then ends at its limit.
    monkeypatch.setattr(transport, "_ADMISSION_S_MAX", 3600)
    agent = port.call(AGENT)
    port.take_turns_until(lambda: port.has_seen_agent, "the agent's handshake")
    port.admit(port.call(USER))
    assert not agent.done()
    monkeypatch.setattr(transport, name, value)
    port.admit(agent)


@pytest.mark.full
def test_a_caller_that_has_connected_waits_longer_than_one_that_has_not(port):
    call = port.call(USER)
    time.sleep(transport._CONNECT_S + 0.5)
    port.admit(call)
