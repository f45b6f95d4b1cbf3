"""The owner's rules, from `config.toml`, the command and the tray's menu."""

import os
import shutil
import time

import pytest
from jeepney import DBusAddress, new_method_call, new_signal

from harness import logins, programs
from harness.lab import BIN
from harness.namespaces import AS_AN_ORDINARY_ACCOUNT
from harness.programs import are_frozen
from harness.waiting import until
from harvester.host import dbus
from harvester.model import Role

MENU = dbus.Service(dbus.TRAY_NAME, "/MenuBar", "com.canonical.dbusmenu")


def other_hours():
    return f"{(time.localtime().tm_hour + 3) % 24}:00-{(time.localtime().tm_hour + 4) % 24}:00"


def entries(login):
    def flatten(number, properties, children):
        yield properties.get("label", ("s", ""))[1], number
        for _, child in children:
            yield from flatten(*child)

    call = new_method_call(
        DBusAddress(MENU.path, MENU.name, MENU.interface), "GetLayout", "iias", (0, -1, [])
    )
    return dict(flatten(*login.bus.send_and_get_reply(call, timeout=60).body[1]))


def click(login, label):
    dbus.call(
        login.bus,
        MENU,
        "Event",
        "isvu",
        until(lambda: entries(login).get(label), label),
        "clicked",
        ("s", ""),
        0,
    )


def test_the_owners_choice_outlives_a_restart_until_it_is_reset(lab):
    agent = lab.server("desk")
    agent.do("rules", "hours", other_hours())
    lab.await_machine("desk", "paused")
    job = lab.admin.submit("true")
    lab.await_refusal(job, "desk", "outside its hours")

    agent.daemon.stop()
    agent.start_daemon()
    lab.await_machine("desk", "paused")
    assert "the owner" in agent.do("rules").splitlines()[1]
    agent.do("rules", "--reset")
    lab.await_job(job, "done")


def test_a_login_cannot_lend_outside_the_admins_hours(lab):
    agent = lab.enrol("desk", Role.AGENT)
    (agent.folder.path / "config.toml").write_text(f'hours = ["{other_hours()}"]')
    (agent.folder.make("agent") / "rules.json").write_text('{"format":1,"rules":{"hours":"always"}}')
    lab.run_agent(agent, "--dedicated", state="paused")
    assert "the admin's limit is" in agent.harvester("rules", "hours", "00:00-24:00").refusal()
    assert agent.status().state == "paused"


def test_a_bad_rule_is_refused_and_changes_nothing(pool):
    agent = pool.agents["a"]
    before = agent.json("rules")
    for rule, value, told in (
        ("hours", "9-5", "write it like"),
        ("cpus", "9999", "has only"),
        ("sensors", "tty", "no rule"),
    ):
        assert told in agent.harvester("rules", rule, value).refusal()
    assert agent.json("rules") == before


def test_rules_that_cannot_be_read_lend_nothing(lab):
    agent = lab.enrol("desk", Role.AGENT)
    (agent.folder.make("agent") / "rules.json").write_text("{")
    lab.run_agent(agent, "--dedicated", state="paused")
    agent.do("rules", "--reset")
    lab.await_machine("desk", "available")


@pytest.mark.full
def test_a_busy_program_is_the_owner_unless_it_is_a_guest(lab):
    name = f"render-{os.getpid()}-and-more-letters"
    shutil.copy(shutil.which("sleep"), lab.project / name)
    agent = lab.server("a", "--busy-programs", f"other,{name.upper()}")
    job = lab.admin.submit("--checkpoint", "off", f"./{name}", "600")  # Saved, it would leave.
    lab.await_job(job, "running")
    until(lambda: [guest for guest in agent.guests() if guest.name() == name])
    agent.do("rules", "keep-awake", "true")  # Any change has the rules looked at again.
    assert agent.status().state == "available"

    owners = lab.start("owners", lab.project / name, "600")
    until(lambda: are_frozen(agent.guests()))
    assert name.upper() in agent.status().reason
    lab.await_job(job, "suspended")
    waiting = lab.admin.submit("true")
    lab.await_refusal(waiting, "a", "in use")
    assert lab.machine("a").reason == "in use"
    for words in (["machines"], ["top", "--json"], ["why", waiting], ["why", job], ["show", job]):
        assert name.upper() not in lab.admin.do(*words)
    owners.process.kill()
    lab.await_machine("a", "available")


@pytest.mark.full
def test_lending_fewer_cores_moves_the_newest_guest_and_confines_the_rest(lab):
    programs.install(lab, programs.SAVABLE)
    desk = lab.desktop("desk", "--cpus", "2")
    jobs = []
    for _ in range(2):
        jobs.append(lab.admin.submit("--env", "HOLD_ON=desk", "job.py"))
        lab.await_output(jobs[-1], "step 9")
    lab.server("other")

    desk.do("rules", "cpus", "1")

    assert programs.outcome(lab, jobs[1]) == programs.undisturbed(lab, programs.SAVABLE)
    assert [lab.route(job) for job in jobs] == [[("desk", None)], [("desk", "owner"), ("other", "exit")]]
    until(lambda: [len(guest.cpu_affinity()) for guest in desk.guests()] == [1])
    assert lab.machine("desk").cpus == 1


@pytest.mark.full
def test_the_menu_names_the_guests_clears_them_and_sets_rules(lab):
    """Over a real bus, with no panel."""
    programs.install(lab, programs.SAVABLE)
    login, desk = logins.X11(lab), lab.desktop("desk", "--idle-after", "1s")
    desk.harvester("tray", env=login.env)
    job = lab.enrol("ada_l").submit("--name", "a\x1b<b>", "--env", "HOLD_ON=desk", "job.py")
    lab.await_output(job, "step 9")
    lab.server("other")
    until(lambda: login.has(MENU.name) and "ada__l: a\\x1b<b> (running)" in entries(login))

    click(login, "Send the jobs away now")
    lab.await_job(job, "failed")
    assert lab.route(job) == [("desk", "owner"), ("other", "exit")]
    assert lab.admin.do("logs", job) == programs.undisturbed(lab, programs.SAVABLE)[1]

    click(login, "Weekends")
    click(login, "Jobs may keep it awake")
    until(lambda: (rules := desk.status().rules).hours == "Sat-Sun" and not rules.keep_awake)


@pytest.mark.full
def test_hours_given_outlive_a_restart(lab):
    agent = lab.server("a", "--cpus", "1000")
    lab.admin.remote_run("--cpus", "1000", "sleep", "1").finish()
    assert (given := agent.status().hours_given) >= 0.27
    agent.daemon.stop()
    agent.start_daemon()
    lab.await_machine("a", "available")
    assert agent.json("status")["hours_given"] == given


@pytest.mark.full
def test_sleep_sends_the_guests_on_and_waking_rejoins(lab):
    """A private bus stands in for the system's, and this test for logind."""
    programs.install(lab, programs.SAVABLE)
    bus = logins.Login(lab)
    dbus.call(bus.bus, dbus.BUS, "RequestName", "su", dbus.LOGIND.name, 0)
    lab.env["DBUS_SYSTEM_BUS_ADDRESS"] = bus.env["DBUS_SESSION_BUS_ADDRESS"]
    lab.server("first")
    job = lab.admin.submit("--env", "HOLD_ON=first", "job.py")
    lab.await_output(job, "step 9")

    def announce(is_going_to_sleep):
        bus.bus.send(
            new_signal(
                DBusAddress(dbus.LOGIND.path, interface=dbus.LOGIND.interface),
                "PrepareForSleep",
                "b",
                (is_going_to_sleep,),
            )
        )

    announce(True)
    assert lab.await_machine("first", "asleep").reason == "asleep"
    lab.server("second")
    assert programs.outcome(lab, job) == programs.undisturbed(lab, programs.SAVABLE)
    announce(False)
    lab.admin.remote_run("--on", "first", "true").finish()


def test_a_guest_cannot_reach_the_owners_controls(lab):
    agent = lab.server("a", "--isolation", "none", program=(*AS_AN_ORDINARY_ACCOUNT, BIN / "harvester"))
    as_the_owner = ("env", "-u", "PYTHONPATH", f"HARVESTER_HOME={agent.folder.path}", BIN / "harvester")
    run = lab.admin.remote_run(*as_the_owner, "rules", "keep-awake", "false")
    assert "a guest has no say" in run.finish(1).err and agent.status().rules.keep_awake
