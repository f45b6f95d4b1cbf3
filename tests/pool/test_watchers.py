"""An agent outside every login learns of the owner from each login's watcher."""

import signal
import socket
import sys

import pytest

from harness import logins
from harness.programs import are_frozen, start_family
from harness.waiting import until
from harvester.host import paths
from harvester.ipc import messages
from harvester.ipc.client import call_agent, receive
from harvester.model import Role

DESKTOPS = [
    pytest.param(logins.X11, "x11", id="x11"),
    pytest.param(logins.Mutter, "gnome", id="mutter", marks=pytest.mark.full),
    pytest.param(logins.Sway, "wayland", id="sway", marks=pytest.mark.full),
    pytest.param(logins.NewSway, "wayland", id="new-sway", marks=pytest.mark.full),
]
SUSPEND_THE_SAVER = """
import ctypes, sys
xlib, xss = ctypes.CDLL("libX11.so.6"), ctypes.CDLL("libXss.so.1")
xlib.XOpenDisplay.restype = ctypes.c_void_p
display = ctypes.c_void_p(xlib.XOpenDisplay(None))
xss.XScreenSaverSuspend(display, 1)
xlib.XSync(display, 0)
sys.stdin.read()
"""
INHIBITED_SESSION = """
import sys
from jeepney import HeaderFields, new_method_return
from harvester.host import dbus
bus = dbus.connect("SESSION")
dbus.call(bus, dbus.BUS, "RequestName", "su", sys.argv[1], 0)
while True:
    if (call := bus.receive()).header.message_type.name == "method_call":
        asked = f"{call.header.fields[HeaderFields.member]}{call.body}"
        bus.send(new_method_return(call, "b", (asked == sys.argv[2],)))
"""


def reason(agent):
    return agent.status().reason


@pytest.mark.parametrize(("kind", "sensor"), DESKTOPS)
def test_real_input_freezes_a_guest_again_and_again(lab, kind, sensor):
    login = kind(lab)
    desk = lab.watched("desk", login, "--save-after", "1h")
    assert sensor in desk.sensors()
    job, family = start_family(lab, desk)
    for _ in range(2):
        until(lambda: not any(are_frozen([each]) for each in family))
        login.press_key()
        until(lambda: "keyboard or mouse" in reason(desk) and are_frozen(family))
    assert lab.route(job) == [("desk", None)]


@pytest.mark.parametrize(
    "fault", [pytest.param(signal.SIGSTOP, marks=pytest.mark.full), signal.SIGKILL], ids=["hung", "dead"]
)
@pytest.mark.parametrize(("kind", "sensor"), DESKTOPS[:3])
def test_a_desktop_that_stops_answering_is_the_owner(lab, kind, sensor, fault):
    login = kind(lab)
    desk = lab.watched("desk", login, sensors=sensor)
    server = login.screen.server if kind is logins.X11 else login.compositor.process
    server.send_signal(fault)
    until(lambda: f"{sensor} sensor" in reason(desk))
    server.send_signal(signal.SIGCONT)
    if fault == signal.SIGSTOP:
        lab.await_machine("desk", "available")


@pytest.mark.full
def test_a_named_sensor_needs_a_live_watcher_and_a_watcher_outlives_its_agent(lab):
    desk = lab.watched("desk", logins.X11(lab), sensors="x11")
    desk.daemon.stop()
    desk.start_daemon()
    lab.await_machine("desk", "available")
    desk.watcher.stop(signal.SIGKILL)
    until(lambda: "no watcher has a working x11 sensor" in reason(desk))


@pytest.mark.full
def test_either_of_two_logins_is_the_owner(lab):
    one, other = logins.X11(lab), logins.X11(lab)
    desk = lab.watched("desk", one)
    desk.harvester("watch", env=other.env)
    for login in (other, one):
        lab.await_machine("desk", "available")
        until(lambda login=login: login.press_key() or desk.status().state == "owner")


@pytest.mark.parametrize(
    "player",
    [
        (SUSPEND_THE_SAVER,),
        (INHIBITED_SESSION, "org.gnome.SessionManager", "IsInhibited(8,)"),
        (INHIBITED_SESSION, "org.kde.Solid.PowerManagement", "HasInhibition(4,)"),
        (INHIBITED_SESSION, "org.freedesktop.PowerManagement", "HasInhibit()"),
    ],
    ids=["x11", "gnome", "kde", "xfce"],
)
def test_a_film_that_plays_with_no_input_is_the_owner(lab, player):
    """The services on the bus are stand-ins."""
    login = logins.X11(lab)
    desk = lab.watched("desk", login, "--idle-after", "500ms")
    film = login.start(sys.executable, "-c", *player)
    until(lambda: "keeps the screen on" in reason(desk))
    film.stop()
    lab.await_machine("desk", "available")


@pytest.mark.parametrize(("kind", "_"), DESKTOPS[2:])
def test_a_film_that_starts_on_an_idle_wayland_desktop_is_the_owner(lab, kind, _):
    login = kind(lab)
    desk = lab.watched("desk", login)
    with login.play_a_film():
        until(lambda: "keeps the screen on" in reason(desk))
    lab.await_machine("desk", "available")


@pytest.mark.full
def test_a_watcher_takes_up_the_sensor_that_a_restarted_agent_names(lab):
    desk = lab.watched("desk", logins.X11(lab), sensors="x11")
    desk.daemon.stop()
    lab.run_agent(desk, "--sensors", "x11-poll", "--idle-after", "1s", "--max-load", "1000")


def test_no_message_says_idle(lab):
    desk = lab.run_agent(
        lab.enrol("desk", Role.AGENT), "--sensors", "logins", "--max-load", "1000", state=None
    )
    with call_agent(messages.RegisterWatcher(None), paths.socket_of(desk.folder.path)) as line:
        receive(line, messages.SensorConfig, 60)
        for message in (
            messages.InputSeen(0, "anything"),
            messages.InputSeen(1e9, "the keyboard or mouse"),
            messages.SensorStatus("x11", None),
        ):
            line.send(message)
        until(lambda: "x11" in desk.sensors())
        assert reason(desk) == "you are using the keyboard or mouse"


def test_junk_and_other_versions_leave_the_agent_answering(pool, monkeypatch):
    agent = pool.agents["a"]
    monkeypatch.chdir(agent.folder.path / "agent")
    for junk in (b"\xff\n", b"2 [[[\n", b'2 {"type": "Pause", "duration_s": -1}\n', bytes(2 << 20)):
        with socket.socket(socket.AF_UNIX) as caller, pytest.raises(ConnectionError):
            caller.connect("socket")
            caller.sendall(junk)
            raise ConnectionResetError if caller.recv(100) == b"" else AssertionError
    newer = "from harvester.ipc import connection; connection.PROTOCOL += 1\nimport harvester.__main__"
    assert "upgrade the agent" in agent.start(sys.executable, "-c", newer, "status").refusal()
    assert agent.json("status")["state"] == "available"


@pytest.mark.parametrize("command", ["watch", "tray"])
def test_with_no_display_a_companion_says_so(bare_lab, command):
    assert "no display" in bare_lab.admin.harvester(command).refusal()
