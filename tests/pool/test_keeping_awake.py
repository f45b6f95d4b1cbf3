"""Which inhibitor a real agent holds for its guests, and when. The services on the buses are stand-ins."""

import sys

import pytest

from harness import logins
from harness.fake_logind import FakeLogind
from harness.waiting import until
from harvester.host import dbus
from harvester.model import Role

BLOCK = ("sleep", "block")
DELAY = ("sleep", "delay")
DESKTOP = """
import sys
from jeepney import HeaderFields, MatchRule, message_bus, new_method_return
from harvester.host import dbus
bus = dbus.connect("SESSION")
bus.send_and_get_reply(message_bus.AddMatch(MatchRule(type="signal", member="NameOwnerChanged")))
dbus.call(bus, dbus.BUS, "RequestName", "su", sys.argv[1], 0)
holder = None
while True:
    message = bus.receive()
    member = message.header.fields.get(HeaderFields.member)
    if member in ("Inhibit", "AddInhibition"):
        holder = message.header.fields[HeaderFields.sender]
        bus.send(new_method_return(message, "u", (1,)))
        print(f"{member}{message.body}", flush=True)
    elif member in ("IsInhibited", "HasInhibition"):
        bus.send(new_method_return(message, "b", (bool(holder and message.body[0] & int(sys.argv[2])),)))
    elif member == "NameOwnerChanged" and message.body == (holder, holder, ""):
        holder = None
        print("released", flush=True)
"""


@pytest.mark.full
def test_a_running_guest_keeps_the_machine_awake_until_anybody_could_want_it_to_sleep(lab):
    logind = FakeLogind(lab)
    agent = lab.enrol("desk", Role.AGENT)
    agent.env |= logind.env
    lab.run_agent(agent, "--dedicated", "--save-after", "1h")
    until(lambda: logind.held() == {DELAY})
    job = lab.admin.submit("sleep", "600")
    until(lambda: logind.held() == {BLOCK, DELAY})

    def at_the_login_screen(is_idle):
        logind.properties["IdleHint"] = ("b", is_idle)

    for forbid, allow in (
        (lambda: agent.do("pause"), lambda: agent.do("resume")),
        (lambda: agent.do("rules", "keep-awake", "false"), lambda: agent.do("rules", "--reset")),
        (lambda: at_the_login_screen(False), lambda: at_the_login_screen(True)),
    ):
        forbid()
        until(lambda: logind.held() == {DELAY})
        allow()
        until(lambda: logind.held() == {BLOCK, DELAY})
    lab.admin.do("cancel", job)
    until(lambda: logind.held() == {DELAY})


@pytest.mark.full
@pytest.mark.parametrize(
    ("service", "flag", "request_"),
    [
        (dbus.GNOME_SESSION, 4, "Inhibit('Harvester', 0, 'guests are running', 4)"),
        (dbus.KDE_POWER, 1, "AddInhibition(1, 'Harvester', 'guests are running')"),
    ],
    ids=["gnome", "kde"],
)
def test_a_desktop_is_asked_to_stop_only_its_timer_for_sleep(lab, service, flag, request_):
    logind = FakeLogind(lab)
    lab.env |= logind.env
    login = logins.X11(lab)
    desktop = login.start(sys.executable, "-c", DESKTOP, service.name, flag)
    until(lambda: login.has(service.name))
    desk = lab.watched("desk", login, "--save-after", "1h")
    job = lab.admin.submit("sh", "-c", "sleep 4; echo undisturbed; sleep 600")

    lab.await_output(job, "undisturbed")  # The sensors have looked at the inhibitors several times.
    assert desktop.out.splitlines() == [request_]
    assert desk.status().state == "available"
    until(lambda: logind.held() == {DELAY})

    login.press_key()
    until(lambda: "released" in desktop.out)
