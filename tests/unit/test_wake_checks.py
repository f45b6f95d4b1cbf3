"""What `doctor` says of waking, and what the agent learns of its power. A folder stands in for sysfs."""

import psutil
import pytest

from harvester.config import settings
from harvester.config.agent import AgentSettings
from harvester.host import wake_on_lan
from harvester.model.power import WiredInterface
from harvester_agent.doctor import waking
from harvester_agent.metrics import battery
from harvester_agent.owner.rules import OwnerRules
from harvester_agent.power.conditions import ConditionMonitor

CARD = WiredInterface("02:00:00:00:00:01", "10.0.0.2", 24)


@pytest.mark.parametrize(
    ("setting", "is_ok", "told"),
    [("enabled", True, "is set to"), ("disabled", False, "is not set to"), (None, True, "does not say")],
)
def test_doctor_says_whether_the_card_is_set_to_wake(tmp_path, monkeypatch, setting, is_ok, told):
    monkeypatch.setattr(wake_on_lan, "DEVICES", str(tmp_path))
    monkeypatch.setattr(wake_on_lan, "wired_interfaces", lambda: {CARD: "eno1"})
    if setting:
        (tmp_path / "eno1/device/power").mkdir(parents=True)
        (tmp_path / "eno1/device/power/wakeup").write_text(f"{setting}\n")
    (finding,) = waking.check(is_wakeable=True, is_known_to_refuse=False)
    assert finding.ok == is_ok and told in finding.detail
    assert is_ok or "ethtool -s eno1 wol g" in finding.cure
    assert waking.check(is_wakeable=False, is_known_to_refuse=False) == []
    card, rule = waking.check(is_wakeable=True, is_known_to_refuse=True)
    assert card == finding and "keep-awake is off" in rule.detail


@pytest.mark.parametrize(
    ("flags", "stored", "is_on_battery", "may_keep_awake"),
    [
        ({}, "{}", False, True),
        ({}, '{"keep-awake":"false"}', False, False),
        ({"keep_awake": True}, '{"keep-awake":"false"}', False, False),
        ({"keep_awake": "false"}, '{"keep-awake":"true"}', False, False),
        ({}, '{"on-battery":"true","keep-awake":"true"}', True, False),
        ({}, "damaged", False, False),
    ],
)
def test_guests_may_keep_a_machine_on_mains_awake_unless_somebody_has_said_no(
    tmp_path, monkeypatch, flags, stored, is_on_battery, may_keep_awake
):
    monkeypatch.setattr(battery, "is_draining", lambda: is_on_battery)
    (tmp_path / "rules.json").write_text(f'{{"format":1,"rules":{stored}}}')
    rules = OwnerRules(tmp_path, AgentSettings(**settings.resolve("agent", flags, None)))
    posted = []
    ConditionMonitor(rules, posted.append).look()
    assert [each.may_keep_awake for each in posted] == [may_keep_awake]


def test_a_busy_program_is_looked_for_whatever_the_hours(tmp_path):
    def is_found(program):
        flags = {"busy_programs": program}
        rules = OwnerRules(tmp_path, AgentSettings(**settings.resolve("agent", flags, None)))
        posted = []
        ConditionMonitor(rules, posted.append).look()
        return posted[0].has_busy_program

    assert is_found(psutil.Process().parent().name()) and not is_found("no-such-program")
