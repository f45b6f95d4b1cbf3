"""The streams that a home relays between a job's user and its agent, with real daemons.

Here an agent leads each stream to a socket of the test's, so that the test holds both ends. Of a stream
to port 1 it only prints the id.
"""

import contextlib
import hashlib
import random
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from harness.waiting import DEADLINE_S, until
from harvester.client.streams import JobSocket
from harvester.errors import ErrorCode, RequestError
from harvester.model import Role
from harvester.model.streams import Port
from harvester.protocol import messages
from harvester.protocol.stream import StreamEnd

pytestmark = pytest.mark.full

AGENT = """
import socket
from harvester.cli.main import main
from harvester_agent.streams import server

server._connect = lambda target, *_: socket.create_connection(("127.0.0.1", target.number))
server.STREAMS_MAX = 6
take_up = server.SERVER.take_up
server.SERVER.take_up = lambda offer, *rest: (
    print(offer.stream, flush=True) if offer.target.number == 1 else take_up(offer, *rest)
)
main()
"""
USER = """
import sys
from harvester.client.streams import JobSocket
from harvester.membership.member import MemberFolder
from harvester.model.streams import Port
from harvester.protocol.messages import OpenStream

endpoint = MemberFolder.for_commands().membership().endpoint
stream = JobSocket(endpoint, OpenStream(sys.argv[1], Port(int(sys.argv[2]))))
stream.socket.sendall(b"hello")
sys.stdin.read()
"""


class Scene:
    """A running job of the user `ada`, and the listener to which its agent leads every stream."""

    def __init__(self, lab, via=None):
        self.lab = lab
        self.agent = lab.server("a", via=via, program=(sys.executable, "-c", AGENT))
        self.ada = lab.enrol("ada")
        self.job = self.ada.submit("--checkpoint", "off", "sleep", "600")
        lab.await_job(self.job, "running")
        self.listener = lab.cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.listener.settimeout(DEADLINE_S)
        self.port = self.listener.getsockname()[1]
        self.request = messages.OpenStream(self.job, Port(self.port))

    def call(self, member=None):
        endpoint = (member or self.ada).folder.membership().endpoint
        stream = self.lab.cleanup.enter_context(JobSocket(endpoint, self.request))
        stream.socket.settimeout(DEADLINE_S)
        return stream

    def accept(self):
        inside = self.lab.cleanup.enter_context(self.listener.accept()[0])
        inside.settimeout(DEADLINE_S)
        return inside

    def open(self, member=None):
        return self.call(member), self.accept()


@pytest.fixture
def scene(lab):
    return Scene(lab)


def send_all(sock, data):
    sock.sendall(data)
    sock.shutdown(socket.SHUT_WR)


def read_all(sock):
    with sock.makefile("rb") as file:
        return file.read()


def fill(sock):
    """Sends until nothing more is taken for a second, and returns how much was."""
    sent = 0
    sock.settimeout(1)
    with contextlib.suppress(TimeoutError):
        while sent < 1 << 28:
            sent += sock.send(bytes(1 << 20))
    sock.settimeout(DEADLINE_S)
    return sent


def test_data_passes_whole_in_both_directions_and_each_may_end_first(scene):
    data = random.Random(1).randbytes(24 << 20)
    pairs = [scene.open() for _ in range(3)]
    ends = [sock for stream, inside in pairs for sock in (stream.socket, inside)]
    with ThreadPoolExecutor(2 * len(ends)) as threads:
        for sock in ends:
            threads.submit(send_all, sock, data)
        digests = threads.map(lambda sock: hashlib.sha256(read_all(sock)).digest(), ends)
        assert set(digests) == {hashlib.sha256(data).digest()}

    for is_user_first in (True, False):
        stream, inside = scene.open()
        first, second = (stream.socket, inside) if is_user_first else (inside, stream.socket)
        send_all(first, b"question")
        assert read_all(second) == b"question"
        send_all(second, b"answer")
        assert read_all(first) == b"answer"


def test_a_stalled_reader_holds_up_only_its_own_stream(scene):
    stalled, inside = scene.open()
    sent = fill(inside)
    assert sent < 32 << 20, "something on the way has kept all that was sent"
    other, other_inside = scene.open()
    send_all(other_inside, b"still served")
    assert read_all(other.socket) == b"still served"
    inside.shutdown(socket.SHUT_WR)
    assert read_all(stalled.socket) == bytes(sent)


def test_an_end_that_closes_or_is_killed_takes_the_stream_with_it(scene):
    def is_closed(sock):
        try:
            sock.sendall(b"more")
        except ConnectionError:
            return True

    stream, inside = scene.open()
    stream.socket.close()
    until(lambda: is_closed(inside), "the closed stream to end")

    for end_it in (lambda user: user.stop(signal.SIGKILL), lambda user: user.process.stdin.close()):
        user = scene.ada.start(sys.executable, "-c", USER, scene.job, scene.port)
        inside = scene.accept()
        assert inside.recv(5) == b"hello"
        end_it(user)
        with pytest.raises(ConnectionResetError):
            inside.recv(1)
    assert not user.finish().err

    stream, _ = scene.open()
    scene.agent.daemon.stop(signal.SIGKILL)
    assert read_all(stream.socket) == b""
    assert "has gone" in str(stream.why_it_ended())


def test_an_answer_arrives_although_its_sender_has_stopped_reading(scene):
    stream, inside = scene.open()
    send_all(inside, answer := bytes(range(256)) * 100)
    inside.close()
    with contextlib.suppress(ConnectionError):
        stream.socket.sendall(bytes(1 << 28))
    with stream.socket.makefile("rb") as file:
        assert file.read(len(answer)) == answer


def test_a_stream_ends_with_its_coordinator_its_user_and_its_job(scene):
    lab = scene.lab
    stream, inside = scene.open()
    lab.admin.daemon.stop(signal.SIGKILL)
    with pytest.raises(ConnectionResetError):
        inside.recv(1)
    assert read_all(stream.socket) == b""
    assert "coordinator" in str(stream.why_it_ended())
    lab.restart_coordinator()

    admins, _ = scene.open(lab.admin)
    stream, inside = scene.open()
    lab.admin.do("revoke", "ada")
    with pytest.raises(ConnectionResetError):
        inside.recv(1)
    assert read_all(stream.socket) == b""
    assert "revoked" in str(stream.why_it_ended())

    # Revoking a user has cancelled their job.
    assert read_all(admins.socket) == b""
    assert str(admins.why_it_ended()) == "the job has left a"
    with pytest.raises(RequestError) as refusal:
        scene.call(lab.admin)
    assert refusal.value.cause is ErrorCode.ENDED


def test_only_the_jobs_user_opens_a_stream_and_only_its_machine_joins(scene):
    lab = scene.lab
    with pytest.raises(RequestError, match="you have no job"):
        scene.call(lab.enrol("bob"))
    with pytest.raises(RequestError, match="has the role agent"):
        scene.call(scene.agent)

    waiting = StreamEnd(scene.ada.folder.membership().endpoint)
    lab.cleanup.callback(waiting.close)
    waiting.send(messages.OpenStream(scene.job, Port(1)))
    until(lambda: len(scene.agent.daemon.out.split()) > 1, "an offer that is not taken up to be repeated")
    stream_id = scene.agent.daemon.out.split()[0]
    for stranger in (lab.enrol("b", Role.AGENT), scene.ada, lab.admin):
        with pytest.raises(RequestError, match="no such stream"):
            stranger.ask(messages.JoinStream(stream_id), messages.Done)
        segment = messages.SendSegment(messages.Segment(1, 0, b"forged"))
        assert stranger.ask(segment, messages.StreamClosed).failure.message == "the stream is not open"
    scene.agent.ask(messages.JoinStream(stream_id), messages.Done)
    with pytest.raises(RequestError, match="no such stream"):
        scene.agent.ask(messages.JoinStream(stream_id), messages.Done)


def test_a_machine_serves_only_so_many_streams_at_once(scene):
    def calls_to_the_listener():
        connections = psutil.Process(scene.agent.daemon.process.pid).net_connections()
        return sum(each.raddr[1:] == (scene.port,) for each in connections)

    pairs = [scene.open() for _ in range(6)]
    with pytest.raises(RequestError, match="has 6 connections to jobs"):
        scene.call()
    assert calls_to_the_listener() == 6
    for stream, _ in pairs:
        stream.socket.close()
    until(lambda: calls_to_the_listener() == 0, "the agent to close all that the streams had opened")
    scene.open()


def test_a_stream_reaches_a_borrowed_machine(bare_lab):
    bare_lab.coordinator("--gossip-every", "500ms")
    bare_lab.site("physics", "--gossip-every", "500ms")
    stream, inside = Scene(bare_lab, via="physics").open()
    send_all(inside, b"from afar")
    assert read_all(stream.socket) == b"from afar"
