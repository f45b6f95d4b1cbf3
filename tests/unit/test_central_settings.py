"""What an agent makes of the settings that its coordinator sends, whatever they are."""

import pytest

from harvester.config import central, settings
from harvester.config.agent import AgentSettings
from harvester.config.config_file import ConfigFile
from harvester.errors import HarvesterError
from harvester_agent.owner.central_settings import CentralSettings
from harvester_agent.owner.rules import OwnerRules, usual_amounts

POOL = b"p" * 32
ONLY_AT_THE_MACHINE = {
    "allow-host-network": "true",
    "allow-network": "true",
    "allow-root-guests": "true",
    "busy-programs": "matlab",
    "cache-folder": "/srv/cache",
    "conda-mirror": "https://conda.example",
    "dedicated": "true",
    "guest-account": "root",
    "isolation": "none",
    "name": "other",
    "package-index": "https://index.example",
    "preset": "sprite",
    "python-mirror": "https://python.example",
    "sensors": "tty",
    "share": "/home:rw",
    "shared-desktop": "true",
    "socket": "/run/other.sock",
    "stop-within": "1h",
}


def machine(folder, pool=POOL, **flags):
    own = AgentSettings(**settings.resolve("agent", flags, None))
    return CentralSettings(folder, pool, own, settings.given_names("agent", flags, ConfigFile(None)))


def send(to, name, value):
    to.change(((name, value),))
    (answer,) = to.answers
    return answer.status, getattr(to.in_force, name.replace("-", "_"), None)


def test_the_settings_that_a_coordinator_may_change_are_these_and_no_others():
    assert set(central.SETTABLE) == {
        *("cpus", "memory", "hours", "on-battery", "keep-awake", "sleep-after", "no-gangs"),
        *("idle-after", "max-load", "save-after", "save-limit", "precopy-rate", "grace"),
        *("max-processes", "max-disk", "reserve-disk", "cache-size"),
    }


@pytest.mark.parametrize("flags", [{}, {"dedicated": True}, {"socket": "/run/harvester.sock"}])
def test_the_agent_refuses_all_that_can_be_set_only_at_the_machine(tmp_path, flags):
    desk = machine(tmp_path, **flags)
    before = desk.in_force
    desk.change((*ONLY_AT_THE_MACHINE.items(), ("grace", "soon"), ("unheard-of", "1")))
    assert {answer.status for answer in desk.answers} == {"refused"}
    assert desk.in_force == machine(tmp_path, **flags).in_force == before


@pytest.mark.parametrize(
    ("name", "value", "in_force"),
    [
        ("idle-after", "0", 10),
        ("max-load", "inf", 0.9),
        ("save-after", "1d", 60),
        ("save-after", "0", 1),
        ("save-limit", "1d", 120),
        ("grace", "30d", 1800),
        ("precopy-rate", "10G", 100 << 20),
        ("max-processes", "999999", 1024),
        ("max-disk", "1T", 100 << 30),
        ("reserve-disk", "0G", 2 << 30),
        ("cache-size", "1T", 100 << 30),
        ("memory", "0G", 64 << 20),
        ("memory", "100T", usual_amounts(dedicated=False).memory),
        ("cpus", "999999", usual_amounts(dedicated=False).cpus),
    ],
)
def test_an_absurd_value_is_held_to_its_range(tmp_path, name, value, in_force):
    assert send(machine(tmp_path), name, value) == ("limited", in_force)


def test_a_switch_cannot_be_turned_against_the_machine(tmp_path):
    assert send(machine(tmp_path), "on-battery", "true") == ("refused", None)
    assert send(machine(tmp_path), "on-battery", "false") == ("applied", False)
    assert send(machine(tmp_path, keep_awake="false"), "keep-awake", "true") == ("refused", False)
    assert send(machine(tmp_path, no_gangs=True, dedicated=True), "no-gangs", "false") == ("refused", True)
    assert send(machine(tmp_path), "no-gangs", "true") == ("applied", True)


def test_a_central_value_replaces_the_admins_own_but_only_tightens_an_owners(tmp_path):
    own = {"idle_after": "30m", "hours": "18:00-08:00"}
    in_a_lab = machine(tmp_path, socket="/run/harvester.sock", **own)
    assert send(in_a_lab, "idle-after", "5m") == ("applied", 300)
    assert send(in_a_lab, "hours", "Sat-Sun")[0] == "applied"

    assert send(machine(tmp_path), "idle-after", "1m") == ("applied", 60)
    personal = machine(tmp_path, **own)
    assert send(personal, "idle-after", "5m") == ("limited", 1800)
    assert send(personal, "idle-after", "1h") == ("applied", 3600)
    assert send(personal, "hours", "Sat-Sun")[0] == "refused"
    assert send(personal, "hours", "22:00-06:00")[0] == "applied"


def test_a_machines_own_value_widens_the_range(tmp_path):
    assert send(machine(tmp_path, idle_after="2s"), "idle-after", "3s") == ("applied", 3)
    assert send(machine(tmp_path, idle_after="2s"), "idle-after", "1s") == ("limited", 2)


def test_the_owners_rules_hold_whatever_the_coordinator_sets(tmp_path):
    desk = machine(tmp_path, socket="/run/harvester.sock", cpus="4")
    rules = OwnerRules(tmp_path, desk.in_force)
    for name, value in {"cpus": "1", "hours": "Sun", "keep-awake": "false"}.items():
        rules.choose(name, value)
    desk.change((("cpus", "3"), ("hours", "Mon-Sun"), ("keep-awake", "true")))
    rules.use_settings(desk.in_force)
    assert (rules.settings.cpus, rules.view.cpus, rules.view.keep_awake) == (3, 1, False)
    assert rules.lends_at(6, 600) and not rules.lends_at(0, 600)


def test_settings_outlast_the_agent_but_not_its_pool_or_damage(tmp_path):
    send(machine(tmp_path), "grace", "1m")
    assert machine(tmp_path).in_force.grace == 60
    assert machine(tmp_path, pool=b"q" * 32).in_force.grace == 600
    (tmp_path / "settings.json").write_text("{")
    assert machine(tmp_path).in_force.grace == 600


@pytest.mark.parametrize(
    ("name", "value", "complaint"),
    [
        ("idle-afer", "5m", "did you mean idle-after"),
        ("idle-after", "5", "idle-after: '5' is not a duration"),
        ("idle-after", "5m\n", "printable"),
        ("isolation", "none", "only at the machine"),
        ("lost-after", "5m", "the coordinator's own setting"),
    ],
)
def test_a_bad_setting_is_explained(name, value, complaint):
    with pytest.raises(HarvesterError, match=complaint):
        central.parse(name, value)


@pytest.mark.parametrize(
    ("name", "value", "instead"),
    [("idle-after", "1s", "10s"), ("on-battery", "true", "false"), ("max-disk", "1T", "100G")],
)
def test_the_admin_is_warned_of_a_value_that_machines_will_not_use(name, value, instead):
    assert f"machines will use {instead}," in central.range_warning(name, value)
    assert central.range_warning(name, instead) == ""
